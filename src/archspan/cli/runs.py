"""Commands that train, or look at a run."""

import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from archspan import api
from archspan.cli.output import print_table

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
        api.dry_run(config, *overrides or ()) if dry_run else api.train(config, *overrides or ())


@app.command()
def sft(config: ConfigName, overrides: Overrides = None, dry_run: DryRun = False) -> None:
    """Fine-tune on chats. The same command resumes a run."""
    with _status_of_signal():
        api.dry_run(config, *overrides or (), supervised=True) if dry_run else api.sft(
            config, *overrides or ()
        )


@app.command("eval")
def evaluate(config: ConfigName, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Sample and score the validation set with model.path."""
    with contextlib.redirect_stdout(sys.stderr):
        records = api.evaluate(config, *overrides or ())
    if as_json:
        print(json.dumps(records, indent=2))
        return
    rows = [("data source", "measure", "value", "95% interval", "rows")]
    for record in records:
        interval = "" if record["low"] is None else f"{record['low']:.3f} to {record['high']:.3f}"
        rows.append(
            (record["data_source"], record["measure"], f"{record['value']:.3f}", interval, record["rows"])
        )
    print_table(rows)
