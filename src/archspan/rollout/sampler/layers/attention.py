"""Attention with grouped queries, and the angles that turn it."""

import torch
from torch import Tensor, nn

from archspan.ops.attention import Scoring
from archspan.ops.attention.paged import Widths
from archspan.ops.attention.transformers_layers import window_of
from archspan.ops.rope import rotate_for_cache
from archspan.rollout.sampler.cache import LayerState
from archspan.rollout.sampler.layers.norm import Norm
from archspan.rollout.sampler.projection import Builder, Part, Projection, Rows
from archspan.types import HfModule

Angles = tuple[Tensor, Tensor]  # cosines and sines in float32, as [tokens, 1, pairs]


def head_rows(heads: range, size: int) -> range:
    return range(heads.start * size, heads.stop * size)


class Attention(nn.Module):
    head_norm = Norm  # of queries and keys

    def __init__(self, builder: Builder, module: HfModule) -> None:
        super().__init__()
        size = module.head_dim
        queries, keys = builder.parallel.heads(
            module.o_proj.in_features // size, module.k_proj.out_features // size
        )
        key_rows = head_rows(keys, size)
        parts = [
            Part(module.q_proj, self.query_rows(queries, size)),
            Part(module.k_proj, key_rows),
            Part(module.v_proj, key_rows),
        ]
        self.qkv = Projection(builder, parts)
        self.out = Projection(builder, [Part(module.o_proj)], head_rows(queries, size))
        self.norms: tuple[Tensor | None, Tensor | None, float] = (None, None, 0.0)
        if hasattr(module, "q_norm"):
            query_norm, key_norm = (
                self.head_norm(builder, module.q_norm),
                self.head_norm(builder, module.k_norm),
            )
            self.norms = (query_norm.weight, key_norm.weight, query_norm.eps)
        self.key_heads, self.widths = len(keys), Widths(key=size, value_start=size, value=size)
        self.scoring, self.window = Scoring(module.scaling), window_of(module)
        self.sinks = builder.rows_of(module.sinks, queries) if hasattr(module, "sinks") else None

    def query_rows(self, heads: range, size: int) -> Rows:
        return head_rows(heads, size)

    def attend(self, qkv: Tensor, angles: Angles, state: LayerState) -> Tensor:
        qkv = qkv.unflatten(1, (-1, self.widths.key))
        query, new = rotate_for_cache(qkv, *angles, *self.norms, self.key_heads)
        return state.attend(self, query, new, self.widths, self.scoring, self.window, self.sinks)

    def forward(self, hidden: Tensor, residual: Tensor, angles: Angles, state: LayerState) -> Tensor:
        return self.out(self.attend(self.qkv(hidden), angles, state).flatten(1), residual)


def replace_rotary(rotary: HfModule) -> None:
    """It then gives `Angles`."""
    own_forward = rotary.forward

    def forward(hidden: Tensor, position_ids: Tensor, *layer_type: str) -> Angles:
        cos, sin = own_forward(hidden.new_empty(0, dtype=torch.float32), position_ids, *layer_type)
        pairs = cos.shape[-1] // 2
        return cos[0, :, None, :pairs].contiguous(), sin[0, :, None, :pairs].contiguous()

    rotary.forward = forward
