"""How the controller names an episode's arrays without holding them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol, Self

import numpy

from archspan.batch.episode import Episode
from archspan.batch.size import Size

Columns = dict[str, numpy.ndarray]  # by name; each runs over the response tokens of several episodes


class Ref[T](Protocol):
    """A value that any process of the run can get. It is freed with the last reference to it."""

    def get(self) -> T: ...


@dataclass(frozen=True, eq=False)
class LocalRef[T]:
    """For a run that is one process."""

    value: T

    def get(self) -> T:
        return self.value


class Put(Protocol):
    def __call__[T](self, value: T, /) -> Ref[T]: ...


class Span(NamedTuple):
    """Where an episode's part of a column starts."""

    columns: Ref[Columns]
    start: int


@dataclass(eq=False)
class Handle:
    """An episode as a rollout worker stored it, and the columns that later phases have added."""

    stored: Ref[list[Episode]]  # with the rest of its group
    index: int
    size: Size
    spans: dict[str, Span] = field(default_factory=dict)
    constants: dict[str, float] = field(default_factory=dict)  # columns with one value at all trained tokens

    def with_columns(self, names: Iterable[str]) -> Self:
        """Without the other added columns, which then nobody fetches."""
        wanted = set(names)
        return replace(
            self,
            spans={name: span for name, span in self.spans.items() if name in wanted},
            constants={name: value for name, value in self.constants.items() if name in wanted},
        )


def handles_of(stored: Ref[list[Episode]], sizes: Iterable[Size]) -> list[Handle]:
    return [Handle(stored, index, size) for index, size in enumerate(sizes)]


def add_column(handles: Iterable[Handle], name: str, columns: Ref[Columns]) -> None:
    """The episodes lie in the column one after the other."""
    start = 0
    for handle in handles:
        handle.spans[name] = Span(columns, start)
        start += handle.size.response_tokens


class Fetcher:
    """Turns handles into episodes, and gets each stored value once."""

    def __init__(self) -> None:
        self.groups: dict[Ref[list[Episode]], list[Episode]] = {}
        self.columns: dict[Ref[Columns], Columns] = {}

    def __call__(self, handle: Handle) -> Episode:
        if handle.stored not in self.groups:
            self.groups[handle.stored] = handle.stored.get()
        episode = self.groups[handle.stored][handle.index]
        added = {name: self._column(name, span, handle.size) for name, span in handle.spans.items()}
        for name, value in handle.constants.items():
            added[name] = episode.response_mask * numpy.float32(value)
        return replace(episode, per_token=episode.per_token | added)

    def _column(self, name: str, span: Span, size: Size) -> numpy.ndarray:
        if span.columns not in self.columns:
            self.columns[span.columns] = span.columns.get()
        return self.columns[span.columns][name][span.start : span.start + size.response_tokens]
