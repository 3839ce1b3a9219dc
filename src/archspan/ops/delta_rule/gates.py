"""The element-wise parts of a gated delta net, before and after its rule."""

import torch
from torch import Tensor
from torch.nn import functional

from archspan.ops.delta_rule.convolution import convolved
from archspan.ops.fusion import fused
from archspan.ops.norm import normalize

UNIT_EPS = 1e-6


def heads_of(mixed: Tensor, key_dim: int, value_dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """Scaled unit queries, unit keys and values, left in float32.

    `mixed` is [tokens, key heads, features]: a query, its key, and the values that share them.
    """
    query, key, value = mixed.float().split([key_dim, key_dim, mixed.shape[2] - 2 * key_dim], dim=2)
    query, key = (heads * (heads.square().sum(-1, keepdim=True) + UNIT_EPS).rsqrt() for heads in (query, key))
    return query * key_dim**-0.5, key, value.unflatten(2, (-1, value_dim)).flatten(1, 2)


@fused({"mixed": 1}, differentiable=("mixed",))
def split_heads(mixed: Tensor, key_dim: int, value_dim: int) -> tuple[Tensor, ...]:
    """From the convolution's output to the rule's inputs."""
    return tuple(heads.to(mixed.dtype).contiguous() for heads in heads_of(mixed, key_dim, value_dim))


@fused({"rows": 1}, differentiable=("rows", "weight"), part="rope")
def convolve_and_split(rows: Tensor, weight: Tensor, key_dim: int, value_dim: int) -> tuple[Tensor, ...]:
    """From one stream of projections to the rule's inputs. It is recomputed with attention's inputs."""
    mixed = convolved(rows, weight)
    return tuple(heads.to(rows.dtype).contiguous() for heads in heads_of(mixed, key_dim, value_dim))


def decay_and_beta(a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    """The rule's `log_decay` and `beta`, from projections of [tokens, value heads]."""
    return -a_log.float().exp() * functional.softplus(a.float() + dt_bias), torch.sigmoid(b.float())


@fused({"out": 1, "gate": 1}, differentiable=("out", "gate", "weight"), part="activation")
def gated_norm(out: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """`out` is [tokens, value heads, value dim], and `gate` has as many features in any shape."""
    return (normalize(out, weight, eps) * functional.silu(gate.float()).reshape(out.shape)).to(out.dtype)
