"""Attention from batched matmuls, a tile at a time. It takes anything, and on a CPU it beats torch's flash kernel."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from math import prod
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from archspan.device import to_device
from archspan.ops.attention.kernel import Scoring
from archspan.ops.attention.plan import Call
from archspan.ops.fusion import fused

TILE_SCORES = {"cpu": 1 << 21, "cuda": 1 << 26}  # on a CPU they should stay in its cache
MIN_TILE_QUERIES = 16
BUNCH_PAIRS = 160 * 160  # up to this many queries times keys, one more tile costs more than masked scores do
BATCHED_BLOCKS = 4  # this many of one shape are cheaper as a batch than as bunches
UNSEEN = -1e30  # finite, because a query may see none of a tile's keys


def capped(scores: Tensor, scoring: Scoring) -> Tensor:
    scores = scores.float() * scoring.scale
    return scoring.cap * torch.tanh(scores / scoring.cap) if scoring.cap else scores


def shares(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """The definitions' softmax of [heads, queries, keys]."""
    if sinks is None:
        return scores.softmax(-1)
    column = sinks.float()[:, None, None].expand(-1, scores.shape[1], 1)
    return torch.cat([scores, column], dim=-1).softmax(-1)[..., :-1]


def _masked(scores: Tensor, visible: Tensor, scoring: Scoring) -> Tensor:
    columns = torch.arange(scores.shape[-1], device=scores.device, dtype=visible.dtype)
    is_visible = (columns >= visible[..., :1]) & (columns < visible[..., 1:])
    return torch.where(is_visible, capped(scores, scoring), UNSEEN)


def _some_visible(probe: list[Tensor]) -> None:
    _scores, visible, *_ = probe
    visible[:, 0] //= 2
    visible[:, 1] += visible[:, 0] + 1


def softmax(scores: Tensor, visible: Tensor, scoring: Scoring, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each row's weights and log-sum-exp, over the columns from `visible[..., 0]` up to `visible[..., 1]`."""
    scores = _masked(scores, visible, scoring)
    peak = scores.amax(-1, keepdim=True)
    weights = (scores - peak).exp()
    total = weights.sum(-1, keepdim=True)
    return (weights * (1 / total)).to(dtype), (peak + total.log()).squeeze(-1)


@fused({"scores": 2, "visible": 1}, probe=_some_visible)
def attention_softmax(
    scores: Tensor, visible: Tensor, scoring: Scoring, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    return softmax(scores, visible, scoring, dtype)


@fused({"scores": 2, "visible": 1, "grad_weights": 2, "lse": 1, "expected": 1}, probe=_some_visible)
def attention_softmax_gradient(
    scores: Tensor, visible: Tensor, scoring: Scoring, grad_weights: Tensor, lse: Tensor, expected: Tensor
) -> tuple[Tensor, Tensor]:
    """The weights again, and the scores' gradient. `expected` is the weighted mean of `grad_weights`."""
    weights = (_masked(scores, visible, scoring) - lse[:, None]).exp()
    grad = weights * (grad_weights.float() - expected[:, None]) * scoring.scale
    if scoring.cap:
        grad = grad * (1 - (capped(scores, scoring) / scoring.cap).square())
    return weights.to(grad_weights.dtype), grad.to(grad_weights.dtype)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    """Tensors are [batch, rows, head_dim]. `visible` is [batch * query rows, 2]: each query's range of keys."""
    scores = query @ key.mT
    weights, lse = attention_softmax(scores.flatten(0, 1), visible, scoring, value.dtype)
    return weights.view_as(scores) @ value, lse.view(query.shape[:2])


@dataclass(frozen=True)
class _Tile:
    """Some queries of each of `count` neighbouring bunches of one shape, and the keys that those can see."""

    count: int
    key_heads: int
    all_queries: slice  # of the call
    all_keys: slice
    queries: slice  # of each block
    keys: slice
    visible: Tensor  # for each row of the scores

    def _view(self, tensor: Tensor, whole: slice, part: slice) -> Tensor:
        """[blocks, key heads, tokens, heads that share a key head, ...]"""
        blocks = tensor[whole].unflatten(0, (self.count, -1))[:, part]
        return blocks.unflatten(2, (self.key_heads, -1)).transpose(1, 2)

    def of_queries(self, tensor: Tensor) -> Tensor:
        return self._view(tensor, self.all_queries, self.queries)

    def of_keys(self, tensor: Tensor) -> Tensor:
        return self._view(tensor, self.all_keys, self.keys)


def _batched(view: Tensor) -> Tensor:
    """The heads that share a key head become more of its queries."""
    return view.flatten(2, 3).flatten(0, 1)


Bunch = list[tuple[int, int]]  # neighbouring blocks that are computed as one: their queries and keys


def _sizes(bunch: Bunch) -> tuple[int, int]:
    return sum(queries for queries, _ in bunch), sum(keys for _, keys in bunch)


def _bunches(call: Call) -> list[Bunch]:
    bunches: list[Bunch] = []
    for block, alike in groupby(zip(call.query_lengths, call.key_lengths, strict=True)):
        count = len(list(alike))
        for _ in range(count):
            if bunches and count < BATCHED_BLOCKS and prod(_sizes([*bunches[-1], block])) <= BUNCH_PAIRS:
                bunches[-1].append(block)
            else:
                bunches.append([block])
    return bunches


def _visible(bunch: Bunch, call: Call) -> Tensor:
    """For each of its queries, the range of its keys that the query sees."""
    ranges = []
    first = 0
    for queries, keys in bunch:
        ends = torch.arange(keys - queries + 1, keys + 1) if call.causal else torch.full((queries,), keys)
        starts = (ends - (call.window or keys)).clamp(min=0)
        ranges.append(first + torch.stack([starts, ends], dim=1))
        first += keys
    return torch.cat(ranges).int()


def _cut_into_tiles(call: Call, heads: int, key_heads: int, device: torch.device) -> Iterator[_Tile]:
    first_query = first_key = 0
    for bunch, alike in groupby(_bunches(call)):
        queries, keys = _sizes(bunch)
        remaining = len(list(alike))
        visible = _visible(bunch, call)
        rows = max(MIN_TILE_QUERIES, TILE_SCORES[device.type] // heads // keys)
        while remaining:
            count = min(remaining, max(1, rows // queries))
            all_queries = slice(first_query, first_query + count * queries)
            all_keys = slice(first_key, first_key + count * keys)
            for start in range(0, queries, rows):
                part = slice(start, min(start + rows, queries))
                seen = slice(int(visible[part.start, 0]), int(visible[part.stop - 1, 1]))
                by_row = (visible[part] - seen.start)[None, :, None].expand(
                    count * key_heads, -1, heads // key_heads, -1
                )
                yield _Tile(
                    count,
                    key_heads,
                    all_queries,
                    all_keys,
                    part,
                    seen,
                    to_device(by_row.reshape(-1, 2), device),
                )
            first_query, first_key = all_queries.stop, all_keys.stop
            remaining -= count


_known_tiles: WeakKeyDictionary[Call, dict[tuple[int, int], list[_Tile]]] = WeakKeyDictionary()


def _tiles(call: Call, heads: int, key_heads: int, device: torch.device) -> list[_Tile]:
    """All layers and both passes share them."""
    known = _known_tiles.setdefault(call, {})
    if (heads, key_heads) not in known:
        known[heads, key_heads] = list(_cut_into_tiles(call, heads, key_heads, device))
    return known[heads, key_heads]


class Matmuls:
    takes_dense = False

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, call: Call, scoring: Scoring
    ) -> tuple[Tensor, Tensor]:
        heads = query.shape[1]
        out = query.new_empty(len(query), heads, value.shape[-1])
        lse = query.new_empty(len(query), heads, dtype=torch.float32)
        for tile in _tiles(call, heads, key.shape[1], query.device):
            parts = _attend(
                _batched(tile.of_queries(query)),
                _batched(tile.of_keys(key)),
                _batched(tile.of_keys(value)),
                tile.visible,
                scoring,
            )
            for whole, part in zip((out, lse), parts, strict=True):
                target = tile.of_queries(whole)
                target.copy_(part.view_as(target))
        return out, lse

    def backward(
        self,
        grad: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        out: Tensor,
        lse: Tensor,
        call: Call,
        scoring: Scoring,
    ) -> tuple[Tensor, Tensor, Tensor]:
        heads = query.shape[1]
        expected = row_dots(grad, out)
        grad_query = torch.empty_like(query)
        grad_key, grad_value = (torch.zeros_like(tensor, dtype=torch.float32) for tensor in (key, value))
        for tile in _tiles(call, heads, key.shape[1], query.device):
            grads = _batched(tile.of_queries(grad))
            queries = _batched(tile.of_queries(query))
            lses = _batched(tile.of_queries(lse))
            means = _batched(tile.of_queries(expected))
            keys = _batched(tile.of_keys(key))
            values = _batched(tile.of_keys(value))
            scores = queries @ keys.mT
            weights, grad_scores = attention_softmax_gradient(
                scores.flatten(0, 1),
                tile.visible,
                scoring,
                (grads @ values.mT).flatten(0, 1),
                lses.flatten(),
                means.flatten(),
            )
            weights, grad_scores = weights.view_as(scores), grad_scores.view_as(scores)
            target = tile.of_queries(grad_query)
            target.copy_((grad_scores @ keys).view_as(target))
            for total, part in ((grad_key, grad_scores.mT @ queries), (grad_value, weights.mT @ grads)):
                target = tile.of_keys(total)
                target.add_(part.view_as(target))
        return grad_query, grad_key.to(key.dtype), grad_value.to(value.dtype)


@fused({"a": 1, "b": 1})
def row_dots(a: Tensor, b: Tensor) -> Tensor:
    return (a.float() * b.float()).sum(-1)
