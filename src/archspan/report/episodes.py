"""As many of a run's episodes as fit in a page: all of a short run, and a fair sample of a long one."""

import base64
import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path

from archspan.report.turns import EpisodeReader
from archspan.trainer.run_files import step_of
from archspan.types import JsonObject

MIN_STEPS = 60  # a step gets at most this share of the budget, but always one group
VALIDATION_SHARE = 0.3
# A quote in a string is escaped, so no text can match these.
GROUP = re.compile(rb'"group": ?(-?\d+)')
ROW = re.compile(rb'"row": ?(\d+)')


def sample_episodes(folder: Path, budget: int) -> JsonObject:
    """The groups of each step, how many episodes its file has, and the images: about `budget` bytes in all."""
    sampler = _Sampler(folder)
    validation, saved_validation = sampler.sample("validation", int(budget * VALIDATION_SHARE))
    training, saved_training = sampler.sample("rollouts", budget - sampler.spent)
    return {
        "steps": training,
        "validation": validation,
        "saved": {"training": saved_training, "validation": saved_validation},
        "images": sampler.images,
    }


class _Sampler:
    def __init__(self, folder: Path) -> None:
        self.folder, self.reader = folder, EpisodeReader(folder)
        self.images: dict[str, str] = {}
        self.spent = 0

    def sample(self, kind: str, budget: int) -> tuple[dict[int, list[JsonObject]], dict[int, int]]:
        paths = self.folder.glob(f"{kind}/step_*.jsonl")
        files = {step: path for path in paths if (step := step_of(path)) is not None}
        allowance, limit = budget // max(1, min(len(files), MIN_STEPS)), self.spent + budget
        steps, saved = {}, {}
        for step in coarse_to_fine(sorted(files)):
            if self.spent >= limit:
                break
            groups = _shuffled_groups(files[step])
            if chosen := self._take(groups, min(allowance, limit - self.spent)):
                steps[step], saved[step] = chosen, sum(map(len, groups))
        return steps, saved

    def _take(self, groups: list[list[bytes]], allowance: int) -> list[JsonObject]:
        chosen: list[JsonObject] = []
        limit = self.spent + allowance
        for lines in groups:
            if not (records := list(_records(lines))):
                continue
            group = self.reader.group(records)
            names = [name for owner in (group, *group["responses"]) for name in owner["images"]]
            new = {name: _data_url(self.folder / name) for name in set(names) - self.images.keys()}
            text = json.dumps([group, new], separators=(",", ":"))
            size = len(text) + 5 * text.count("<")  # as it is escaped in the page
            if chosen and self.spent + size > limit:
                break
            chosen.append(group)
            self.images |= new
            self.spent += size
        return sorted(chosen, key=lambda group: group["row"] or 0)


def _shuffled_groups(path: Path) -> list[list[bytes]]:
    """By a hash of the row, so that each step's sample has the same rows, and a prompt can be followed."""
    try:
        lines = path.read_bytes().splitlines()
    except FileNotFoundError:  # a run that resumes removes its later steps
        return []
    groups = [list(group) for _, group in groupby(lines, lambda line: _number(GROUP, line))]
    return sorted(groups, key=lambda group: hashlib.sha256(_number(ROW, group[0])).digest())


def _number(pattern: re.Pattern[bytes], line: bytes) -> bytes:
    """Without parsing the line, which most never need."""
    match = pattern.search(line)
    return match[1] if match else b""


def _records(lines: list[bytes]) -> Iterator[JsonObject]:
    for line in lines:
        with suppress(ValueError, RecursionError):
            if isinstance(record := json.loads(line), dict):
                yield record


def coarse_to_fine(steps: list[int]) -> Iterator[int]:
    """The ends, then the middle, then the quarters: wherever the budget runs out, the sample is even."""
    yield from dict.fromkeys(steps[-1:] + steps[:1])
    for index in sorted(range(1, len(steps) - 1), key=_largest_power_of_two_in, reverse=True):
        yield steps[index]


def _largest_power_of_two_in(number: int) -> int:
    return number & -number


def _data_url(path: Path) -> str:
    if not path.is_file():
        return ""
    return f"data:image/jpeg;base64,{base64.b64encode(path.read_bytes()).decode()}"
