"""Which row each place in the run gets: the next of its epoch, one by the sources' weights, or a sampler's."""

import itertools
import math
import operator
import random
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy
from numpy.typing import NDArray

from archspan.data.dataset import Dataset
from archspan.data.order import rows_at
from archspan.errors import UserError
from archspan.trainer.groups import Group
from archspan.trainer.hooks import Hook
from archspan.trainer.job import Job
from archspan.trainer.state import Progress
from archspan.types import JsonObject

GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class Rows(Sequence[JsonObject]):
    """The rows that are trained on. Each is read from disk when it is asked for."""

    def __init__(self, data: Dataset) -> None:
        self._data = data

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[one] for one in range(len(self))[index]]
        row = self._data.record(range(len(self))[index]).row
        return {**row.task["extra_info"], **row.task, "prompt": row.text or row.messages}


@dataclass(frozen=True)
class Draw:
    """What a sampler is given. It answers with `count` indices into `rows`."""

    step: int
    count: int
    rows: Rows
    rewards: NDArray[numpy.float64]  # of each row, the mean of its latest group; NaN if it has had none
    visits: NDArray[numpy.int64]  # how many scored groups each row has had
    rng: numpy.random.Generator  # seeded from the run's seed and this draw's place in the run


class RowOrder:
    """All of its state is in `progress`."""

    def __init__(self, job: Job, progress: Progress) -> None:
        self.job, self.config, self.progress = job, job.config, progress
        self.sampler = job.hooks.sampler

    def rows(self, places: Sequence[int], step: int) -> list[int]:
        """A place keeps its row until `finish`, so a resumed run plays the rows that were in flight."""
        chosen = self.progress.rows_in_flight
        new = [place for place in places if str(place) not in chosen]
        if new and self.sampler:
            chosen.update(zip(map(str, new), self._ask(self.sampler, new, step), strict=True))
        elif self.config.data.weights:
            chosen.update({str(place): self._next_of(self._source_at(place)) for place in new})
        return [chosen[str(place)] if str(place) in chosen else self.job.row_at(place) for place in places]

    def finish(self, places: Sequence[int], groups: Iterable[Group] = ()) -> None:
        self.progress.consume(places)
        for place in places:
            self.progress.rows_in_flight.pop(str(place), None)
        if self.sampler is None:
            return
        for group in groups:
            self.progress.row_rewards[str(group.index)] = fmean(group.rewards)
            self.progress.row_visits[str(group.index)] = self.progress.row_visits.get(str(group.index), 0) + 1
            if self.sampler.has("observe"):
                self.sampler.call("observe", group)

    def _source_at(self, place: int) -> str:
        """Multiples of the golden ratio spread evenly, so that every batch is close to the weights."""
        weights = sorted((source, weight) for source, weight in self.config.data.weights.items() if weight)
        ends = list(itertools.accumulate(weight for _, weight in weights))
        point = (random.Random(self.config.trainer.seed).random() + place * GOLDEN_RATIO) % 1
        source, _ = weights[bisect_right(ends[:-1], point * ends[-1])]
        return source

    def _next_of(self, source: str) -> int:
        """Each source has epochs of its own."""
        indices, drawn = (
            self.job.train.indices_by_source[source],
            self.progress.drawn_by_source.get(source, 0),
        )
        self.progress.drawn_by_source[source] = drawn + 1
        [position] = rows_at(drawn, 1, len(indices), self.config.trainer.seed, self.config.data.shuffle)
        return indices[position]

    def _ask(self, sampler: Hook, places: Sequence[int], step: int) -> list[int]:
        size = len(self.job.train)
        draw = Draw(
            step,
            len(places),
            Rows(self.job.train),
            _filled(numpy.full(size, numpy.nan), self.progress.row_rewards),
            _filled(numpy.zeros(size, numpy.int64), self.progress.row_visits),
            numpy.random.default_rng([self.config.trainer.seed, places[0]]),
        )
        answer = sampler.call(sampler.require("sample", "__call__"), draw)
        try:
            indices = [operator.index(index) for index in itertools.islice(answer, draw.count + 1)]
        except TypeError:
            indices = []
        if len(indices) != draw.count or not all(0 <= index < size for index in indices):
            raise UserError(
                f"{sampler.name} must give draw.count ({draw.count}) whole numbers from 0 to {size - 1}, "
                f"and gave {answer!r:.200}."
            )
        return indices


def _filled(array: NDArray[Any], by_index: dict[str, Any]) -> NDArray[Any]:
    array[list(map(int, by_index))] = list(by_index.values())
    return array
