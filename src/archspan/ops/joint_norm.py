"""RMSNorms over all query heads and over all key heads, of which a rank has only some, and then RoPE.

The ranks add up their `sum_squares`. `means` is [tokens, 2]: the mean squares of the queries and of the keys.
The layouts of `qkv` are those of `ops.rope`, and the norms' weights are shaped like the heads that they scale.
"""

import torch
from torch import Tensor

from archspan.ops.fusion import fused
from archspan.ops.rope import rotate_for_cache, split_and_rotate


def _split(qkv: Tensor, key_heads: int) -> list[Tensor]:
    return list(qkv.float().split([qkv.shape[-2] - 2 * key_heads, key_heads, key_heads], dim=-2))


def _normalized(qkv: Tensor, means: Tensor, query_norm: Tensor, key_norm: Tensor, eps: float) -> Tensor:
    query, key, value = _split(qkv, key_norm.shape[-2])
    query_scale, key_scale = (means + eps).rsqrt().view(-1, *[1] * (qkv.dim() - 1), 2).unbind(-1)
    return torch.cat([query * query_scale * query_norm, key * key_scale * key_norm, value], dim=-2)


def _positive_means(probe: list[Tensor]) -> None:
    probe[1].abs_().add_(0.5)


@fused({"qkv": 1}, differentiable=("qkv",))
def sum_squares(qkv: Tensor, key_heads: int) -> Tensor:
    """`key_heads` counts those along the last axis but one."""
    query, key, _ = _split(qkv, key_heads)
    return torch.stack([heads.square().flatten(1).sum(1) for heads in (query, key)], dim=1)


@fused(
    dict.fromkeys(("qkv", "means", "cos", "sin"), 1),
    differentiable=("qkv", "means", "query_norm", "key_norm"),
    part="rope",
    probe=_positive_means,
)
def norm_and_rotate(
    qkv: Tensor, means: Tensor, cos: Tensor, sin: Tensor, query_norm: Tensor, key_norm: Tensor, eps: float
) -> tuple[Tensor, ...]:
    normalized = _normalized(qkv, means, query_norm, key_norm, eps)
    rotated = split_and_rotate.definition(normalized, cos, sin, None, None, eps)
    return tuple(heads.to(qkv.dtype) for heads in rotated)


@fused(dict.fromkeys(("qkv", "means", "cos", "sin"), 1), probe=_positive_means)
def norm_and_rotate_for_cache(
    qkv: Tensor, means: Tensor, cos: Tensor, sin: Tensor, query_norm: Tensor, key_norm: Tensor, eps: float
) -> tuple[Tensor, ...]:
    normalized = _normalized(qkv, means, query_norm, key_norm, eps)
    rotated = rotate_for_cache.definition(normalized, cos, sin, None, None, eps, len(key_norm))
    return tuple(heads.to(qkv.dtype) for heads in rotated)
