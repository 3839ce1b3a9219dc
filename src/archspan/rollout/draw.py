"""From logits to tokens."""

import torch
from torch import Tensor
from torch.nn import functional

from archspan.errors import RunError
from archspan.ops.fusion import fused
from archspan.rollout.request import Sampling

BLOCK = 256


@fused({"logits": 1}, probe=lambda probe: probe[1].fill_(0.7))
def token_weights(logits: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's probability up to a factor, each row's largest logit, and the sum of its weights."""
    peaks = logits.amax(1).float()
    weights = ((logits - peaks.unsqueeze(1)) * (1 / temperature)).exp()
    return weights, peaks, weights.sum(1)


def draw(
    logits: Tensor, sampling: Sampling, uniform: Tensor, banned: list[int] | Tensor, too_short: Tensor
) -> tuple[Tensor, Tensor]:
    """A token and its log-prob for each row of `logits`.

    `uniform` holds a number in [0, 1) for each row. Rows marked `too_short` cannot draw a stop token.
    """
    temperature = torch.full((1,), sampling.temperature or 1.0, device=logits.device)
    weights, peaks, totals = token_weights(logits, temperature)
    if not totals.isfinite().all():
        raise RunError(
            "The model's logits are not finite. Its weights are damaged, or the learning rate is too high."
        )

    stops = [token for token in sampling.stop_ids if token < logits.shape[1]]
    if len(banned) or (stops and too_short.any()):
        banned = torch.as_tensor(banned, dtype=torch.long).to(logits.device)
        weights.index_fill_(1, banned, 0)
        weights[:, stops] *= ~too_short.unsqueeze(1)
        if (lost := weights.sum(1) < 1e-20).any():  # every allowed token underflowed
            allowed = (logits[lost].float() / temperature).index_fill_(1, banned, -torch.inf)
            allowed[:, stops] = allowed[:, stops].masked_fill(too_short[lost, None], -torch.inf)
            weights[lost] = allowed.softmax(1)

    if sampling.temperature == 0:
        tokens = weights.argmax(1)
    elif sampling.top_k or sampling.top_p < 1:
        top, order = weights.topk(min(sampling.top_k or weights.shape[1], weights.shape[1]))
        if sampling.top_p < 1:
            top *= top.cumsum(1) - top < sampling.top_p * top.sum(1, keepdim=True)
        tokens = order.gather(1, _invert(top, uniform).unsqueeze(1)).squeeze(1)
    else:
        tokens = _invert(weights, uniform)
    chosen = logits.gather(1, tokens.unsqueeze(1)).squeeze(1).float()
    return tokens, (chosen - peaks) / temperature - totals.log()


def _invert(weights: Tensor, uniform: Tensor) -> Tensor:
    """Inverse-CDF sampling: first a block of the vocabulary, then a token in it, so no long sum is made."""
    if padding := -weights.shape[1] % BLOCK:
        weights = functional.pad(weights, (0, padding))
    blocks = weights.unflatten(1, (-1, BLOCK))
    block, inside = _search(blocks.sum(2), uniform)
    offset, _ = _search(blocks[torch.arange(len(block), device=block.device), block], inside)
    return block * BLOCK + offset


def _search(weights: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """The entry that `uniform` falls in, never one of weight 0, and how far into it."""
    ends = weights.double().cumsum(1)
    point = uniform.clamp(0, 1 - 1e-12).unsqueeze(1) * ends[:, -1:]
    index = torch.searchsorted(ends, point, right=True)
    width = weights.gather(1, index)
    return index.squeeze(1), (1 - (ends.gather(1, index) - point) / width).squeeze(1)
