"""Commands that work from what a run has saved, without sampling."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from archspan import api
from archspan.cli.output import print_table
from archspan.cli.runs import AsJson, Overrides
from archspan.errors import printable, some
from archspan.types import JsonObject

app = typer.Typer()

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder. Nothing in it is changed.")]
SHOWN_CHARACTERS = 60
SHOWN_EPISODES = 20
REASONS = {
    "chosen": "is in trainer.keep_steps",
    "skipped": "had an update skipped",
    "stopped": "stopped the run",
}


@app.command()
def rescore(
    run: Run,
    overrides: Overrides = None,
    top: Annotated[int, typer.Option(min=0, help="How many episodes and groups to list.")] = 10,
    as_json: AsJson = False,
) -> None:
    """Run a changed reward over a run's saved episodes, and show what moved."""
    with contextlib.redirect_stdout(sys.stderr):
        result = api.rescore(run, *overrides or (), top=top)
    if as_json:
        print(json.dumps(result, indent=2))
        return
    place = ("split", "step", "data_source")
    counts = ("episodes", "moved", "failed_before", "failed_after", "groups", "reranked_groups")
    _print_records("Mean rewards:", result["steps"], (*place, "before", "after", *counts))
    episodes = [own | {"response": repr(own["response"][-SHOWN_CHARACTERS:])} for own in result["episodes"]]
    keys = (*place, "row", "sample", "before", "after", "response")
    _print_records("\nThe episodes that moved most, with the end of each response:", episodes, keys)
    of_groups = (*place, "row", "changed_pairs", "before", "after")
    _print_records("\nThe groups whose ranking changed most:", result["groups"], of_groups)
    total, moved = (sum(row[key] for row in result["steps"]) for key in ("episodes", "moved"))
    print(f"\n{moved:,} of {total:,} rewards moved.")
    for note in result["notes"]:
        print(printable(note))


@app.command()
def replay(
    run: Run,
    overrides: Overrides = None,
    step: Annotated[int | None, typer.Option(min=1, help="A kept step; by default the latest.")] = None,
    as_json: AsJson = False,
) -> None:
    """Run a kept step's updates again, on one rank or the layout given."""
    with contextlib.redirect_stdout(sys.stderr):
        result = api.replay(run, *overrides or (), step=step)
    if as_json:
        print(json.dumps(result, indent=2))
        return
    print(printable(f"Step {result['step']} {REASONS[result['reason']]}. {result['error'] or ''}".strip()))
    if result["other_weights"]:
        print(result["other_weights"])
    keys = ("loss", "original_loss", "grad_norm", "original_grad_norm", "logprob_gap")
    _print_records("", result["updates"], ("update", "role", "episodes", *keys))
    for update in result["updates"]:
        if found := update["not_finite"]:
            print(f"\nNot finite in update {update['update']}:")
            for kind in ("weights", "gradients"):
                print(printable(f"{len(found[kind])} tensors' {kind}  {some(found[kind])}".strip()))
            print(f"{len(found['episodes'])} of {update['episodes']} episodes")
            _print_records("", found["episodes"][:SHOWN_EPISODES], ("row", "sample", "in"))


def _print_records(title: str, records: list[JsonObject], keys: tuple[str, ...]) -> None:
    if records:
        print(title)
        header = [key.replace("_", " ") for key in keys]
        print_table([header, *([_cell(record[key]) for key in keys] for record in records)])


def _cell(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(_cell, value))
    if value is None:
        return "-"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
