"""The names in a run folder, and how its records are read. A run in progress can be read too."""

import json
from collections.abc import Iterator
from pathlib import Path

from archspan.types import JsonObject

RUN_FILE = "run.json"
METRICS = "metrics.jsonl"
DAMAGED_METRICS = "metrics.damaged.jsonl"
CONFIG = "config.yaml"
TOKENIZER = "tokenizer.json"


def step_name(step: int) -> str:
    return f"step_{step:06d}"


def step_of(path: Path) -> int | None:
    digits = path.name.removesuffix(".jsonl").removeprefix("step_")
    return int(digits) if path.name.startswith("step_") and digits.isdecimal() else None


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
