"""Paged attention from torch's own operators, which a CPU uses.

A decoding sequence's own blocks are read where they lie, one by one, so ragged lengths cost no padding. A shared
prefix is gathered once, for matmuls with all of its queries. A chunk's context is gathered for packed attention.
"""

from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from archspan.device import to_device
from archspan.ops.attention import Plan, Scoring, Tree, attention
from archspan.ops.attention.matmul_kernel import UNSEEN, softmax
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
    for visible in (probe[4], probe[8]):
        if visible is not None:
            visible[:, 0] //= 2
            visible[:, 1] += visible[:, 0] + 1


@fused(
    {"query": "r", "cache": "b", "blocks": "n", "rows": "n", "visible": "n", "parts": "rp"}
    | {"prefix_keys": "st", "prefix_queries": "sm", "prefix_visible": "s", "prefix_places": "r"},
    probe=_valid_probe,
)
def attend_to_blocks(
    query: Tensor,
    cache: Tensor,
    blocks: Tensor,
    rows: Tensor,
    visible: Tensor,
    parts: Tensor,
    prefix_keys: Tensor | None,
    prefix_queries: Tensor | None,
    prefix_visible: Tensor | None,
    prefix_places: Tensor | None,
    widths: Widths,
    scoring: Scoring,
    sinks: Tensor | None,
) -> Tensor:
    """Each block and each shared prefix is attended to apart, and a query's results are then merged.

    `query` is [queries, key heads, sharing, key width]. The next arguments are a `_Blocks` and a `_Prefixes`.
    """
    keys, values = cache[..., : widths.key], cache.narrow(-1, widths.value_start, widths.value)

    def of_blocks(cached: Tensor) -> Tensor:
        """[blocks, key heads, 1, block size, width]"""
        return cached[blocks].float().transpose(1, 2).unsqueeze(2)

    # Sums of products, unlike matmuls, are fused with the gather, and so copy nothing.
    scores = (query.float()[rows].unsqueeze(3) * of_blocks(keys)).sum(-1)
    weights, lse = softmax(scores, visible[:, None, None], scoring, torch.float32)
    out = (weights.unsqueeze(-1) * of_blocks(values)).sum(3)

    lse = torch.where(parts[..., None, None] >= 0, lse[parts], UNSEEN)
    peak = lse.amax(1)
    shares = (lse - peak.unsqueeze(1)).exp()
    total = shares.sum(1)
    all_lse = peak + total.log()
    merged = (shares.unsqueeze(-1) * out[parts]).sum(1) / total.unsqueeze(-1)
    if prefix_keys is not None and prefix_visible is not None and prefix_places is not None:
        members = query.flatten(0, 1)[prefix_queries]  # [runs * key heads, members, sharing, key width]
        scores = members.flatten(1, 2) @ keys.flatten(0, 2)[prefix_keys].mT
        weights, prefix_lse = softmax(scores, prefix_visible[:, None], scoring, cache.dtype)
        prefix_out = weights @ values.flatten(0, 2)[prefix_keys]
        run, member = prefix_places.unbind(-1)
        prefix_out, prefix_lse = (
            result.unflatten(1, members.shape[1:3])[run, member] for result in (prefix_out, prefix_lse)
        )
        prefix_lse = torch.where(run.unsqueeze(-1) >= 0, prefix_lse, UNSEEN)
        merged = merged.lerp(prefix_out.float(), torch.sigmoid(prefix_lse - all_lse).unsqueeze(-1))
        all_lse = torch.logaddexp(all_lse, prefix_lse)
    if sinks is not None:
        merged = merged * torch.sigmoid(all_lse - sinks.float().view(query.shape[1:3])).unsqueeze(-1)
    return merged.flatten(1, 2).to(query.dtype)


class _Blocks(NamedTuple):
    # For each block that is read:
    blocks: Tensor
    rows: Tensor  # its query
    visible: Tensor  # the range of it that is seen
    parts: Tensor  # [queries, most blocks]: each query's among those, padded with -1


class _Prefixes(NamedTuple):
    """The first axis is each run's key heads. Runs are padded to the most members and the longest prefix."""

    keys: Tensor | None = None  # [.., tokens]: rows of the cache as [slots * key heads, width]
    queries: Tensor | None = None  # [.., members]: rows of the queries as [queries * key heads, ...]
    visible: Tensor | None = None
    places: Tensor | None = None  # [queries, key heads, 2]: each one's index in `queries`, or -1


class GatheredAttention:
    is_static = False

    def __init__(self, layer: PagedLayer, device: torch.device) -> None:
        self.layer, self.device = layer, device

    def addresses(self) -> tuple[int, ...]:
        return ()

    def _upload(self, values: numpy.ndarray) -> Tensor:
        return to_device(torch.from_numpy(numpy.ascontiguousarray(values)), self.device)

    def plan(self, batch: PagedBatch, tokens: int) -> None:
        assert batch.steps == 1 and tokens == batch.query_starts[-1]
        self.decoding = batch.decoding
        self.chunks = self._plan_chunks(batch) if batch.decoding < len(batch.tables) else None
        if batch.decoding:
            runs = batch.shared_runs(MIN_SAVING) if self.layer.window is None else []
            runs = _alike(runs)
            self.prefixes = self._plan_prefixes(batch, runs) if runs else _Prefixes()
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
        heads = numpy.arange(key_heads)
        slots = batch.slots(firsts, numpy.minimum(numpy.arange(tokens.max()), tokens - 1))
        queries = firsts + numpy.minimum(numpy.arange(members.max()), members - 1)
        stops = tokens.repeat(key_heads)
        places = numpy.full((batch.decoding, key_heads, 2), -1)
        for number, run in enumerate(runs):
            own = places[run.first : run.first + run.members]
            own[..., 0], own[..., 1] = number * key_heads + heads, numpy.arange(run.members)[:, None]

        def by_head(indices: Ints) -> Tensor:
            return self._upload(indices[:, None] * key_heads + heads[:, None]).flatten(0, 1)

        visible = numpy.stack([0 * stops, stops], axis=1).astype(numpy.int32)
        return _Prefixes(by_head(slots), by_head(queries), self._upload(visible), self._upload(places))

    def __call__(self, query: Tensor, cache: Tensor, indices: Tensor, sinks: Tensor | None = None) -> Tensor:
        if self.chunks is None:
            return self._decode(query, cache, sinks)
        slots, plan = self.chunks
        cached, widths = cache.flatten(0, 1).index_select(0, slots), self.layer.widths
        keys, values = cached[..., : widths.key], cached.narrow(-1, widths.value_start, widths.value)
        out = attention(query[self.decoding :], keys, values, plan, self.layer.scoring, sinks)
        return torch.cat([self._decode(query[: self.decoding], cache, sinks), out]) if self.decoding else out

    def _decode(self, query: Tensor, cache: Tensor, sinks: Tensor | None) -> Tensor:
        layer = self.layer
        query = query.reshape(len(query), layer.key_heads, layer.sharing, -1)
        if self.decoding == 1:
            query = query.repeat(2, 1, 1, 1)
        out = attend_to_blocks(query, cache, *self.blocks, *self.prefixes, layer.widths, layer.scoring, sinks)
        return out[:1] if self.decoding == 1 else out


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
