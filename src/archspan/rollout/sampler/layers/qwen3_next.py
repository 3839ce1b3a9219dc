"""Qwen3-Next's and Qwen3.5's layers: gated delta nets among gated attentions, with zero-centred norms."""

from collections.abc import Callable

from torch import Tensor

from archspan.ops.output_gate import sigmoid_gated
from archspan.rollout.sampler.cache import LayerState
from archspan.rollout.sampler.layers.attention import Angles, Attention, replace_rotary
from archspan.rollout.sampler.layers.delta_net import GatedDeltaNet
from archspan.rollout.sampler.layers.known import replaces
from archspan.rollout.sampler.layers.llama import replace_layer
from archspan.rollout.sampler.layers.mlp import MixtureOfExperts, Mlp
from archspan.rollout.sampler.layers.norm import ZeroCenteredNorm
from archspan.rollout.sampler.projection import Builder, Rows
from archspan.types import HfModule


class GatedAttention(Attention):
    head_norm = ZeroCenteredNorm

    def query_rows(self, heads: range, size: int) -> Rows:
        """All gates, then all queries. transformers has each head's gate after its query."""
        return [(2 * head + half) * size + row for half in (1, 0) for head in heads for row in range(size)]

    def forward(self, hidden: Tensor, residual: Tensor, angles: Angles, state: LayerState) -> Tensor:
        gate, qkv = self.qkv(hidden).tensor_split([len(self.out.columns)], dim=1)
        return self.out(sigmoid_gated(self.attend(qkv, angles, state), gate).flatten(1), residual)


@replaces("Qwen3NextDecoderLayer", "Qwen3_5DecoderLayer", "Qwen3_5MoeDecoderLayer")
def replace_decoder(builder: Builder, decoder: HfModule, state: Callable[[], LayerState]) -> None:
    for layer in decoder.layers:
        if hasattr(layer, "linear_attn"):
            layer.linear_attn = GatedDeltaNet(builder, layer.linear_attn)
            mixer = layer.linear_attn
        else:
            layer.self_attn = GatedAttention(builder, layer.self_attn)
            mixer = layer.self_attn
        layer.mlp = (MixtureOfExperts if hasattr(layer.mlp, "experts") else Mlp)(builder, layer.mlp)
        replace_layer(builder, layer, mixer, state, ZeroCenteredNorm)
    replace_rotary(decoder.rotary_emb)
