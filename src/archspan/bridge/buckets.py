"""Many tensors in one buffer of bytes, so that they travel together."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

from torch import Tensor

from archspan.bridge.state_dict_adapter import Stored

ALIGNMENT = 16  # bytes


class Entry(NamedTuple):
    name: str
    stored: Stored
    offset: int  # in bytes

    def of(self, buffer: Tensor) -> Tensor:
        return (
            buffer.narrow(0, self.offset, self.stored.nbytes).view(self.stored.dtype).view(self.stored.shape)
        )


@dataclass(frozen=True)
class Bucket:
    entries: tuple[Entry, ...]
    nbytes: int
    rank: int | None  # on which it is put together, or None for every rank

    @classmethod
    def holding(cls, tensors: dict[str, Stored], rank: int | None) -> Self:
        entries, nbytes = [], 0
        for name, stored in tensors.items():
            entries.append(Entry(name, stored, nbytes))
            nbytes += math.ceil(stored.nbytes / ALIGNMENT) * ALIGNMENT
        return cls(tuple(entries), nbytes, rank)

    def tensors(self, buffer: Tensor) -> Iterator[tuple[str, Tensor]]:
        return ((entry.name, entry.of(buffer)) for entry in self.entries)


def runs_within(tensors: dict[str, Stored], limit: int) -> list[list[str]]:
    """Runs of names whose tensors fit the limit together. A larger tensor goes alone."""
    runs: list[list[str]] = [[]]
    size = 0
    for name, stored in tensors.items():
        if runs[-1] and size + stored.nbytes > limit:
            runs.append([])
            size = 0
        runs[-1].append(name)
        size += stored.nbytes
    return runs
