"""Divides a batch into tasks of about equal size for the Triton kernels, and launches those.

Decoding is bound by memory, so a sequence's keys are split until every multiprocessor has work, and a shared
prefix is read once for a tile of rows. A chunk of a prompt is bound by arithmetic, and is split by rows alone.
"""

import math
from typing import NamedTuple

import numpy
import torch
import triton
from torch import Tensor

from archspan.device import to_device
from archspan.ops.attention.paged import triton_kernels
from archspan.ops.attention.paged.batch import Ints, PagedBatch, ceil_div, spread
from archspan.ops.attention.paged.layer import PagedLayer

PROGRAMS = 4096  # that a decoding step aims at: several for each multiprocessor, so that none idles for long
MIN_TASK_KEYS = 256
MIN_DOT = 16  # Triton's smallest side of a matmul
MAX_TOKENS = 1024  # that decode in one step
TABLE_BLOCKS = 1 << 20  # room for the tables at first


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


def _tilings(layer: PagedLayer) -> tuple[Tiling, Tiling]:
    """For decoding and for chunks. Wide heads and float32 get less, to fit the shared memory."""
    token_bytes = layer.widths.total * layer.dtype.itemsize
    if token_bytes <= 512:
        keys = min(64, layer.block_size)
        return Tiling(MIN_DOT, keys, 4, 3), Tiling(128, keys, 4, 2)
    keys = min(32 if token_bytes <= 1200 else MIN_DOT, layer.block_size)
    return Tiling(MIN_DOT, keys, 4, 2), Tiling(32, keys, 4, 2)


class _Segments(NamedTuple):
    """Ranges of keys that consecutive queries read."""

    sequence: Ints  # whose table leads to them
    key_start: Ints
    key_stop: Ints
    first_query: Ints
    query_count: Ints


class TritonAttention:
    is_static = True

    def __init__(self, layer: PagedLayer, device: torch.device) -> None:
        self.layer, self.device = layer, device
        self.decoding_tiling, self.chunk_tiling = _tilings(layer)
        self.tasks = torch.zeros(self._most_tasks(MAX_TOKENS), 6, dtype=torch.int32, device=device)
        self.part_counts = torch.zeros(MAX_TOKENS, dtype=torch.int32, device=device)
        self.table = torch.zeros(TABLE_BLOCKS, dtype=torch.int32, device=device)
        self.chunk_tasks: Tensor | None = None
        self.decoding = 0  # queries, with any padding

    def addresses(self) -> tuple[int, ...]:
        return (self.table.data_ptr(),)

    @property
    def _wanted_tasks(self) -> int:
        return max(1, PROGRAMS // self.layer.key_heads)

    def _most_tasks(self, tokens: int) -> int:
        """Each of a token's two segments can end in a task that is not full."""
        return self._wanted_tasks + 2 * tokens * math.ceil(self.layer.sharing / MIN_DOT)

    @staticmethod
    def _parts(tokens: int) -> int:
        """The most that a row's keys are split into. More tokens need fewer, which bounds the partial results."""
        return min(64, max(8, 2048 // triton.next_power_of_2(tokens)))

    def plan(self, batch: PagedBatch, tokens: int) -> None:
        if len(batch.flat_table) > len(self.table):
            self.table = self.table.new_zeros(2 * len(batch.flat_table))
        self._fill(self.table, batch.flat_table)
        has_chunks = batch.decoding < len(batch.tables)
        self.decoding = batch.decoding if has_chunks else tokens
        self.chunk_tasks = self._upload(self._chunk_tasks(batch)) if has_chunks else None
        if self.decoding:
            tasks, part_counts = self._decoding_tasks(batch)
            self._fill(self.tasks, _padded(tasks, self._most_tasks(self.decoding)))
            self._fill(self.part_counts, _padded(part_counts, self.decoding))

    def _upload(self, values: Ints) -> Tensor:
        return to_device(torch.from_numpy(values.astype(numpy.int32)), self.device)

    def _fill(self, buffer: Tensor, values: Ints) -> None:
        buffer[: len(values)].copy_(self._upload(values))

    def _first_key(self, first_index: Ints) -> Ints:
        """That queries from these indices on see, rounded down to a block."""
        if self.layer.window is None:
            return numpy.zeros_like(first_index)
        first = numpy.maximum(0, first_index + 1 - self.layer.window)
        return first - first % self.layer.block_size

    def _chunk_tasks(self, batch: PagedBatch) -> Ints:
        """The last rows come first, since they see the most keys."""
        sharing, tile = self.layer.sharing, self.chunk_tiling.rows
        counts = batch.query_counts[batch.decoding :]
        chunks, tiles = spread(ceil_div(counts * sharing, tile))
        sequences, first_rows = batch.decoding + chunks, tiles * tile
        first_index = batch.lengths[sequences] - counts[chunks] + first_rows // sharing
        columns = (
            batch.table_starts[sequences],
            self._first_key(first_index),
            batch.lengths[sequences],
            batch.query_starts[sequences] * sharing + first_rows,
            numpy.minimum(tile, counts[chunks] * sharing - first_rows),
            numpy.zeros_like(tiles),
        )
        return numpy.stack(columns, axis=1)[numpy.argsort(-first_index, kind="stable")]

    def _decoding_tasks(self, batch: PagedBatch) -> tuple[Ints, Ints]:
        """And for each query, how many parts it has: first those of its shared prefix, then its own."""
        count, sharing, size = batch.decoding, self.layer.sharing, self.layer.block_size
        can_share = self.layer.window is None and sharing < MIN_DOT
        runs = batch.shared_runs(size) if can_share else []
        firsts, members, shared = numpy.array(runs, dtype=numpy.int64).reshape(-1, 3).T
        runs_of_members, places = spread(members)
        sharers = firsts[runs_of_members] + places

        own = numpy.arange(count)
        own_start = self._first_key(batch.lengths[:count] - 1)
        own_start[sharers] = shared[runs_of_members]
        segments = _Segments(
            sequence=numpy.concatenate([firsts, own]),
            key_start=numpy.concatenate([numpy.zeros_like(firsts), own_start]),
            key_stop=numpy.concatenate([shared, batch.lengths[:count] + batch.steps - 1]),
            first_query=numpy.concatenate([firsts, own]),
            query_count=numpy.concatenate([members, numpy.ones_like(own)]),
        )
        keys = segments.key_stop - segments.key_start
        tiles = ceil_div(segments.query_count * sharing, MIN_DOT)
        wanted_keys = max(MIN_TASK_KEYS, math.ceil(int((keys * tiles).sum()) / self._wanted_tasks))
        parts = numpy.clip(ceil_div(keys, wanted_keys), 1, self._parts(self.decoding) // 2)
        task_keys = ceil_div(keys, parts * size) * size
        parts = ceil_div(keys, task_keys)
        first_part = numpy.zeros_like(parts)
        first_part[len(runs) + sharers] = parts[runs_of_members]

        segment, number = spread(parts * tiles)
        # A part's tiles run together, and share the L2 cache.
        part, tile = numpy.divmod(number, tiles[segment])
        key_start = segments.key_start[segment] + part * task_keys[segment]
        key_stop = numpy.minimum(key_start + task_keys[segment], segments.key_stop[segment])
        columns = (
            batch.table_starts[segments.sequence[segment]],
            key_start,
            key_stop,
            segments.first_query[segment] * sharing + tile * MIN_DOT,
            numpy.minimum(MIN_DOT, segments.query_count[segment] * sharing - tile * MIN_DOT),
            first_part[segment] + part,
        )
        longest_first = numpy.argsort(key_start - key_stop, kind="stable")
        return numpy.stack(columns, axis=1)[longest_first], (first_part + parts)[len(runs) :]

    def __call__(self, query: Tensor, cache: Tensor, indices: Tensor, sinks: Tensor | None = None) -> Tensor:
        query, value = query.contiguous(), self.layer.widths.value
        out = query.new_empty(*query.shape[:2], value)
        if self.decoding:
            heads, parts = query.shape[1], self._parts(self.decoding)
            partial = query.new_empty(self.decoding, heads, parts, value, dtype=torch.float32)
            lse = partial.new_empty(partial.shape[:3])
            tasks = self.tasks[: self._most_tasks(self.decoding)]
            self._attend(query, cache, tasks, indices, partial, lse, self.decoding_tiling, parts, sinks)
            triton_kernels.merge[(self.decoding * heads,)](
                partial, lse, self.part_counts, out, heads, value, _padded_side(value), parts
            )
        if self.chunk_tasks is not None:
            self._attend(query, cache, self.chunk_tasks, indices, out, None, self.chunk_tiling, 0, sinks)
        return out

    def _attend(
        self,
        query: Tensor,
        cache: Tensor,
        tasks: Tensor,
        indices: Tensor,
        out: Tensor,
        lse: Tensor | None,
        tiling: Tiling,
        parts: int,
        sinks: Tensor | None,
    ) -> None:
        layer, widths = self.layer, self.layer.widths
        key_head = max(MIN_DOT, 2 ** (widths.key.bit_length() - 1))
        triton_kernels.attend[(len(tasks) * layer.key_heads,)](
            query,
            cache,
            tasks,
            self.table,
            indices,
            out,
            lse,
            layer.scoring.scale,
            KEY_HEADS=layer.key_heads,
            SHARING=layer.sharing,
            WIDTH=widths.total,
            KEY=widths.key,
            KEY_HEAD=key_head,
            KEY_TAIL=_padded_side(widths.key - key_head) if widths.key > key_head else 0,
            VALUE_START=widths.value_start,
            VALUE=widths.value,
            VALUE_PADDED=_padded_side(widths.value),
            WINDOW=layer.window or 0,
            CAP=layer.scoring.cap or 0,
            BLOCK_SIZE=layer.block_size,
            TILE_ROWS=tiling.rows,
            TILE_KEYS=tiling.keys,
            PARTS=parts,
            sinks=sinks,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )


def _padded_side(size: int) -> int:
    return max(MIN_DOT, triton.next_power_of_2(size))


def _padded(values: Ints, length: int) -> Ints:
    padded = numpy.zeros((length, *values.shape[1:]), dtype=values.dtype)
    padded[: len(values)] = values
    return padded
