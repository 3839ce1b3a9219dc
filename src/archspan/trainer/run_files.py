"""The names in a run folder, and how its records are read. A run in progress can be read too."""

import gzip
import json
import zlib
from collections.abc import Iterator
from pathlib import Path

from archspan.errors import UserError
from archspan.types import JsonObject

RUN_FILE = "run.json"
METRICS = "metrics.jsonl"
DAMAGED_METRICS = "metrics.damaged.jsonl"
CONFIG = "config.yaml"
TOKENIZER = "tokenizer.json"
TIMELINE = "timeline"
WITHOUT_REWARD = {"sft": "an SFT", "dpo": "a DPO", "reward-model": "a reward model's"}  # by command


def step_name(step: int) -> str:
    return f"step_{step:06d}"


def step_of(path: Path) -> int | None:
    digits = path.name.removesuffix(".jsonl").removesuffix(".json.gz").removeprefix("step_")
    return int(digits) if path.name.startswith("step_") and digits.isdecimal() else None


def timeline_path(folder: Path, step: int) -> Path:
    return folder / TIMELINE / f"{step_name(step)}.json.gz"


def timeline_steps(folder: Path) -> list[int]:
    paths = (folder / TIMELINE).glob("step_*.json.gz")
    return sorted(step for path in paths if (step := step_of(path)) is not None)


def read_timeline(folder: Path, step: int) -> JsonObject | None:
    """None if it is not whole: it is written without a draft, and a run that resumes removes its later steps."""
    try:
        return dict(json.loads(gzip.decompress(timeline_path(folder, step).read_bytes())))
    except (OSError, EOFError, zlib.error, ValueError, TypeError):
        return None


def run_config(path: Path) -> Path | None:
    """That of the run whose folder is `path`, or holds it as its model or a checkpoint. None for no folder."""
    if not path.is_dir():
        return None
    for folder in (path, *path.resolve().parents[:3]):
        if (folder / RUN_FILE).is_file():
            command = json.loads((folder / RUN_FILE).read_bytes())["identity"].get("command")
            if command in WITHOUT_REWARD:
                raise UserError(
                    f"{folder} is {WITHOUT_REWARD[command]} run, which has no reward to score with. "
                    f"Give an RL config, and model.path={path}."
                )
            return folder / CONFIG
    if any(path.glob("*.json")):
        raise UserError(f"{path} is not part of a run folder. Give a config, and model.path={path}.")
    return None  # it may only share its name with a recipe


def model_in(name: str) -> str:
    """A run folder stands for its newest checkpoint, or for its model if it has none. Any other name is kept."""
    folder = Path(name)
    if not (folder / RUN_FILE).is_file():
        return name
    checkpoints = [path for path in folder.glob("checkpoints/step_*") if step_of(path)]
    if checkpoints:
        return str(max(checkpoints, key=lambda path: step_of(path) or 0))
    if not (folder / "model").is_dir():
        raise UserError(f"The run in {folder} has no checkpoint yet.")
    return str(folder / "model")


def read_records(path: Path) -> Iterator[JsonObject]:
    """A line that is not a whole object is passed over: a kill, or a write in progress, leaves one."""
    if not path.exists():
        return
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for line in file:
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                continue
            if isinstance(record, dict):
                yield record


def step_of_line(line: bytes) -> int | None:
    """None if this line of the metrics is damaged."""
    try:
        step = json.loads(line.decode("utf-8-sig"))["step"]
    except (ValueError, RecursionError, KeyError, TypeError):
        return None
    return step if isinstance(step, int) else None


def read_metrics(folder: Path) -> Iterator[JsonObject]:
    return (record for record in read_records(folder / METRICS) if isinstance(record.get("step"), int))
