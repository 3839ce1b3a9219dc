"""GPT-OSS's layer: attention with sinks, and clamped experts with biases."""

from collections.abc import Callable

from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from archspan.ops.clamped_experts import Clamp, RoutedRows
from archspan.ops.experts import Groups
from archspan.rollout.sampler.cache import LayerState
from archspan.rollout.sampler.layers.attention import Attention, replace_rotary
from archspan.rollout.sampler.layers.known import replaces
from archspan.rollout.sampler.layers.llama import replace_layer
from archspan.rollout.sampler.layers.mlp import Experts
from archspan.rollout.sampler.projection import Builder
from archspan.types import HfModule


class ClampedExperts(Experts):
    def __init__(self, builder: Builder, module: HfModule) -> None:
        super().__init__(builder, module)
        self.clamp = Clamp(module.alpha, module.limit)
        weights, first, second = builder.weights, module.gate_up_proj_bias, module.down_proj_bias
        own = builder.parallel.share(module.intermediate_size)
        self.gate_up_bias = weights.new((self.count, 2 * len(own)), first.dtype)
        self.down_bias = weights.whole(builder.names[second], second)

        def load(whole: Tensor) -> None:
            self.gate_up_bias.unflatten(1, (2, -1)).copy_(self.halves(whole)[:, :, own.start : own.stop])

        weights.expect(builder.names[first], first, load)

    def matrices(self, stack: Tensor) -> Tensor:
        return stack.mT

    def halves(self, gate_up: Tensor) -> Tensor:
        return gate_up.unflatten(1, (-1, 2)).transpose(1, 2)

    def through(self, tokens: Tensor, routing_weights: Tensor, groups: Groups) -> Tensor:
        rows = RoutedRows(routing_weights, groups)
        out = self.second(rows.activated(self.first(tokens, groups), self.gate_up_bias, self.clamp), groups)
        if self.parallel.rank > 0:  # the sum over the ranks must hold the bias once
            return out
        return rows.add_bias_(out, self.down_bias)


class MixtureOfClampedExperts(nn.Module):
    """With transformers' own router."""

    def __init__(self, builder: Builder, block: HfModule) -> None:
        super().__init__()
        self.router, self.experts = block.router, ClampedExperts(builder, block.experts)

    def forward(self, hidden: Tensor, residual: Tensor) -> Tensor:
        _, routing_weights, choices = self.router(hidden)
        return residual.add_(self.experts(hidden, choices, routing_weights))


@replaces("GptOssDecoderLayer")
def replace_decoder(builder: Builder, decoder: HfModule, state: Callable[[], LayerState]) -> None:
    for layer in decoder.layers:
        layer.self_attn = Attention(builder, layer.self_attn)
        layer.mlp = MixtureOfClampedExperts(builder, layer.mlp)
        replace_layer(builder, layer, layer.self_attn, state)
    # Its own module has the same angles, but gives each once and not for both features of a pair.
    decoder.rotary_emb = LlamaRotaryEmbedding(decoder.config).to(builder.weights.device)
    replace_rotary(decoder.rotary_emb)
