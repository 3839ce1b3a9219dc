"""A kept step in the run folder: `step.json`, each update's episodes, and the weights."""

import math
from pathlib import Path
from typing import Literal, TypedDict, cast

from archspan.bridge.folder import read_json
from archspan.errors import UserError, some
from archspan.trainer.run_files import RUN_FILE, step_name, step_of
from archspan.types import JsonObject

FORMAT = 1
KEPT, STEP_FILE, WEIGHTS = "kept", "step.json", "weights"

# Which weights it has: the run's initial ones, or those from before or after its kept updates.
Weights = Literal["initial", "before", "after", "none"]


class KeptUpdate(TypedDict):
    number: int  # among the step's updates of all roles, from 1
    role: str
    lr: float
    head: JsonObject
    objective: JsonObject  # what the policy's loss has beside the config
    compares_sampler: bool
    files: list[str]
    episodes: list[JsonObject]  # the row and sample of each, in the files' order
    loss: float | str | None  # None if it ended in an error
    grad_norm: float | str | None


class KeptStep(TypedDict):
    format: int
    step: int
    reason: Literal["chosen", "skipped", "stopped"]
    error: str | None
    weights: Weights
    dtype: str
    longest_episode: int
    command: str
    config: JsonObject
    updates: list[KeptUpdate]


def json_number(value: float) -> float | str:
    """JSON has no NaN or infinity, so those are the text that `float` reads."""
    return value if math.isfinite(value) else str(value)


def kept_steps(run: Path) -> list[int]:
    return sorted(step for path in (run / KEPT).glob("step_*") if (step := step_of(path)))


def folder_of(run: Path, step: int) -> Path:
    return run / KEPT / step_name(step)


def read_kept(run: Path, step: int | None) -> KeptStep:
    """By default, the latest."""
    if not (run / RUN_FILE).is_file():
        raise UserError(f"{run} is not a run folder.")
    steps = kept_steps(run)
    if not steps or (step is not None and step not in steps):
        has = f"keeps only step {some(steps, 20)}" if steps else "keeps no step"
        raise UserError(
            f"{run} {has}. A step is kept if it is skipped or stops the run, or if trainer.keep_steps names it."
        )
    path = folder_of(run, step or steps[-1]) / STEP_FILE
    values = read_json(path)
    if values.get("format", FORMAT) > FORMAT:
        raise UserError(f"{path} was written by a later release. Upgrade Archspan.")
    if lacking := sorted(KeptStep.__required_keys__ - values.keys()):
        raise UserError(f"{path} is damaged: it lacks {some(lacking)}.")
    return cast(KeptStep, values)
