"""Rotary positions. `cos` and `sin` are [tokens, 1, pairs], and turn the first 2 * pairs features of a head."""

import torch
from torch import Tensor

from archspan.ops.fusion import fused
from archspan.ops.norm import normalize


def rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    pairs = cos.shape[-1]
    halves = heads[..., : 2 * pairs].float().unflatten(-1, (2, pairs))
    sign = torch.arange(-1, 2, 2, device=heads.device).unsqueeze(1)
    turned = (halves * cos.unsqueeze(-2) + halves.flip(-2) * sign * sin.unsqueeze(-2)).flatten(-2)
    if 2 * pairs == heads.shape[-1]:
        return turned
    return torch.cat([turned, heads[..., 2 * pairs :].float()], dim=-1)


def as_halves(rotary: Tensor, interleaved: bool) -> Tensor:
    return rotary.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2) if interleaved else rotary


@fused({"qkv": 1, "cos": 1, "sin": 1}, differentiable=("qkv", "query_norm", "key_norm"), part="rope")
def split_and_rotate(
    qkv: Tensor, cos: Tensor, sin: Tensor, query_norm: Tensor | None, key_norm: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """From a fused projection to attention's inputs, through the RMSNorms of queries and keys if there are any.

    `qkv` is [tokens, key heads, sharing + 2, head_dim]: the queries that share a key, that key, and its value.
    """
    query, key, value = qkv.split([qkv.shape[2] - 2, 1, 1], dim=2)
    if query_norm is not None and key_norm is not None:
        query, key = normalize(query, query_norm, eps), normalize(key, key_norm, eps)
    query, key = (rotated(heads, cos.unsqueeze(1), sin.unsqueeze(1)) for heads in (query, key))
    query, key, value = (heads.to(qkv.dtype).contiguous().flatten(1, 2) for heads in (query, key, value))
    return query, key, value


@fused(
    dict.fromkeys(("query", "key_value", "shared_key", "cos", "sin"), 1),
    differentiable=("query", "key_value", "shared_key"),
    part="rope",
)
def expand_and_rotate(
    query: Tensor, key_value: Tensor, shared_key: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Latent attention's inputs. Only a head's last features turn, and those of a key are the same in all heads.

    `key_value` holds each head's other key features and its value. `shared_key` is [tokens, 1, rotary features].
    """
    plain = query.shape[-1] - shared_key.shape[-1]

    def turned(rotary: Tensor) -> Tensor:
        return rotated(as_halves(rotary, interleaved), cos, sin).to(query.dtype)

    key = torch.cat([key_value[..., :plain], turned(shared_key).expand(-1, query.shape[1], -1)], dim=-1)
    query = torch.cat([query[..., :plain], turned(query[..., plain:])], dim=-1)
    return query, key, key_value[..., plain:].contiguous()


@fused(dict.fromkeys(("query", "key", "cos", "sin"), 1), differentiable=("query", "key"), part="rope")
def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """For separate projections. Here `cos` and `sin` are as transformers has them: [tokens, 2 * pairs]."""
    cos, sin = (angles.float().chunk(2, dim=-1)[0].unsqueeze(1) for angles in (cos, sin))
    return rotated(query, cos, sin).to(query.dtype), rotated(key, cos, sin).to(key.dtype)


@fused({"qkv": 1, "cos": 1, "sin": 1})
def rotate_for_cache(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    eps: float,
    key_heads: int,
) -> tuple[Tensor, Tensor]:
    """The queries, and each key followed by its value. `qkv` has all query heads, then all keys, then all values."""
    query, key, value = qkv.split([qkv.shape[1] - 2 * key_heads, key_heads, key_heads], dim=1)
    if query_norm is not None and key_norm is not None:
        query, key = normalize(query, query_norm, eps), normalize(key, key_norm, eps)
    query, key = (rotated(heads, cos, sin).to(qkv.dtype) for heads in (query, key))
    return query, torch.cat([key, value], dim=-1)


@fused(dict.fromkeys(("query", "in_latent", "compressed", "cos", "sin"), 1))
def rotate_latent_for_cache(
    query: Tensor,
    in_latent: Tensor,
    compressed: Tensor,
    cos: Tensor,
    sin: Tensor,
    norm: Tensor,
    eps: float,
    interleaved: bool,
) -> tuple[Tensor, Tensor]:
    """Latent attention as one key head: the queries, and the normed latent followed by the rotary key.

    `in_latent` takes the place of the features of `query` that do not turn.
    """
    rotary = compressed.shape[-1] - len(norm)
    latent, key = compressed.unsqueeze(1).split([len(norm), rotary], dim=-1)
    turned = [rotated(as_halves(part, interleaved), cos, sin) for part in (query[..., -rotary:], key)]
    return (
        torch.cat([in_latent, turned[0].to(query.dtype)], dim=-1),
        torch.cat([normalize(latent, norm, eps), turned[1]], dim=-1).to(query.dtype),
    )
