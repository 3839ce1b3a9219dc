"""Commands that check the machine."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()


@app.command()
def gpu_check(
    parts: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PART]...", help="Among forms, verify, training, timing and sampling; by default all."
        ),
    ] = None,
    out: Annotated[Path, typer.Option(dir_okay=False, help="The report.")] = Path("runs/gpu-check.json"),
    small: Annotated[bool, typer.Option("--small", help="Use toy sizes, whose times mean nothing.")] = False,
    in_process: Annotated[
        bool, typer.Option("--in-process", help="Run the parts in this process, with no time limit.")
    ] = False,
) -> None:
    """Check and time the CUDA path on one GPU. It needs no network and no weights."""
    from archspan.gpu_check.command import check_gpu

    passed = check_gpu(out, parts or (), small, in_process)
    print(f"{'Passed' if passed else 'FAILED'}. Wrote {out}, which names no user, host or path.")
    raise typer.Exit(0 if passed else 1)
