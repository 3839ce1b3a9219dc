"""Latent attention to the keys that an indexer chooses: DeepSeek-V3.2 and GLM-5."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from archspan.ops.attention.sparse import sparse_attention
from archspan.ops.attention.sparse.indexer import choose_keys
from archspan.ops.attention.sparse.rotation import rotate_for_index
from archspan.rollout.sampler.cache import LayerState
from archspan.rollout.sampler.layers.attention import Angles, replace_rotary
from archspan.rollout.sampler.layers.known import replaces
from archspan.rollout.sampler.layers.latent import LatentAttention
from archspan.rollout.sampler.layers.llama import replace_layer
from archspan.rollout.sampler.layers.mlp import MixtureOfExperts, Mlp
from archspan.rollout.sampler.projection import Builder, Part, Projection
from archspan.types import HfModule


class Indexer(nn.Module):
    """Every rank has all of it, and keeps its keys in a store beside the latents, at the same slots."""

    def __init__(self, builder: Builder, module: HfModule, interleaved: bool) -> None:
        super().__init__()
        self.query = Projection(builder, [Part(module.wq_b)])
        self.key_and_weights = Projection(builder, [Part(module.wk), Part(module.weights_proj)])
        norm = module.k_norm
        self.norm = [builder.weights.whole(builder.names[like], like) for like in (norm.weight, norm.bias)]
        self.eps, self.interleaved = norm.eps, interleaved
        self.heads, self.head_dim, self.count = module.n_heads, module.head_dim, module.index_topk

    def forward(self, hidden: Tensor, query_latent: Tensor, angles: Angles, state: LayerState) -> Tensor:
        key, weights = self.key_and_weights(hidden).split([self.head_dim, self.heads], dim=1)
        query = self.query(query_latent).view(len(hidden), self.heads, -1)
        query, key = rotate_for_index(query, key, *angles, *self.norm, self.eps, self.interleaved)
        keys = state.keep(self, key)
        return choose_keys(query, weights, keys, state.contexts(), self.count)


@dataclass
class Choice:
    """The latest indexer's, which the layers that have none reuse."""

    slots: Tensor | None = None


class SparseAttention(LatentAttention):
    def __init__(self, builder: Builder, module: HfModule, choice: Choice, interleaved: bool) -> None:
        """`interleaved` is for the indexer's RoPE."""
        super().__init__(builder, module)
        self.choice = choice
        self.indexer = None if module.indexer is None else Indexer(builder, module.indexer, interleaved)

    def forward(self, hidden: Tensor, residual: Tensor, angles: Angles, state: LayerState) -> Tensor:
        down, norm, up = self.query
        query_latent = norm(down(hidden))
        if self.indexer:
            self.choice.slots = self.indexer(hidden, query_latent, angles, state)
        assert self.choice.slots is not None
        query, new = self.rotated(up(query_latent), hidden, angles)
        latents = state.keep(self, new.squeeze(1))
        out = sparse_attention(query, latents, self.choice.slots, self.widths.value, self.scoring.scale)
        return self.projected(out, residual)


@replaces("DeepseekV32DecoderLayer")
def replace_decoder(
    builder: Builder, decoder: HfModule, state: Callable[[], LayerState], interleaved: bool = False
) -> None:
    choice = Choice()
    for layer in decoder.layers:
        layer.self_attn = SparseAttention(builder, layer.self_attn, choice, interleaved)
        layer.mlp = (MixtureOfExperts if hasattr(layer.mlp, "experts") else Mlp)(builder, layer.mlp)
        replace_layer(builder, layer, layer.self_attn, state)
    replace_rotary(decoder.rotary_emb)


@replaces("GlmMoeDsaDecoderLayer")
def replace_glm_decoder(builder: Builder, decoder: HfModule, state: Callable[[], LayerState]) -> None:
    replace_decoder(builder, decoder, state, interleaved=True)
    for layer in decoder.layers:
        # transformers' loop expects a layer's choice too.
        layer.register_forward_hook(lambda _layer, _inputs, hidden: (hidden, None))
