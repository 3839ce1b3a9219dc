"""A norm and attention, then a norm and a gated MLP or experts, each around a residual."""

from collections.abc import Callable

from torch import Tensor, nn

from archspan.rollout.sampler.cache import LayerState
from archspan.rollout.sampler.layers.attention import Angles, Attention, replace_rotary
from archspan.rollout.sampler.layers.known import replaces
from archspan.rollout.sampler.layers.latent import LatentAttention
from archspan.rollout.sampler.layers.mlp import MixtureOfExperts, Mlp
from archspan.rollout.sampler.layers.norm import Norm
from archspan.rollout.sampler.projection import Builder
from archspan.types import HfModule


@replaces(
    "DeepseekV3DecoderLayer",
    "Glm4MoeDecoderLayer",
    "LlamaDecoderLayer",
    "MistralDecoderLayer",
    "MixtralDecoderLayer",
    "Qwen2DecoderLayer",
    "Qwen2MoeDecoderLayer",
    "Qwen2_5_VLDecoderLayer",
    "Qwen3DecoderLayer",
    "Qwen3MoeDecoderLayer",
    "Qwen3VLMoeTextDecoderLayer",
    "Qwen3VLTextDecoderLayer",
)
def replace_decoder(builder: Builder, decoder: HfModule, state: Callable[[], LayerState]) -> None:
    for layer in decoder.layers:
        is_latent = hasattr(layer.self_attn, "kv_b_proj")
        layer.self_attn = (LatentAttention if is_latent else Attention)(builder, layer.self_attn)
        layer.mlp = (MixtureOfExperts if hasattr(layer.mlp, "experts") else Mlp)(builder, layer.mlp)
        replace_layer(builder, layer, layer.self_attn, state)
    replace_rotary(decoder.rotary_emb)


def replace_layer(
    builder: Builder,
    layer: HfModule,
    mixer: nn.Module,
    state: Callable[[], LayerState],
    norm: type[Norm] = Norm,
) -> None:
    """Its mixer and MLP are ours already."""
    mlp = layer.mlp
    first_norm = layer.input_layernorm = norm(builder, layer.input_layernorm)
    second_norm = layer.post_attention_layernorm = norm(builder, layer.post_attention_layernorm)

    def forward(hidden_states: Tensor, *_: object, position_embeddings: Angles, **__: object) -> Tensor:
        hidden = hidden_states[0]  # of the batch's one row
        hidden = mixer(first_norm(hidden), hidden, position_embeddings, state())
        return mlp(second_norm(hidden), hidden).unsqueeze(0)

    layer.forward = forward
