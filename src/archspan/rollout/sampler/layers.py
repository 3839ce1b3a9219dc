"""Our forms of transformers' decoder layers, for the classes that are known to compute the same.

Hidden states are [tokens, hidden]. A mixer or an MLP adds its output to the residual that it is given.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from archspan.bridge.lora import factor_name
from archspan.ops.activation import gated
from archspan.ops.attention import Scoring
from archspan.ops.attention.paged import Widths
from archspan.ops.attention.transformers_layers import window_of
from archspan.ops.experts import Groups, Sorting, grouped_linear
from archspan.ops.norm import rms_norm
from archspan.ops.rope import rotate_for_cache, rotate_latent_for_cache
from archspan.rollout.sampler.cache import LayerState
from archspan.rollout.sampler.projection import Builder, Part, Projection
from archspan.types import HfModule

# A norm and attention, then a norm and a gated MLP or experts, each around a residual.
KNOWN_LAYERS = frozenset(
    f"{family}DecoderLayer"
    for family in (
        "DeepseekV3",
        "Glm4Moe",
        "Llama",
        "Mistral",
        "Mixtral",
        "Qwen2",
        "Qwen2Moe",
        "Qwen2_5_VL",
        "Qwen3",
        "Qwen3Moe",
        "Qwen3VLMoeText",
        "Qwen3VLText",
    )
)

Angles = tuple[Tensor, Tensor]  # cosines and sines in float32, as [tokens, 1, pairs]


def _scaled(heads: range, size: int) -> range:
    return range(heads.start * size, heads.stop * size)


def _activation(module: HfModule) -> Callable[[Tensor], Tensor]:
    """As a function where we can, since each layer's own module would be compiled apart."""
    return nn.functional.silu if type(module.act_fn).__name__ in ("SiLU", "SiLUActivation") else module.act_fn


class Norm(nn.Module):
    def __init__(self, builder: Builder, module: HfModule) -> None:
        super().__init__()
        self.weight = builder.weights.whole(builder.names[module.weight], module.weight)
        self.eps = module.variance_epsilon

    def forward(self, hidden: Tensor) -> Tensor:
        return rms_norm(hidden, self.weight, self.eps)


class Attention(nn.Module):
    def __init__(self, builder: Builder, module: HfModule) -> None:
        super().__init__()
        size = module.head_dim
        queries, keys = builder.parallel.heads(
            module.q_proj.out_features // size, module.k_proj.out_features // size
        )
        query_rows, key_rows = _scaled(queries, size), _scaled(keys, size)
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


class LatentAttention(nn.Module):
    """The cache holds only the latent and the rotary key, which all heads share.

    So a query is taken into the latent's space, and the output out of it, by the matrix that would expand it.
    """

    def __init__(self, builder: Builder, module: HfModule) -> None:
        super().__init__()
        heads, _ = builder.parallel.heads(module.num_heads, module.num_heads)
        self.heads, self.plain = len(heads), module.qk_nope_head_dim
        latent, rotary, value = module.kv_lora_rank, module.qk_rope_head_dim, module.v_head_dim
        query_rows = _scaled(heads, module.qk_head_dim)
        if module.q_lora_rank is None:
            self.query: nn.Module = Projection(builder, [Part(module.q_proj, query_rows)])
        else:
            self.query = nn.Sequential(
                Projection(builder, [Part(module.q_a_proj)]),
                Norm(builder, module.q_a_layernorm),
                Projection(builder, [Part(module.q_b_proj, query_rows)]),
            )
        self.compress = Projection(builder, [Part(module.kv_a_proj_with_mqa)])
        self.norm = Norm(builder, module.kv_a_layernorm)
        self.expand = Expansion(builder, module.kv_b_proj, heads, self.plain + value)
        self.out = Projection(builder, [Part(module.o_proj)], _scaled(heads, value))
        self.widths = Widths(key=latent + rotary, value_start=0, value=latent)
        self.scoring, self.interleaved = Scoring(module.scaling), module.config.rope_interleave

    def forward(self, hidden: Tensor, residual: Tensor, angles: Angles, state: LayerState) -> Tensor:
        query = self.query(hidden).view(len(hidden), self.heads, -1)
        in_latent = self.expand.into_latent(query[..., : self.plain])
        query, new = rotate_latent_for_cache(
            query,
            in_latent,
            self.compress(hidden),
            *angles,
            self.norm.weight,
            self.norm.eps,
            self.interleaved,
        )
        out = state.attend(self, query, new, self.widths, self.scoring, None)
        return self.out(self.expand.out_of_latent(out, self.plain).flatten(1), residual)


class Expansion:
    """Latent attention's matrix from the latent to each head's key and value, with any adapter kept apart."""

    def __init__(self, builder: Builder, linear: nn.Linear, heads: range, head_rows: int) -> None:
        weights, name, like = builder.weights, builder.names[linear.weight], linear.weight

        def by_head(target: Tensor, whole: Tensor) -> None:
            target.copy_(whole.unflatten(0, (-1, head_rows))[heads.start : heads.stop])

        self.weight = weights.new((len(heads), head_rows, like.shape[1]), like.dtype)
        weights.expect(name, like, partial(by_head, self.weight))
        self.lora_a = None
        if builder.lora and name in builder.adapted:
            rank, self.scale = builder.lora.rank, builder.lora.scale
            self.lora_a = weights.whole(factor_name(name, "A"), like.new_empty(rank, like.shape[1]))
            self.lora_b = weights.new((len(heads), head_rows, rank), like.dtype)
            weights.expect(
                factor_name(name, "B"), like.new_empty(len(like), rank), partial(by_head, self.lora_b)
            )

    def into_latent(self, query: Tensor) -> Tensor:
        """Both are [tokens, heads, features]."""
        rows, by_head = slice(query.shape[-1]), query.transpose(0, 1)
        if self.lora_a is None:
            return (by_head @ self.weight[:, rows]).transpose(0, 1)
        change = (by_head @ self.lora_b[:, rows] * self.scale) @ self.lora_a
        return change.baddbmm_(by_head, self.weight[:, rows]).transpose(0, 1)

    def out_of_latent(self, latent: Tensor, first_row: int) -> Tensor:
        rows, by_head = slice(first_row, None), latent.transpose(0, 1)
        if self.lora_a is None:
            return (by_head @ self.weight[:, rows].mT).transpose(0, 1)
        change = (by_head @ self.lora_a.T * self.scale) @ self.lora_b[:, rows].mT
        return change.baddbmm_(by_head, self.weight[:, rows].mT).transpose(0, 1)


class Mlp(nn.Module):
    def __init__(self, builder: Builder, module: HfModule) -> None:
        super().__init__()
        own = builder.parallel.share(module.down_proj.in_features)
        self.gate_up = Projection(builder, [Part(module.gate_proj, own), Part(module.up_proj, own)])
        self.down = Projection(builder, [Part(module.down_proj)], own)
        self.activation = _activation(module)

    def forward(self, hidden: Tensor, residual: Tensor | None = None) -> Tensor:
        rows = hidden.flatten(0, -2)  # as a shared expert, it is given transformers' batch axis
        return self.down(gated(self.gate_up(rows), None, self.activation), residual).view_as(hidden)


class Experts(nn.Module):
    """Each rank has a part of every expert's width."""

    def __init__(self, builder: Builder, module: HfModule) -> None:
        super().__init__()
        self.count, hidden, width = module.down_proj.shape
        self.parallel, self.activation = builder.parallel, _activation(module)
        own, weights, dtype = builder.parallel.share(width), builder.weights, module.down_proj.dtype
        self.gate_up = weights.new((self.count, 2 * len(own), hidden), dtype)
        self.down = weights.new((self.count, hidden, len(own)), dtype)

        def load_gate_up(whole: Tensor) -> None:
            self.gate_up.unflatten(1, (2, -1)).copy_(whole.unflatten(1, (2, -1))[:, :, own.start : own.stop])

        def load_down(whole: Tensor) -> None:
            self.down.copy_(whole[..., own.start : own.stop])

        weights.expect(builder.names[module.gate_up_proj], module.gate_up_proj, load_gate_up)
        weights.expect(builder.names[module.down_proj], module.down_proj, load_down)

    def forward(self, hidden: Tensor, choices: Tensor, routing_weights: Tensor) -> Tensor:
        sorting = Sorting(choices, self.count)
        groups = Groups(sorting.counts)
        gate_up = grouped_linear(sorting.spread(hidden), self.gate_up, groups)
        activated = gated(gate_up, sorting.arrange(routing_weights), self.activation)
        return self.parallel.sum_(sorting.combine(grouped_linear(activated, self.down, groups)))


class MixtureOfExperts(nn.Module):
    """transformers' own block and router, around our experts."""

    def __init__(self, builder: Builder, block: HfModule) -> None:
        super().__init__()
        self.block = block
        block.experts = Experts(builder, block.experts)
        for name in ("shared_expert", "shared_experts"):
            if hasattr(block, name):
                setattr(block, name, Mlp(builder, getattr(block, name)))

    def forward(self, hidden: Tensor, residual: Tensor) -> Tensor:
        return residual.add_(self.block(hidden.unsqueeze(0))[0])


def replace_layer(builder: Builder, layer: HfModule, state: Callable[[], LayerState]) -> None:
    """In place, since transformers' loop may read the layer's attributes."""
    is_latent, has_experts = hasattr(layer.self_attn, "kv_b_proj"), hasattr(layer.mlp, "experts")
    attention = layer.self_attn = (LatentAttention if is_latent else Attention)(builder, layer.self_attn)
    mlp = layer.mlp = (MixtureOfExperts if has_experts else Mlp)(builder, layer.mlp)
    first_norm = layer.input_layernorm = Norm(builder, layer.input_layernorm)
    second_norm = layer.post_attention_layernorm = Norm(builder, layer.post_attention_layernorm)

    def forward(hidden_states: Tensor, *_: object, position_embeddings: Angles, **__: object) -> Tensor:
        hidden = hidden_states[0]  # of the batch's one row
        hidden = attention(first_norm(hidden), hidden, position_embeddings, state())
        return mlp(second_norm(hidden), hidden).unsqueeze(0)

    layer.forward = forward


def replace_rotary(rotary: HfModule) -> None:
    """It then gives `Angles`."""
    own_forward = rotary.forward

    def forward(hidden: Tensor, position_ids: Tensor) -> Angles:
        cos, sin = own_forward(hidden.new_empty(0, dtype=torch.float32), position_ids)
        pairs = cos.shape[-1] // 2
        return cos[0, :, None, :pairs].contiguous(), sin[0, :, None, :pairs].contiguous()

    rotary.forward = forward
