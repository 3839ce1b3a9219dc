"""Sparse attention's inputs. Latent attention's are one key head, as in the sampler, but here they take gradients."""

import torch
from torch import Tensor
from torch.nn import functional

from archspan.ops.fusion import fused
from archspan.ops.norm import normalize
from archspan.ops.rope import as_halves, rotated


@fused(dict.fromkeys(("in_latent", "rotary", "cos", "sin"), 1), differentiable=("in_latent", "rotary"))
def rotate_query(in_latent: Tensor, rotary: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    return torch.cat([in_latent, rotated(as_halves(rotary, interleaved), cos, sin).to(rotary.dtype)], dim=-1)


@fused(dict.fromkeys(("compressed", "cos", "sin"), 1), differentiable=("compressed", "norm"))
def rotate_key(
    compressed: Tensor, cos: Tensor, sin: Tensor, norm: Tensor, eps: float, interleaved: bool
) -> Tensor:
    """The normed latent, then the rotary key. `compressed` is [tokens, 1, features]."""
    latent, rotary = compressed.split([len(norm), compressed.shape[-1] - len(norm)], dim=-1)
    parts = [normalize(latent, norm, eps), rotated(as_halves(rotary, interleaved), cos, sin)]
    return torch.cat(parts, dim=-1).to(compressed.dtype)


@fused(dict.fromkeys(("query", "key", "cos", "sin"), 1))
def rotate_for_index(
    query: Tensor,
    key: Tensor,
    cos: Tensor,
    sin: Tensor,
    norm: Tensor,
    bias: Tensor,
    eps: float,
    interleaved: bool,
) -> tuple[Tensor, Tensor]:
    """The first features turn. `key` is [tokens, head_dim], and first passes through a LayerNorm."""
    rotary = 2 * cos.shape[-1]

    def turned(heads: Tensor) -> Tensor:
        first = rotated(as_halves(heads[..., :rotary], interleaved), cos, sin)
        return torch.cat([first, heads[..., rotary:].float()], dim=-1).to(query.dtype)

    key = functional.layer_norm(key.float(), norm.shape, norm.float(), bias.float(), eps)
    return turned(query), turned(key.unsqueeze(1)).squeeze(1)
