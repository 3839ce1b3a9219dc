"""Attention with grouped queries, and the angles that turn it."""

import torch
from torch import Tensor, nn

from archspan.ops.attention import Scoring
from archspan.ops.attention.paged import Widths
from archspan.ops.attention.transformers_layers import window_of
from archspan.ops.rope import rotate_for_cache
from archspan.rollout.sampler.cache import LayerState
from archspan.rollout.sampler.layers.norm import Norm
from archspan.rollout.sampler.projection import Builder, Part, Projection
from archspan.types import HfModule

Angles = tuple[Tensor, Tensor]  # cosines and sines in float32, as [tokens, 1, pairs]


def head_rows(heads: range, size: int) -> range:
    return range(heads.start * size, heads.stop * size)


class Attention(nn.Module):
    def __init__(self, builder: Builder, module: HfModule) -> None:
        super().__init__()
        size = module.head_dim
        queries, keys = builder.parallel.heads(
            module.q_proj.out_features // size, module.k_proj.out_features // size
        )
        query_rows, key_rows = head_rows(queries, size), head_rows(keys, size)
        parts = [
            Part(module.q_proj, query_rows),
            Part(module.k_proj, key_rows),
            Part(module.v_proj, key_rows),
        ]
        self.qkv = Projection(builder, parts)
        self.out = Projection(builder, [Part(module.o_proj)], query_rows)
        self.norms: tuple[Tensor | None, Tensor | None, float] = (None, None, 0.0)
        if hasattr(module, "q_norm"):
            query_norm, key_norm = Norm(builder, module.q_norm), Norm(builder, module.k_norm)
            self.norms = (query_norm.weight, key_norm.weight, query_norm.eps)
        self.key_heads, self.widths = len(keys), Widths(key=size, value_start=size, value=size)
        self.scoring, self.window = Scoring(module.scaling), window_of(module)

    def forward(self, hidden: Tensor, residual: Tensor, angles: Angles, state: LayerState) -> Tensor:
        qkv = self.qkv(hidden).view(len(hidden), -1, self.widths.key)
        query, new = rotate_for_cache(qkv, *angles, *self.norms, self.key_heads)
        out = state.attend(self, query, new, self.widths, self.scoring, self.window)
        return self.out(out.flatten(1), residual)


def replace_rotary(rotary: HfModule) -> None:
    """It then gives `Angles`."""
    own_forward = rotary.forward

    def forward(hidden: Tensor, position_ids: Tensor) -> Angles:
        cos, sin = own_forward(hidden.new_empty(0, dtype=torch.float32), position_ids)
        pairs = cos.shape[-1] // 2
        return cos[0, :, None, :pairs].contiguous(), sin[0, :, None, :pairs].contiguous()

    rotary.forward = forward
