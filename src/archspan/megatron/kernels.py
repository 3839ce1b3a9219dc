"""Attention over one block of queries and keys, with the log-sum-exp that lets blocks be merged.

Tensors are [batch, heads, tokens, channels]. Keys and values may have fewer heads than queries.
A mask is added to the scores, and leaves every query at least one key.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

aten = torch.ops.aten


class Scoring(NamedTuple):
    scale: float
    cap: float | None = None  # a score becomes cap * tanh(score / cap)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scoring: Scoring,
    causal: bool = False,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    if query.is_cpu and not scoring.cap:
        return aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, 0.0, causal, attn_mask=mask, scale=scoring.scale
        )
    if not scoring.cap and _flash_applies(query, mask):
        return aten._scaled_dot_product_flash_attention(query, key, value, 0.0, causal, scale=scoring.scale)[
            :2
        ]
    return plain_attend(query, key, value, scoring, causal, mask)


def attend_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    scoring: Scoring,
    causal: bool,
    mask: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """A block's share of the gradients. `out` and `lse` are those of all blocks merged."""
    if query.is_cpu and not scoring.cap:
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, query, key, value, out, lse, 0.0, causal, attn_mask=mask, scale=scoring.scale
        )
    if not scoring.cap and _flash_applies(query, mask):
        no_seed = torch.zeros(2, dtype=torch.uint64, device=query.device)  # read only for dropout
        tensors = (grad, query, key, value, out, lse.contiguous())
        lengths = (None, None, query.shape[2], key.shape[2])
        return aten._scaled_dot_product_flash_attention_backward(
            *tensors, *lengths, 0.0, causal, no_seed, no_seed[0], scale=scoring.scale
        )
    return plain_attend_backward(grad, query, key, value, out, lse, scoring, causal, mask)


def merge_(out: Tensor, lse: Tensor, other: Tensor, other_lse: Tensor) -> None:
    """Fold attention over further keys into `out` and `lse`."""
    share = torch.sigmoid(other_lse - lse).unsqueeze(-1)
    out.lerp_(other.to(out.dtype), share.to(out.dtype))
    torch.logaddexp(lse, other_lse, out=lse)


def _flash_applies(query: Tensor, mask: Tensor | None) -> bool:
    channels = query.shape[-1]
    return (
        mask is None
        and query.dtype == torch.bfloat16
        and channels % 8 == 0
        and channels <= 256
        and torch.cuda.get_device_capability(query.device)[0] >= 8
    )


def _by_key_head(tensor: Tensor, key: Tensor) -> Tensor:
    return tensor.float().unflatten(1, (key.shape[1], -1))


def _scores(query: Tensor, key: Tensor, scoring: Scoring, causal: bool, mask: Tensor | None) -> Tensor:
    scores = _by_key_head(query, key) @ _by_key_head(key, key).mT * scoring.scale
    if scoring.cap:
        scores = scores.div_(scoring.cap).tanh_().mul_(scoring.cap)
    if causal:
        scores += torch.full(scores.shape[-2:], -torch.inf, device=scores.device).triu_(1)
    return scores if mask is None else scores + mask.unsqueeze(-3)


def plain_attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scoring: Scoring,
    causal: bool = False,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The same from matrix products, for what CUDA's flash attention does not take."""
    scores = _scores(query, key, scoring, causal, mask)
    out = scores.softmax(-1) @ _by_key_head(value, key)
    return out.flatten(1, 2).to(query.dtype), scores.logsumexp(-1).flatten(1, 2)


def plain_attend_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    scoring: Scoring,
    causal: bool,
    mask: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    probs = (_scores(query, key, scoring, causal, mask) - _by_key_head(lse, key).unsqueeze(-1)).exp_()
    grad = _by_key_head(grad, key)
    expected = (grad * _by_key_head(out, key)).sum(-1, keepdim=True)
    grad_scores = probs * (grad @ _by_key_head(value, key).mT - expected) * scoring.scale
    if scoring.cap:
        grad_scores *= 1 - (_scores(query, key, scoring, False, None) / scoring.cap) ** 2
    grad_query = (grad_scores @ _by_key_head(key, key)).flatten(1, 2)
    return grad_query, (grad_scores.mT @ _by_key_head(query, key)).sum(2), (probs.mT @ grad).sum(2)


def settings_of(module: Any, query: Tensor, options: dict[str, Any]) -> tuple[Scoring, int | None]:
    """The scoring and the window that a layer of transformers' asks its attention function for."""
    window = options.get("sliding_window") or getattr(module, "sliding_window", None)
    is_declared = hasattr(type(module.config), "sliding_window")  # a stray key in config.json changes nothing
    if is_declared and "sliding_window" not in options and not getattr(module.config, "layer_types", None):
        window = window or getattr(module.config, "sliding_window", None)  # some put it only in their mask
    return Scoring(options.get("scaling") or query.shape[-1] ** -0.5, options.get("softcap")), window
