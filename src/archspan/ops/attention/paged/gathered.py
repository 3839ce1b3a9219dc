"""Paged attention from torch's own operators, which a CPU uses.

A decoding sequence's own blocks are read where they lie, one by one, so ragged lengths cost no padding. A shared
prefix is gathered once, for matmuls with all of its queries. A chunk's context is gathered for packed attention.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from archspan.device import to_device
from archspan.ops.attention import Plan, Scoring, Tree, attention
from archspan.ops.attention.matmul_kernel import UNSEEN, attend_in_batch, softmax
from archspan.ops.attention.paged.batch import (
    Ints,
    PagedBatch,
    SharedRun,
    Widths,
    ceil_div,
    spread,
    starts_of,
)
from archspan.ops.attention.paged.layer import PagedLayer
from archspan.ops.attention.trees import join
from archspan.ops.fusion import fused

MIN_SAVING = 64  # tokens, for a run of sequences; below it the matmuls cost more than they save


def _valid_probe(probe: list[Tensor]) -> None:
    visible = probe[4]
    visible[:, 0] //= 2
    visible[:, 1] += visible[:, 0] + 1


@fused(
    {"query": "r", "cache": "b", "blocks": "n", "rows": "n", "visible": "n", "parts": "rp"}
    | {"shared_out": "s", "shared_lse": "s", "shared_places": "r"},
    probe=_valid_probe,
)
def attend_to_blocks(
    query: Tensor,
    cache: Tensor,
    blocks: Tensor,
    rows: Tensor,
    visible: Tensor,
    parts: Tensor,
    shared_out: Tensor | None,
    shared_lse: Tensor | None,
    shared_places: Tensor | None,
    widths: Widths,
    scoring: Scoring,
) -> Tensor:
    """Each block is attended to apart, and a query's results are then merged.

    query:                  [queries, key heads, sharing, key width]
    blocks, rows, visible:  for each block that is read: its number, its query, and the range of it that is seen
    parts:                  [queries, most blocks]: a query's among those, padded with -1
    shared_out, shared_lse: results for shared prefixes, of which `shared_places` names each query's, or -1
    """
    cached = cache[blocks].float().transpose(1, 2).unsqueeze(2)  # [blocks, key heads, 1, block size, width]
    # Sums of products, unlike matmuls, are fused with the gather, and so copy nothing.
    scores = (query[rows].float().unsqueeze(3) * cached[..., : widths.key]).sum(-1)
    weights, lse = softmax(scores, visible[:, None, None], scoring, torch.float32)
    out = (weights.unsqueeze(-1) * cached.narrow(-1, widths.value_start, widths.value)).sum(3)

    lse = torch.where(parts[..., None, None] >= 0, lse[parts], UNSEEN)
    peak = lse.amax(1)
    if shared_out is not None and shared_lse is not None and shared_places is not None:
        prefix_lse = torch.where(shared_places[:, None, None] >= 0, shared_lse[shared_places], UNSEEN)
        peak = torch.maximum(peak, prefix_lse)
    shares = (lse - peak.unsqueeze(1)).exp()
    total, merged = shares.sum(1), (shares.unsqueeze(-1) * out[parts]).sum(1)
    if shared_out is not None and shared_places is not None:
        prefix_share = (prefix_lse - peak).exp()
        total, merged = total + prefix_share, merged + prefix_share.unsqueeze(-1) * shared_out[shared_places]
    return (merged / total.unsqueeze(-1)).flatten(1, 2).to(query.dtype)


class _Blocks(NamedTuple):
    blocks: Tensor
    rows: Tensor
    visible: Tensor
    parts: Tensor


@dataclass(frozen=True)
class _Prefixes:
    """Runs are padded to the most members and the longest prefix."""

    runs: int
    keys: Tensor  # [runs * key heads * tokens]: rows of the cache as [slots * key heads, width]
    queries: Tensor  # [runs * key heads * members]: rows of the queries as [queries * key heads, ...]
    visible: Tensor
    places: Tensor  # each query's among all runs' members, or -1


class GatheredAttention:
    is_static = False

    def __init__(self, layer: PagedLayer, device: torch.device) -> None:
        self.layer, self.device = layer, device

    def addresses(self) -> tuple[int, ...]:
        return ()

    def _upload(self, values: Ints) -> Tensor:
        return to_device(torch.from_numpy(numpy.ascontiguousarray(values)), self.device)

    def plan(self, batch: PagedBatch, tokens: int) -> None:
        assert batch.steps == 1 and tokens == batch.query_starts[-1]
        self.decoding = batch.decoding
        self.chunks = self._plan_chunks(batch) if batch.decoding < len(batch.tables) else None
        if batch.decoding:
            runs = batch.shared_runs(MIN_SAVING) if self.layer.window is None else []
            runs = _alike(runs)
            self.prefixes = self._plan_prefixes(batch, runs) if runs else None
            self.blocks = self._plan_blocks(batch, runs)

    def _plan_chunks(self, batch: PagedBatch) -> tuple[Tensor, Plan]:
        lengths, counts = batch.lengths[batch.decoding :], batch.query_counts[batch.decoding :]
        chunks, indices = spread(lengths)
        ends = starts_of(lengths)[1:].tolist()
        spans = [range(end - count, end) for end, count in zip(ends, counts.tolist(), strict=True)]
        plan = Plan(
            [Tree(length) for length in lengths.tolist()], self.layer.window, self.device, join(spans)
        )
        return self._upload(batch.slots(batch.decoding + chunks, indices)), plan

    def _plan_blocks(self, batch: PagedBatch, runs: list[SharedRun]) -> _Blocks:
        size, stops = batch.block_size, batch.lengths[: batch.decoding]
        starts = numpy.maximum(0, stops - (self.layer.window or stops))
        for run in runs:
            starts[run.first : run.first + run.members] = run.tokens
        counts = ceil_div(stops, size) - starts // size
        rows, places = spread(counts)
        numbers = starts[rows] // size + places
        visible = numpy.stack([starts[rows], stops[rows]], axis=1) - (numbers * size)[:, None]
        parts = numpy.full((batch.decoding, counts.max()), -1)
        parts[rows, places] = numpy.arange(len(rows))
        blocks = batch.flat_table[batch.table_starts[rows] + numbers]
        columns: list[numpy.ndarray] = [blocks, rows, visible.clip(0, size).astype(numpy.int32)]
        # torch would compile again for an axis of length 1.
        if len(rows) == 1:
            columns = [column.repeat(2, axis=0) for column in columns]
        parts = numpy.pad(parts, [(0, int(side == 1)) for side in parts.shape], constant_values=-1)
        return _Blocks(*map(self._upload, [*columns, parts]))

    def _plan_prefixes(self, batch: PagedBatch, runs: list[SharedRun]) -> _Prefixes:
        firsts, members, tokens = (column[:, None] for column in numpy.array(runs).T)
        key_heads = self.layer.key_heads
        heads = numpy.arange(key_heads)[:, None]
        slots = batch.slots(firsts, numpy.minimum(numpy.arange(tokens.max()), tokens - 1))
        queries = firsts + numpy.minimum(numpy.arange(members.max()), members - 1)
        stops = tokens.repeat(key_heads * members.max() * self.layer.sharing)
        places = numpy.full(batch.decoding, -1)
        for number, run in enumerate(runs):
            places[run.first : run.first + run.members] = number * members.max() + numpy.arange(run.members)
        return _Prefixes(
            runs=len(runs),
            keys=self._upload((slots[:, None] * key_heads + heads).flatten()),
            queries=self._upload((queries[:, None] * key_heads + heads).flatten()),
            visible=self._upload(numpy.stack([0 * stops, stops], axis=1).astype(numpy.int32)),
            places=self._upload(places),
        )

    def __call__(self, query: Tensor, cache: Tensor, indices: Tensor) -> Tensor:
        if self.chunks is None:
            return self._decode(query, cache)
        slots, plan = self.chunks
        keys, values = self._split(cache.flatten(0, 1).index_select(0, slots))
        out = attention(query[self.decoding :], keys, values, plan, self.layer.scoring)
        return torch.cat([self._decode(query[: self.decoding], cache), out]) if self.decoding else out

    def _split(self, cached: Tensor) -> tuple[Tensor, Tensor]:
        widths = self.layer.widths
        return cached[..., : widths.key], cached.narrow(-1, widths.value_start, widths.value)

    def _decode(self, query: Tensor, cache: Tensor) -> Tensor:
        layer = self.layer
        query = query.unflatten(1, (layer.key_heads, layer.sharing))
        shared: tuple[Tensor | None, ...] = (None, None, None)
        if self.prefixes:
            shared = (*self._attend_to_prefixes(query, cache, self.prefixes), self.prefixes.places)
        if self.decoding == 1:
            query = query.repeat(2, 1, 1, 1)
        return attend_to_blocks(query, cache, *self.blocks, *shared, layer.widths, layer.scoring)[
            : self.decoding
        ]

    def _attend_to_prefixes(self, query: Tensor, cache: Tensor, prefixes: _Prefixes) -> tuple[Tensor, Tensor]:
        """Both results start with [members of all runs, key heads, sharing]."""
        layer, batch = self.layer, prefixes.runs * self.layer.key_heads
        cached = cache.flatten(0, 2).index_select(0, prefixes.keys).view(batch, -1, cache.shape[-1])
        queries = query.flatten(0, 1).index_select(0, prefixes.queries).view(batch, -1, query.shape[-1])
        out, lse = attend_in_batch(queries, *self._split(cached), prefixes.visible, layer.scoring)
        shape = (prefixes.runs, layer.key_heads, -1, layer.sharing)
        return (
            out.view(*shape, out.shape[-1]).transpose(1, 2).flatten(0, 1),
            lse.view(shape).transpose(1, 2).flatten(0, 1),
        )


def _alike(runs: list[SharedRun]) -> list[SharedRun]:
    """Those that are worth padding to one size: the largest, for as long as each adds more saving than padding."""
    kept: list[SharedRun] = []
    members = tokens = best_gain = saved = best = 0
    for run in sorted(runs, key=lambda run: -run.members * run.tokens):
        kept.append(run)
        members, tokens = max(members, run.members), max(tokens, run.tokens)
        saved += run.members * run.tokens
        # A matmul takes about an eighth of the time for a query and a key, and the gather that of one query.
        gain = saved - len(kept) * tokens * (1 + members // 8)
        if gain > best_gain:
            best, best_gain = len(kept), gain
    return kept[:best]
