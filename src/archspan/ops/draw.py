"""From logits to tokens, with settings for each row. Nothing here sorts the vocabulary, or waits for the device."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from archspan.ops.fusion import fused

BLOCK = 128
WEIGHT_BITS = 30  # of a float32 from 0 to 1, which orders as an integer does


@dataclass(frozen=True)
class DrawSettings:
    """Tensors have a value for each row. One that is None asks nothing of any row."""

    temperature: Tensor  # 1 where the row is greedy
    is_greedy: Tensor | None = None
    top_k: Tensor | None = None  # 0 for all
    largest_top_k: int = 0
    top_p: Tensor | None = None
    is_masked: Tensor | None = None  # whether the row lists the ids that are left, and scores within them


@dataclass(frozen=True)
class Bans:
    ids: Tensor  # each once
    is_banned: Tensor  # [rows, ids]


@fused({"logits": 1, "temperature": 1}, probe=lambda probe: probe[1].fill_(0.7))
def token_weights(logits: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's probability up to a factor, each row's largest logit, and the sum of its weights."""
    peaks = logits.amax(1).float()
    weights = ((logits - peaks.unsqueeze(1)) * (1 / temperature).unsqueeze(1)).exp()
    return weights, peaks, weights.sum(1)


def _some_weights(probe: list[Tensor]) -> None:
    """Powers of two, whose sums are exact in any order."""
    probe[0].copy_(torch.exp2(-(4 * probe[0].abs()).round().clamp(max=5)))
    probe[1].fill_(0.6)


@fused({"weights": 1, "top_p": 1}, probe=_some_weights)
def nucleus(weights: Tensor, top_p: Tensor) -> Tensor:
    """Keeps the largest weights that make up `top_p` of their sum, and any that tie with the last.

    The smallest weight to keep is found bit by bit: it is the largest bound that leaves enough above it.
    """
    bits = weights.view(torch.int32)
    wanted = top_p.unsqueeze(1) * weights.sum(1, keepdim=True)
    bound = torch.zeros_like(wanted, dtype=torch.int32)
    for shift in range(WEIGHT_BITS - 2, -1, -2):
        trials = (bound + (digit << shift) for digit in (1, 2, 3))
        is_enough = [
            torch.where(bits >= trial, weights, 0).sum(1, keepdim=True) >= wanted for trial in trials
        ]
        bound = bound + (sum(enough.int() for enough in is_enough) << shift)
    return torch.where((bits >= bound) | (top_p.unsqueeze(1) >= 1), weights, 0)


def draw(
    logits: Tensor, settings: DrawSettings, uniform: Tensor, bans: Bans | None, kept_ids: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """A token for each row, and its log-prob at the temperature, before any ban, top-k or top-p.

    `uniform` holds a number in [0, 1) for each row. `logits` is overwritten. If a row of it is not finite, nor is
    its log-prob.

    A masked row keeps no more than its top-k, even if others tie with the last, and its log-prob is within what is
    left. Those ids are written to `kept_ids`, which is [rows, largest top-k], with -1 after them.
    """
    temperature = settings.temperature
    if bans:
        held_back = logits.index_select(1, bans.ids)
        logits.index_copy_(1, bans.ids, held_back.masked_fill(bans.is_banned, -torch.inf))
    weights, peaks, totals = token_weights(logits, temperature)
    log_totals = totals.log()
    if bans:
        banned = (held_back - peaks.unsqueeze(1)) / temperature.unsqueeze(1)
        log_totals = torch.logaddexp(log_totals, banned.masked_fill(~bans.is_banned, -torch.inf).logsumexp(1))

    if settings.top_k is not None:
        largest, likeliest = logits.topk(min(settings.largest_top_k, logits.shape[1]))
        last = largest.gather(1, (settings.top_k - 1).clamp(0, largest.shape[1] - 1).unsqueeze(1))
        weights.masked_fill_((logits < last) & (settings.top_k > 0).unsqueeze(1), 0)
        if settings.is_masked is not None:
            _drop_ties_(weights, likeliest, settings.top_k, settings.is_masked)
    if settings.top_p is not None:
        weights = nucleus(weights, settings.top_p)
    if settings.is_masked is not None and kept_ids is not None:
        left = weights.gather(1, likeliest)
        kept_ids.copy_(likeliest.masked_fill(left == 0, -1))
        log_totals = torch.where(settings.is_masked, left.sum(1).log(), log_totals)
    tokens = _invert(weights, uniform).clamp_(max=logits.shape[1] - 1)
    if settings.is_greedy is not None:
        tokens = torch.where(settings.is_greedy, logits.argmax(1), tokens)
    chosen = logits.gather(1, tokens.unsqueeze(1)).squeeze(1)
    return tokens, (chosen - peaks) / temperature - log_totals


def _drop_ties_(weights: Tensor, likeliest: Tensor, top_k: Tensor, is_masked: Tensor) -> None:
    """Leaves a masked row only the weights of the first `top_k` among `likeliest`."""
    is_masked = is_masked.unsqueeze(1)
    is_past = torch.arange(likeliest.shape[1], device=weights.device) >= top_k.unsqueeze(1)
    left = weights.gather(1, likeliest).masked_fill_(is_masked & is_past, 0)
    weights.masked_fill_(is_masked, 0).scatter_(1, likeliest, left)


def _invert(weights: Tensor, uniform: Tensor) -> Tensor:
    """Inverse-CDF sampling: first a block of the vocabulary, then a token in it, so no long sum is made."""
    if padding := -weights.shape[1] % BLOCK:
        weights = functional.pad(weights, (0, padding))
    blocks = weights.unflatten(1, (-1, BLOCK))
    block, inside = _search(blocks.sum(2), uniform.unsqueeze(1))
    offset, _ = _search(blocks.gather(1, block.unsqueeze(2).expand(-1, 1, BLOCK)).squeeze(1), inside)
    return (block * BLOCK + offset).squeeze(1)


def _search(weights: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """The entry that `uniform` falls in, never one of weight 0, and how far into it. Both are [rows, 1]."""
    ends = weights.cumsum(1, dtype=torch.float64)
    point = uniform.clamp(0, 1 - 1e-12) * ends[:, -1:]
    # A GPU's scan adds in a tree, so an entry of weight 0 can end a rounding error past the one before it.
    is_past = (ends > point) & (weights > 0)
    index = is_past.to(torch.uint8).argmax(1, keepdim=True)
    return index, 1 - (ends.gather(1, index) - point) / weights.gather(1, index)
