"""Attention for one sequence, rounded where fused kernels round. Tensors are [heads, tokens, head_dim]."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

QUERY_BLOCK = 512  # bounds the memory of the scores


@dataclass(frozen=True)
class Band:
    """Query i sees the keys from i + shift - left to i + shift + right. None is no limit."""

    shift: int = 0
    left: int | None = None
    right: int | None = None

    def key_ranges(self, queries: int, keys: int) -> tuple[Tensor, Tensor]:
        """The start and the stop of each query's keys."""
        diagonal = torch.arange(queries) + self.shift
        start = torch.zeros_like(diagonal) if self.left is None else diagonal - self.left
        stop = torch.full_like(diagonal, keys) if self.right is None else diagonal + self.right + 1
        return start.clamp(0, keys), stop.clamp(0, keys)

    def count_pairs(self, queries: int, keys: int) -> int:
        start, stop = self.key_ranges(queries, keys)
        return int((stop - start).clamp(min=0).sum())


def _for_each_head(tensor: Tensor, heads: int) -> Tensor:
    return tensor.float().repeat_interleave(heads // len(tensor), dim=0)


def _score_blocks(
    query: Tensor, key: Tensor, band: Band, scale: float
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Blocks of queries, the keys that any of them sees, and their masked scores."""
    start, stop = band.key_ranges(query.shape[1], key.shape[1])
    for first in range(0, query.shape[1], QUERY_BLOCK):
        rows = slice(first, first + QUERY_BLOCK)
        positions = torch.arange(int(start[rows].min()), int(stop[rows].max()))
        if len(positions):
            columns = slice(int(positions[0]), int(positions[-1]) + 1)
            hidden = (positions < start[rows, None]) | (positions >= stop[rows, None])
            scores = query[:, rows].float() @ key[:, columns].mT * scale
            yield rows, columns, scores.masked_fill_(hidden, -torch.inf)


def forward(query: Tensor, key: Tensor, value: Tensor, band: Band, scale: float) -> tuple[Tensor, Tensor]:
    """As in FlashAttention-2, a query that sees no key gets zeros, and a log-sum-exp of plus infinity."""
    heads, queries, _ = query.shape
    key, value = _for_each_head(key, heads), _for_each_head(value, heads)
    out = torch.zeros(heads, queries, value.shape[-1])
    lse = torch.full((heads, queries), torch.inf)
    for rows, columns, scores in _score_blocks(query, key, band, scale):
        total = scores.logsumexp(-1)
        lse[:, rows] = total.masked_fill(total == -torch.inf, torch.inf)
        probabilities = (scores - lse[:, rows, None]).exp()
        out[:, rows] = probabilities.to(query.dtype).float() @ value[:, columns]
    return out, lse


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    band: Band,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Takes `out` and `lse` on trust, so they may be those of several calls merged."""
    heads, key_heads = len(query), len(key)
    key, value, grad = _for_each_head(key, heads), _for_each_head(value, heads), grad.float()
    grad_query, grad_key, grad_value = (torch.zeros(tensor.shape) for tensor in (query, key, value))
    delta = (grad * out.float()).sum(-1, keepdim=True)
    lse = lse.masked_fill(lse == -torch.inf, 0)
    for rows, columns, scores in _score_blocks(query, key, band, scale):
        probabilities = (scores - lse[:, rows, None]).exp()
        grad_scores = probabilities * (grad[:, rows] @ value[:, columns].mT - delta[:, rows])
        grad_scores = grad_scores.to(query.dtype).float() * scale
        grad_query[:, rows] = grad_scores @ key[:, columns]
        grad_key[:, columns] += grad_scores.mT @ query[:, rows].float()
        grad_value[:, columns] += probabilities.to(query.dtype).float().mT @ grad[:, rows]
    by_group = (key_heads, heads // key_heads)
    return grad_query, grad_key.unflatten(0, by_group).sum(1), grad_value.unflatten(0, by_group).sum(1)
