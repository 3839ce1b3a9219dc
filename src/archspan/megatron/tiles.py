"""Attention over a pack, as tiles: no mask over the whole pack, and no copy of a prompt's keys.

A pack is a row of trees. A tree is a prompt followed by its responses; a response sees the prompt and
itself. The first tile that covers a query is `own`; the later ones are merged into it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from archspan import native
from archspan.megatron import kernels
from archspan.native import operators

MAX_ROWS = 2048  # bounds the scores that the plain kernel holds
MASKED_ROWS = 256  # bounds a window's mask
BUNCH = 96  # responses this short in total share one masked call, which is cheaper than one each


@dataclass(frozen=True)
class Tree:
    prompt: int
    responses: tuple[int, ...] = ()

    def __len__(self) -> int:
        return self.prompt + sum(self.responses)

    @property
    def depth(self) -> int:
        """The length of the longest sequence."""
        return self.prompt + max(self.responses, default=0)


@dataclass(frozen=True)
class Tile:
    queries: range
    keys: range
    own: bool
    causal: bool = False
    masked: bool = False


class TilePlan:
    """The tiles for the queries in `spans`, against the keys of the whole pack."""

    def __init__(
        self, trees: Sequence[Tree], window: int | None, device: torch.device, spans: Sequence[range] = ()
    ) -> None:
        self.trees, self.window = trees, window
        self.spans = spans or [range(sum(map(len, trees)))]
        depths, branches = [], []
        for tree in trees:
            for index, length in enumerate((tree.prompt, *tree.responses)):
                depths.append(torch.arange(length) + (tree.prompt if index else 0))
                branches.append(torch.full((length,), index))
        self.depths, self.branches = torch.cat(depths).to(device), torch.cat(branches).to(device)
        self.tiles: list[tuple[slice, Tile]] = []  # with the queries' rows among those held here
        held = 0
        for span in self.spans:
            for tile in _cover(trees, span, window):
                first = held + tile.queries.start - span.start
                self.tiles.append((slice(first, first + len(tile.queries)), tile))
            held += len(span)

    @cached_property
    def ranges(self) -> Tensor:
        """The same as two ranges of keys for each query: the start and end in its prompt, and in its own run."""
        places, depths = torch.arange(len(self.depths)), self.depths.cpu()
        sizes = torch.tensor([len(tree) for tree in self.trees])
        tree_start = (sizes.cumsum(0) - sizes).repeat_interleave(sizes)
        shared = torch.tensor([tree.prompt for tree in self.trees]).repeat_interleave(sizes) * (
            self.branches.cpu() > 0
        )
        hidden = (depths + 1 - self.window).clamp(min=0) if self.window else torch.zeros_like(depths)
        bounds = (
            tree_start + hidden,
            tree_start + shared,
            places - depths + hidden.maximum(shared),
            places + 1,
        )
        return torch.cat([torch.stack(bounds, dim=1)[_slice(span)] for span in self.spans]).int()

    def mask(self, tile: Tile, dtype: torch.dtype) -> Tensor | None:
        if not tile.masked:
            return None
        queries, keys = _slice(tile.queries), _slice(tile.keys)
        distance = self.depths[queries, None] - self.depths[keys]
        seen = distance >= 0
        if tile.own:
            seen &= self.branches[queries, None] == self.branches[keys]
        if self.window:
            seen &= distance < self.window
        return torch.where(seen, 0.0, -torch.inf).to(dtype)


def _slice(span: range) -> slice:
    return slice(span.start, span.stop)


def _pieces(run: range, span: range, size: int) -> Iterator[range]:
    stop = min(run.stop, span.stop)
    for start in range(max(run.start, span.start), stop, size):
        yield range(start, min(start + size, stop))


def _cover(trees: Sequence[Tree], span: range, window: int | None) -> Iterator[Tile]:
    start = 0
    for tree in trees:
        prompt = range(start, start + tree.prompt)
        responses, start = [], prompt.stop
        for length in tree.responses:
            responses.append(range(start, start + length))
            start += length
        if window and tree.depth > window:
            yield from _windowed(prompt, responses, span, window)
        else:
            yield from _unlimited(prompt, responses, span)


def _unlimited(prompt: range, responses: list[range], span: range) -> Iterator[Tile]:
    runs = [(prompt, False)]
    for response in responses:
        last, _ = runs[-1]
        if len(runs) > 1 and len(last) + len(response) <= BUNCH:
            runs[-1] = (range(last.start, response.stop), True)
        else:
            runs.append((response, False))
    for run, bunched in runs:
        for queries in _pieces(run, span, MAX_ROWS):
            if bunched:
                yield Tile(queries, range(run.start, queries.stop), own=True, masked=True)
                continue
            yield Tile(queries, queries, own=True, causal=True)
            if queries.start > run.start:
                yield Tile(queries, range(run.start, queries.start), own=False)
    if responses:
        for queries in _pieces(range(prompt.stop, responses[-1].stop), span, MAX_ROWS):
            yield Tile(queries, prompt, own=False)


def _windowed(prompt: range, responses: list[range], span: range, window: int) -> Iterator[Tile]:
    for run in (prompt, *responses):
        for queries in _pieces(run, span, MASKED_ROWS):
            keys = range(max(run.start, queries.start - window + 1), queries.stop)
            yield Tile(queries, keys, own=True, masked=True)
    for response in responses:
        near_prompt = response[: window - 1]
        for queries in _pieces(near_prompt, span, MASKED_ROWS):
            reach = window - 1 - (queries.start - response.start)
            yield Tile(queries, prompt[-reach:], own=False, masked=True)


def tree_attention(
    query: Tensor, key: Tensor, value: Tensor, plan: TilePlan, scale: float, cap: float | None = None
) -> Tensor:
    """Tensors are [tokens, heads, channels]. With `cap`, a score is cap * tanh(score / cap)."""
    tensors = equal_channels(query, key, value)
    if native.applies(query) and not cap:
        out = operators.Attention.apply(*tensors, plan.ranges, scale)
    else:
        out = _TreeAttention.apply(*tensors, plan, kernels.Scoring(scale, cap))
    return out if out.shape[-1] == value.shape[-1] else out[..., : value.shape[-1]]


def equal_channels(*tensors: Tensor) -> list[Tensor]:
    """The kernels want one width, and latent attention has two. Zeros change no score."""
    width = max(tensor.shape[-1] for tensor in tensors)
    return [t if t.shape[-1] == width else functional.pad(t, (0, width - t.shape[-1])) for t in tensors]


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(0, 1).unsqueeze(0) for tensor in tensors]


class _TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, plan: TilePlan, scoring: kernels.Scoring
    ) -> Tensor:
        result = query.new_empty(query.shape, dtype=torch.float32)
        sums = query.new_empty(query.shape[:2], dtype=torch.float32)
        q, k, v, out, lse = _heads_first(query, key, value, result, sums)
        for rows, tile in plan.tiles:
            keys = _slice(tile.keys)
            part, part_lse = kernels.attend(
                q[:, :, rows], k[:, :, keys], v[:, :, keys], scoring, tile.causal, plan.mask(tile, q.dtype)
            )
            if tile.own:
                out[:, :, rows], lse[:, :, rows] = part, part_lse
            else:
                kernels.merge_(out[:, :, rows], lse[:, :, rows], part, part_lse)
        result = result.to(query.dtype)
        ctx.save_for_backward(query, key, value, result, sums)
        ctx.plan, ctx.scoring = plan, scoring
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        totals = [tensor.new_zeros(tensor.shape, dtype=torch.float32) for tensor in saved[:3]]
        grad, q, k, v, out, lse = _heads_first(grads[0].contiguous(), *saved)
        views = _heads_first(*totals)
        for rows, tile in ctx.plan.tiles:
            keys = _slice(tile.keys)
            parts = kernels.attend_backward(
                grad[:, :, rows],
                q[:, :, rows],
                k[:, :, keys],
                v[:, :, keys],
                out[:, :, rows],
                lse[:, :, rows],
                ctx.scoring,
                tile.causal,
                ctx.plan.mask(tile, q.dtype),
            )
            for view, tokens, part in zip(views, (rows, keys, keys), parts, strict=True):
                view[:, :, tokens].add_(part)
        return *(total.to(q.dtype) for total in totals), None, None
