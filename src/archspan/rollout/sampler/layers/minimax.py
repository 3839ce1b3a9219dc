"""MiniMax-M2's layers, whose query and key norms span all heads."""

from collections.abc import Callable

import torch
from torch import Tensor

from archspan.ops.joint_norm import norm_and_rotate_for_cache, sum_squares
from archspan.rollout.sampler.cache import LayerState
from archspan.rollout.sampler.layers.attention import Angles, Attention, replace_rotary
from archspan.rollout.sampler.layers.known import replaces
from archspan.rollout.sampler.layers.llama import replace_layer
from archspan.rollout.sampler.layers.mlp import MixtureOfExperts
from archspan.rollout.sampler.projection import Builder
from archspan.types import HfModule


class JointNormAttention(Attention):
    def __init__(self, builder: Builder, module: HfModule) -> None:
        super().__init__(builder, module)
        self.parallel = builder.parallel
        features = module.q_proj.out_features, module.k_proj.out_features
        heads, key_heads = (count // module.head_dim for count in features)
        self.own_heads = self.parallel.heads(heads, key_heads)
        copies_of_a_key = max(1, self.parallel.size // key_heads)
        self.summed = torch.tensor(
            [features[0], features[1] * copies_of_a_key], device=builder.weights.device
        )

    def forward(self, hidden: Tensor, residual: Tensor, angles: Angles, state: LayerState) -> Tensor:
        qkv = self.qkv(hidden).view(len(hidden), -1, self.widths.key)
        means = self.parallel.sum_(sum_squares(qkv, self.key_heads)) / self.summed
        query_norm, key_norm, eps = self.norms
        assert query_norm is not None and key_norm is not None
        weights = [
            norm.view(-1, self.widths.key)[heads.start : heads.stop]
            for norm, heads in zip((query_norm, key_norm), self.own_heads, strict=True)
        ]
        query, new = norm_and_rotate_for_cache(qkv, means, *angles, *weights, eps)
        out = state.attend(self, query, new, self.widths, self.scoring, self.window)
        return self.out(out.flatten(1), residual)


@replaces("MiniMaxM2DecoderLayer")
def replace_decoder(builder: Builder, decoder: HfModule, state: Callable[[], LayerState]) -> None:
    for layer in decoder.layers:
        layer.self_attn = JointNormAttention(builder, layer.self_attn)
        layer.mlp = MixtureOfExperts(builder, layer.mlp)
        replace_layer(builder, layer, layer.self_attn, state)
    replace_rotary(decoder.rotary_emb)
