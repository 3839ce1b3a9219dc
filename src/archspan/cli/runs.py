"""Commands that train, or look at a run."""

import contextlib
import json
import shlex
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from archspan import api
from archspan.cli.output import print_table
from archspan.errors import printable
from archspan.preload import preload_libraries

app = typer.Typer()

ConfigName = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file, or a bundled recipe's name.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as optim.lr=1e-5.")
]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Check everything and estimate memory, without training.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@contextlib.contextmanager
def _status_of_signal() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as interruption:
        raise typer.Exit(getattr(interruption, "status", 130)) from None


@app.command()
def train(config: ConfigName, overrides: Overrides = None, dry_run: DryRun = False) -> None:
    """Train with reinforcement learning. The same command resumes a run."""
    with _status_of_signal():
        if dry_run:
            api.dry_run(config, *overrides or ())
        else:
            api.train(config, *overrides or ())


@app.command()
def sft(config: ConfigName, overrides: Overrides = None, dry_run: DryRun = False) -> None:
    """Fine-tune on chats. The same command resumes a run."""
    with _status_of_signal():
        if dry_run:
            api.dry_run(config, *overrides or (), command="sft")
        else:
            api.sft(config, *overrides or ())


@app.command()
def dpo(config: ConfigName, overrides: Overrides = None, dry_run: DryRun = False) -> None:
    """Train on pairs of a chosen and a rejected response. The same command resumes a run."""
    with _status_of_signal():
        if dry_run:
            api.dry_run(config, *overrides or (), command="dpo")
        else:
            api.dpo(config, *overrides or ())


@app.command()
def reward_model(config: ConfigName, overrides: Overrides = None, dry_run: DryRun = False) -> None:
    """Train a model for reward.model on such pairs. The same command resumes a run."""
    with _status_of_signal():
        if dry_run:
            api.dry_run(config, *overrides or (), command="reward-model")
        else:
            api.reward_model(config, *overrides or ())


@app.command()
def preview(
    config: ConfigName,
    overrides: Overrides = None,
    rows: Annotated[int, typer.Option(min=1, help="How many rows to show.")] = 3,
    command: Annotated[
        api.Command | None, typer.Option("--for", help="The config's command, if it cannot be told.")
    ] = None,
) -> None:
    """Show the first rows as the model will see them, with the trained tokens marked."""
    api.preview(config, *overrides or (), rows=rows, command=command)


@app.command("eval")
def evaluate(
    config: Annotated[
        str, typer.Argument(metavar="CONFIG|RUN", help="A config, a run folder, or one of its checkpoints.")
    ],
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Sample and score the validation set, with a run's model or model.path."""
    with contextlib.redirect_stdout(sys.stderr):
        records = api.evaluate(config, *overrides or ())
    if as_json:
        print(json.dumps(records, indent=2))
        return
    rows = [("data source", "measure", "value", "std. error", "95% interval", "rows")]
    for record in records:
        interval = "" if record["low"] is None else f"{record['low']:.3f} to {record['high']:.3f}"
        value = f"{record['value']:.3f}"
        error = "" if record["stderr"] is None else f"{record['stderr']:.3f}"
        rows.append((record["data_source"], record["measure"], value, error, interval, record["rows"]))
    print_table(rows)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def verl(
    context: typer.Context,
    print_config: Annotated[
        bool, typer.Option("--print-config", help="Print the equal YAML, and stop.")
    ] = False,
) -> None:
    """Train with the overrides of verl's `main_ppo`, its asynchronous trainers or its `sft_trainer`."""
    from archspan.config.load import dump_config
    from archspan.config.schema import SftConfig
    from archspan.verl.metrics import verl_metrics
    from archspan.verl.translate import translate

    config, notes = translate(context.args)
    # As comments, they leave the YAML valid where both streams go to one file.
    mark = "# " if print_config else ""
    for note in notes:
        print(mark + printable(note), file=sys.stderr)
    if print_config:
        print(dump_config(config), end="")
        return
    preload_libraries()
    from archspan.trainer import rl, sft

    with _status_of_signal():
        if isinstance(config, SftConfig):
            sft.fine_tune(config)
        else:
            rl.train(config, partial(verl_metrics, config))


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders to overlay.")],
) -> None:
    """Write report.html into the first run's folder."""
    from archspan.report import write_report

    print(printable(f"Wrote {write_report(runs)}"))


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")]) -> None:
    """Write a small config, data file and reward to start from."""
    from archspan.recipes import write_starter

    write_starter(folder)
    print(printable(f"Next:\n  cd {shlex.quote(str(folder))}\n  archspan train config.yaml --dry-run"))


@app.command()
def prepare(name: Literal["gsm8k", "dapo", "geometry3k"]) -> None:
    """Download a GPU recipe's data set, and write its rows to data/NAME."""
    from archspan.recipes.prepare import prepare

    prepare(name, Path("data") / name)
    print(f"Wrote data/{name}.")
