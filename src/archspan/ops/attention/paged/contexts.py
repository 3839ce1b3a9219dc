"""For layers that choose among the cached tokens themselves: what they keep, and which slots a query sees."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy
import torch
from torch import Tensor

from archspan.device import to_device
from archspan.ops.attention.kernel import Scoring
from archspan.ops.attention.paged.batch import PagedBatch, Widths, spread
from archspan.ops.attention.paged.layer import PagedLayer

MIN_TOKENS = 512  # that the static tables have rows for


@dataclass(frozen=True)
class PagedStore(PagedLayer):
    """One row of features a token, which no dense kernel reads."""

    @classmethod
    def of(cls, new: Tensor, block_size: int) -> Self:
        widths = Widths(key=new.shape[-1], value_start=0, value=0)
        return cls(1, 0, widths, Scoring(1.0), None, new.dtype, block_size)


class Context(NamedTuple):
    """Consecutive queries, equally many from each of some sequences, and the keys that they see."""

    rows: Tensor  # [sequences, keys]: where each sequence's keys are, in its order
    counts: Tensor  # [sequences, queries]: how many of those each query sees

    @classmethod
    def of_sequence(cls, rows: Tensor, queries: int) -> Self:
        """The queries are its last tokens."""
        counts = torch.arange(len(rows) - queries + 1, len(rows) + 1, device=rows.device)
        return cls(rows[None], counts[None])


class Contexts:
    """On a GPU the decoding sequences' tables stay at one address and width, until one outgrows that."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.is_static = device, device.type == "cuda"
        self.tables = torch.zeros(0, 0, dtype=torch.int32, device=device)

    def addresses(self) -> tuple[int, ...]:
        return (self.tables.data_ptr(), self.tables.shape[1])

    def _upload(self, values: numpy.ndarray) -> Tensor:
        return to_device(torch.from_numpy(values.astype(numpy.int32)), self.device)

    def plan(self, batch: PagedBatch, tokens: int) -> None:
        self.block_size = batch.block_size
        chunks = range(batch.decoding, len(batch.tables))
        self.chunks = [
            Context.of_sequence(
                self._upload(batch.slots(chunk, numpy.arange(batch.lengths[chunk]))),
                int(batch.query_counts[chunk]),
            )
            for chunk in chunks
        ]
        self.decoding = batch.decoding if chunks else tokens
        if self.decoding:
            self._plan_decoding(batch)

    def _plan_decoding(self, batch: PagedBatch) -> None:
        """Padding reads block 0."""
        lengths = numpy.diff(batch.table_starts)[: batch.decoding]
        longest, (rows, width) = int(lengths.max()), self.tables.shape
        if not self.is_static:
            self.tables = self.tables.new_empty(self.decoding, longest)
        elif self.decoding > rows or longest > width:
            width = max(width, 1 << (longest - 1).bit_length())
            self.tables = self.tables.new_empty(max(rows, self.decoding, MIN_TOKENS), width)
        tables = numpy.zeros((self.decoding, self.tables.shape[1]), dtype=numpy.int32)
        tables[spread(lengths)] = batch.flat_table[: lengths.sum()]
        self.tables[: self.decoding].copy_(self._upload(tables))

    def contexts(self, indices: Tensor) -> Iterator[Context]:
        """`indices` holds each query's index in its sequence."""
        if self.decoding:
            offsets = torch.arange(self.block_size, dtype=torch.int32, device=self.device)
            slots = offsets.add(self.tables[: self.decoding, :, None], alpha=self.block_size)
            yield Context(slots.flatten(1), indices[: self.decoding, None] + 1)
        yield from self.chunks
