"""Which cached keys each query of a step sees. A sequence's keys lie in blocks, which its block table lists."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy
from numpy.typing import NDArray

Ints = NDArray[numpy.int64]


class Widths(NamedTuple):
    """A layer's cache is [blocks, block size, key heads, width]: a head's key, and its value after it or within it."""

    key: int
    value_start: int
    value: int

    @property
    def total(self) -> int:
        return max(self.key, self.value_start + self.value)


class SharedRun(NamedTuple):
    """Neighbouring sequences whose tables start alike."""

    first: int
    members: int
    tokens: int


@dataclass(frozen=True, eq=False)
class PagedBatch:
    """On the host. The first `decoding` sequences have one query each. A sequence's queries are its last tokens."""

    block_size: int
    tables: list[list[int]]
    lengths: Ints  # with this step's tokens
    query_counts: Ints
    decoding: int
    steps: int = (
        1  # a batch that only decodes may serve this many steps, in each of which it is a token longer
    )

    @cached_property
    def table_starts(self) -> Ints:
        """In `flat_table`, with its length last."""
        return starts_of(numpy.array([len(table) for table in self.tables], dtype=numpy.int64))

    @cached_property
    def flat_table(self) -> Ints:
        blocks: list[int] = []
        for table in self.tables:
            blocks += table
        return numpy.array(blocks, dtype=numpy.int64)

    @cached_property
    def query_starts(self) -> Ints:
        return starts_of(self.query_counts)

    def slots(self, sequences: Ints | int, indices: Ints) -> Ints:
        """Where these sequences' tokens with these indices lie, in a cache whose first two axes are one."""
        blocks, offsets = numpy.divmod(indices, self.block_size)
        return self.flat_table[self.table_starts[sequences] + blocks] * self.block_size + offsets

    def queries(self) -> tuple[Ints, Ints]:
        """Each query's sequence, and its index in that."""
        sequences, offsets = spread(self.query_counts)
        return sequences, (self.lengths - self.query_counts)[sequences] + offsets

    def shared_runs(self, min_saving: int) -> list[SharedRun]:
        """Among the decoding sequences, where reading the start once saves at least `min_saving` tokens."""
        runs, first, blocks = [], 0, 0
        for index in range(1, self.decoding + 1):
            common = self._common_blocks(index) if index < self.decoding else 0
            members = index - first
            if members > 1:
                common = min(common, blocks)
            if members * common > (members - 1) * blocks:  # it saves more with this sequence than without
                blocks = common
                continue
            if (members - 1) * blocks * self.block_size >= max(1, min_saving):
                runs.append(SharedRun(first, members, blocks * self.block_size))
            first, blocks = index, 0
        return runs

    def _common_blocks(self, index: int) -> int:
        """With the sequence before. Two tables with a block in common hold the same tokens up to it."""
        left, right = self.tables[index - 1], self.tables[index]
        low, high = 0, min(len(left), len(right))
        if left[0] != right[0]:
            return 0
        while low < high:
            middle = (low + high) // 2
            if left[middle] == right[middle]:
                low = middle + 1
            else:
                high = middle
        return low


def starts_of(counts: Ints) -> Ints:
    """Of consecutive runs with these lengths, and the end of the last."""
    return numpy.concatenate([[0], numpy.cumsum(counts)])


def spread(counts: Ints) -> tuple[Ints, Ints]:
    """For each member of consecutive runs with these lengths: its run, and its place in that."""
    runs = numpy.repeat(numpy.arange(len(counts)), counts)
    return runs, numpy.arange(len(runs)) - starts_of(counts)[runs]


def ceil_div(values: Ints, divisor: Ints | int) -> Ints:
    return (values + divisor - 1) // divisor
