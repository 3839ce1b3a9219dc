"""What the report reads of a run folder, which may still be growing."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from archspan.config.load import read_sections
from archspan.errors import UserError
from archspan.report.series import Series
from archspan.trainer.run_files import CONFIG, METRICS, RUN_FILE, read_metrics
from archspan.types import JsonObject, JsonValue


class Run:
    def __init__(self, folder: Path, name: str = "") -> None:
        if not (folder / METRICS).is_file() and not (folder / RUN_FILE).is_file():
            raise UserError(f"{folder} is not a run folder: it has no {METRICS}.")
        self.folder, self.name = folder, name or folder.name
        self.metrics = _series_by_key(folder)
        sections = read_sections(folder / CONFIG) if (folder / CONFIG).is_file() else {}
        self.config: JsonObject = dict(_flattened(sections))
        self._machine = _machine(folder)

    def __getitem__(self, key: str) -> Series:
        """Empty if the run never logged it."""
        return self.metrics.get(key) or Series([], [])

    def matching(self, pattern: str) -> dict[str, Series]:
        """By what the pattern's group matches in the key."""
        matches = ((re.fullmatch(pattern, key), series) for key, series in self.metrics.items())
        return {match[1]: series for match, series in matches if match}

    def validation(self, key: str, sources: int = 1) -> Series:
        """Its points are too few to average, but a mean of rewards from 0 to 1 has a known largest error."""
        series, rows = replace(self[key], longest_window=1), self["val/count"].late / sources
        if (
            key.endswith("reward/mean")
            and rows
            and series
            and 0 <= min(series.values) <= max(series.values) <= 1
        ):
            mean = (series.early + series.late) / 2
            # The rows are the same each time, which takes out about half of the variance.
            return replace(series, error=math.sqrt(mean * (1 - mean) / rows / 2))
        return series

    @property
    def last_step(self) -> int:
        return max((series.steps[-1] for series in self.metrics.values()), default=0)

    @property
    def is_supervised(self) -> bool:
        return not self["response/length/mean"] and not self["reward/mean"]

    @property
    def records_tools(self) -> bool:
        """The first release had no metrics of tools and turns."""
        return bool(self["response/out_of_turns"])

    @property
    def is_on_gpus(self) -> bool:
        return not self._machine.get("device", "cpu").startswith("cpu")

    @property
    def has_several_ranks(self) -> bool:
        return bool(self._machine.get("layout", "one rank") != "one rank")


def _series_by_key(folder: Path) -> dict[str, Series]:
    series: defaultdict[str, Series] = defaultdict(lambda: Series([], []))
    for row in read_metrics(folder):
        for key, value in row.items():
            if isinstance(value, int | float) and math.isfinite(value):
                series[key].steps.append(row["step"])
                series[key].values.append(value)
    return dict(series)


def _flattened(section: JsonObject, prefix: str = "") -> Iterator[tuple[str, JsonValue]]:
    for name, value in section.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _machine(folder: Path) -> JsonObject:
    """The first release did not record it."""
    try:
        return dict(json.loads((folder / RUN_FILE).read_bytes())["memory"]["inputs"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}
