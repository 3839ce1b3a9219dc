"""The element-wise steps of Gemma's layers. `cos` and `sin` are as in `rope`."""

import torch
from torch import Tensor

from archspan.ops.fusion import fused
from archspan.ops.norm import normalize
from archspan.ops.rope import rotated


@fused({"residual": 1, "hidden": 1}, differentiable=("residual", "hidden", "weight"))
def add_normed(residual: Tensor, hidden: Tensor, weight: Tensor, eps: float, scale: Tensor | None) -> Tensor:
    """`scale` is [1], and multiplies the sum."""
    total = residual.float() + normalize(hidden, weight, eps)
    if scale is not None:
        total = total * scale.float()
    return total.to(residual.dtype)


def _normed_values(value: Tensor, eps: float) -> Tensor:
    return normalize(value, value.new_ones(1), eps)


@fused({"qkv": 1, "cos": 1, "sin": 1}, differentiable=("qkv", "query_norm", "key_norm"), part="rope")
def split_and_norm(
    qkv: Tensor, cos: Tensor, sin: Tensor, query_norm: Tensor, key_norm: Tensor, eps: float, sharing: int
) -> tuple[Tensor, Tensor, Tensor]:
    """`split_and_rotate` with a norm of the values. Where `qkv` has no value, the key is one."""
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    query = rotated(normalize(qkv[:, :, :sharing], query_norm, eps), cos, sin)
    key = rotated(normalize(qkv[:, :, sharing : sharing + 1], key_norm, eps), cos, sin)
    value = _normed_values(qkv[:, :, -1:], eps)
    query, key, value = (heads.to(qkv.dtype).contiguous().flatten(1, 2) for heads in (query, key, value))
    return query, key, value


@fused({"query": 1, "cos": 1, "sin": 1}, differentiable=("query", "norm"), part="rope")
def norm_and_rotate(query: Tensor, cos: Tensor, sin: Tensor, norm: Tensor, eps: float) -> Tensor:
    return rotated(normalize(query, norm, eps), cos, sin).to(query.dtype)


@fused({"qkv": 1, "cos": 1, "sin": 1})
def norm_for_cache(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    query_norm: Tensor,
    key_norm: Tensor,
    eps: float,
    heads: int,
    key_heads: int,
) -> tuple[Tensor, Tensor]:
    """`rotate_for_cache` with a norm of the values. Where `qkv` has no values, the keys are."""
    query = rotated(normalize(qkv[:, :heads], query_norm, eps), cos, sin)
    key = rotated(normalize(qkv[:, heads : heads + key_heads], key_norm, eps), cos, sin)
    value = _normed_values(qkv[:, -key_heads:], eps)
    return query.to(qkv.dtype), torch.cat([key, value], dim=-1).to(qkv.dtype)
