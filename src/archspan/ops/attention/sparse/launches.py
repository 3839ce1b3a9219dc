"""Tiles and launches sparse attention's Triton kernels."""

import torch
import triton
from torch import Tensor

from archspan.ops.attention.paged.contexts import Context
from archspan.ops.attention.sparse import triton_kernels

MIN_DOT = 16  # Triton's smallest side of a matmul
PROGRAMS = 256  # below this many, as in decoding, a token's keys are split so that the GPU has work
MIN_PART_KEYS = 128
SCORED_QUERIES = 32
SCORED_KEYS = 128


def _padded(size: int) -> int:
    return max(MIN_DOT, triton.next_power_of_2(size))


def index_scores(query: Tensor, weights: Tensor, keys: Tensor, context: Context) -> Tensor:
    (sequences, queries, heads, head_dim), length = query.shape, context.rows.shape[1]
    out = query.new_full((sequences, queries, length), -torch.inf, dtype=torch.float32)
    grid = (triton.cdiv(length, SCORED_KEYS), triton.cdiv(queries, SCORED_QUERIES), sequences)
    triton_kernels.score[grid](
        *(tensor.contiguous() for tensor in (query, weights, keys, *context)),
        out,
        queries,
        length,
        HEADS=heads,
        HEADS_PADDED=_padded(heads),
        DIM=head_dim,
        DIM_PADDED=_padded(head_dim),
        TILE_QUERIES=SCORED_QUERIES,
        TILE_KEYS=SCORED_KEYS,
        num_stages=2,
    )
    return out


def _tiling(query: Tensor, value: int, most_heads: int) -> dict[str, int]:
    _, heads, width = query.shape
    tile_heads = min(_padded(heads), most_heads)
    return {
        "HEADS": heads,
        "VALUE": value,
        "VALUE_PADDED": _padded(value),
        "ROTARY": width - value,
        "ROTARY_PADDED": _padded(width - value),
        "TILE_HEADS": tile_heads,
        "TILE_KEYS": 32,
        "num_warps": 8 if tile_heads > MIN_DOT else 4,
        "num_stages": 2,
    }


def _programs(query: Tensor, tiling: dict[str, int]) -> int:
    return len(query) * triton.cdiv(query.shape[1], tiling["TILE_HEADS"])


class Triton:
    def forward(
        self, query: Tensor, latents: Tensor, chosen: Tensor, value: int, scale: float
    ) -> tuple[Tensor, Tensor]:
        tiling, count = _tiling(query, value, most_heads=64), chosen.shape[1]
        programs = _programs(query, tiling)
        parts = max(1, min(PROGRAMS // programs, count // MIN_PART_KEYS))
        out = query.new_empty(parts, *query.shape[:2], value)
        lse = query.new_empty(out.shape[:3], dtype=torch.float32)
        triton_kernels.attend[(programs, parts)](
            query, latents, chosen, out, lse, scale, count, triton.cdiv(count, parts), **tiling
        )
        if parts == 1:
            return out[0], lse[0]
        return (out * lse.softmax(0).unsqueeze(-1)).sum(0).to(query.dtype), lse.logsumexp(0)

    def backward(
        self,
        grad: Tensor,
        query: Tensor,
        latents: Tensor,
        chosen: Tensor,
        out: Tensor,
        lse: Tensor,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        tiling = _tiling(query, out.shape[-1], most_heads=32)
        grad_query, grad_latents = torch.empty_like(query), torch.zeros_like(latents, dtype=torch.float32)
        triton_kernels.attend_backward[(_programs(query, tiling),)](
            grad, query, latents, chosen, out, lse, grad_query, grad_latents, scale, chosen.shape[1], **tiling
        )
        return grad_query, grad_latents
