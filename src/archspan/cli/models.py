"""Commands that check and convert models."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from archspan.cli.output import print_table
from archspan.cli.runs import AsJson
from archspan.config.layout import Layout, fewest_replicas
from archspan.files import import_file, require_empty
from archspan.preload import preload_libraries
from archspan.types import JsonObject

app = typer.Typer()

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A hub name, or a Hugging Face folder.")]
Out = Annotated[Path, typer.Argument(metavar="OUT", help="A new or empty folder.")]
Families = Annotated[
    list[Path] | None, typer.Option("--family", help="A Python file that registers a family.")
]


def _register(families: list[Path] | None) -> None:
    preload_libraries()
    for path in families or ():
        import_file(path)


@app.command()
def verify(
    model: Model,
    tp: Annotated[int, typer.Option(help="Tensor-parallel ranks.")] = 1,
    pp: Annotated[int, typer.Option(help="Pipeline stages.")] = 1,
    vpp: Annotated[int, typer.Option(help="Virtual stages on each pipeline rank.")] = 1,
    cp: Annotated[int, typer.Option(help="Context-parallel ranks.")] = 1,
    ep: Annotated[int, typer.Option(help="Expert-parallel ranks.")] = 1,
    etp: Annotated[int, typer.Option(help="Expert-tensor-parallel ranks.")] = 1,
    dp: Annotated[
        int | None, typer.Option(help="Data-parallel replicas; by default as few as ep needs.")
    ] = None,
    shrink: Annotated[
        bool, typer.Option("--shrink", help="Check a random miniature, from the config alone.")
    ] = False,
    families: Families = None,
    as_json: AsJson = False,
) -> None:
    """Compare Megatron with transformers on a model and a layout."""
    if dp is None:
        dp = fewest_replicas(tp, cp, ep, etp)
    layout = Layout(dp, tp, pp, vpp, cp, ep, etp)
    preload_libraries()
    from archspan.verify import verify_model

    checks = verify_model(model, layout, shrink, families or [])
    passed = all(check.passed for check in checks)
    if as_json:
        listed = [asdict(check) | {"passed": check.passed} for check in checks]
        print(json.dumps({"passed": passed, "layout": asdict(layout), "checks": listed}, indent=2))
    else:
        rows = [("check", "result", "error", "limit", "where")]
        for check in checks:
            result = "ok" if check.passed else "FAILED"
            rows.append((check.name, result, f"{check.error:.1e}", f"{check.limit:.0e}", check.where))
        print_table(rows)
    raise typer.Exit(0 if passed else 1)


@app.command()
def inspect(model: Model, families: Families = None, as_json: AsJson = False) -> None:
    """Show a model's family, kind of forward and Megatron config. Only its config is read."""
    _register(families)
    from archspan.bridge.architecture import Architecture
    from archspan.bridge.source import Source

    summary: JsonObject = Architecture(Source(model, weights=False).folder).summary()
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        megatron_config = summary.pop("megatron_config")
        indented = [(f"  {name}", value) for name, value in megatron_config.items()]
        print_table([*summary.items(), ("megatron_config", ""), *indented])


@app.command()
def convert(model: Model, out: Out, families: Families = None) -> None:
    """Turn a Hugging Face model into a Megatron distributed checkpoint."""
    require_empty(out.expanduser())
    _register(families)
    from archspan.bridge import AutoBridge
    from archspan.bridge.convert import to_checkpoint

    to_checkpoint(AutoBridge.from_pretrained(model), out)
    print(f"Wrote {out}. model.path takes it as it is.")


@app.command()
def export(
    checkpoint: Annotated[
        str, typer.Argument(metavar="CHECKPOINT", help="Such as runs/x/checkpoints/step_000020.")
    ],
    out: Out,
    dtype: Annotated[
        Literal["bfloat16", "float16", "float32"] | None,
        typer.Option(help="By default the run's, and float32 after LoRA."),
    ] = None,
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write a LoRA run's PEFT adapter, unmerged.")
    ] = False,
    families: Families = None,
) -> None:
    """Turn a checkpoint from any layout into a Hugging Face folder."""
    require_empty(out.expanduser())
    _register(families)
    import torch

    from archspan.bridge import AutoBridge
    from archspan.bridge.convert import to_hugging_face, to_peft

    bridge = AutoBridge.from_pretrained(checkpoint, any_family=True)
    if adapter:
        to_peft(bridge, out)
    else:
        to_hugging_face(bridge, out, getattr(torch, dtype) if dtype else None)
    print(f"Wrote {out}.")
