"""Gemma 3's and Gemma 4's layers, which norm a sublayer's output before it is added to the residual."""

from collections.abc import Callable

from torch import Tensor, nn

from archspan.ops.activation import gated_pair
from archspan.ops.attention import Scoring
from archspan.ops.attention.paged import Widths
from archspan.ops.rope import rotate_for_cache
from archspan.ops.sandwich import add_normed, norm_and_rotate, norm_for_cache
from archspan.rollout.sampler.cache import LayerState
from archspan.rollout.sampler.layers.attention import Angles, head_rows, replace_rotary
from archspan.rollout.sampler.layers.known import replaces
from archspan.rollout.sampler.layers.mlp import Experts, Mlp
from archspan.rollout.sampler.layers.norm import Norm, ZeroCenteredNorm
from archspan.rollout.sampler.projection import Builder, Part, Projection
from archspan.types import HfModule

# By type of layer: the last attention that has keys and values of its own, and this step's.
Lent = dict[str, tuple[nn.Module, Tensor]]


def _norm(builder: Builder, module: HfModule) -> Norm:
    is_zero_centered = type(module).__name__ == "Gemma3RMSNorm"
    return (ZeroCenteredNorm if is_zero_centered else Norm)(builder, module)


class Attention(nn.Module):
    def __init__(self, builder: Builder, module: HfModule, lent: Lent) -> None:
        super().__init__()
        size = module.head_dim
        heads = module.q_proj.out_features // size
        queries, keys = builder.parallel.heads(heads, heads // module.num_key_value_groups)
        parts = [Part(module.q_proj, head_rows(queries, size))]
        for name in ("k_proj", "v_proj"):
            if projection := getattr(module, name, None):
                parts.append(Part(projection, head_rows(keys, size)))
        self.qkv = Projection(builder, parts)
        self.out = Projection(builder, [Part(module.o_proj)], head_rows(queries, size))
        self.query_norm = _norm(builder, module.q_norm)
        self.key_norm = _norm(builder, module.k_norm) if len(parts) > 1 else None
        self.norms_values = hasattr(module, "v_norm")
        self.heads, self.key_heads = len(queries), len(keys)
        self.widths = Widths(key=size, value_start=size, value=size)
        self.scoring, self.window = Scoring(module.scaling), module.sliding_window
        self.lent, self.layer_type = lent, module.layer_type

    def forward(self, hidden: Tensor, angles: Angles, state: LayerState) -> Tensor:
        qkv = self.qkv(hidden).view(len(hidden), -1, self.widths.key)
        if self.key_norm is None:
            query = norm_and_rotate(qkv, *angles, self.query_norm.weight, self.query_norm.eps)
        else:
            norms = self.query_norm.weight, self.key_norm.weight, self.key_norm.eps
            if self.norms_values:
                query, new = norm_for_cache(qkv, *angles, *norms, self.heads, self.key_heads)
            else:
                query, new = rotate_for_cache(qkv, *angles, *norms, self.key_heads)
            self.lent[self.layer_type] = self, new
        # A layer without keys uses its lender's cache, and writes to it what is already there.
        owner, new = self.lent[self.layer_type]
        return self.out(state.attend(owner, query, new, self.widths, self.scoring, self.window).flatten(1))


def _added(residual: Tensor, out: Tensor, norm: Norm, scale: Tensor | None = None) -> Tensor:
    return add_normed(residual, out, norm.weight, norm.eps, scale)


@replaces("Gemma3DecoderLayer", "Gemma4TextDecoderLayer")
def replace_decoder(builder: Builder, decoder: HfModule, state: Callable[[], LayerState]) -> None:
    lent: Lent = {}
    # One object for all layers, since each would be compiled apart.
    activation = decoder.layers[0].mlp.act_fn
    for layer in decoder.layers:
        for module in layer.modules():
            if hasattr(module, "act_fn"):
                module.act_fn = activation
        layer.self_attn, layer.mlp = Attention(builder, layer.self_attn, lent), Mlp(builder, layer.mlp)
        if hasattr(layer, "experts"):
            layer.experts = Experts(builder, layer.experts)
        for name, module in list(layer.named_children()):
            if type(module).__name__.endswith("RMSNorm"):
                setattr(layer, name, _norm(builder, module))
        _replace_forward(layer, state)
    rotary = decoder.rotary_emb
    replace_rotary(rotary)
    for layer_type, rope_type in rotary.rope_type.items():
        if rope_type in ("dynamic", "longrope"):  # as `SamplingModel` does where there is one RoPE
            rotary.rope_type[layer_type] = "default"


def _replace_forward(layer: HfModule, state: Callable[[], LayerState]) -> None:
    def forward(
        hidden_states: Tensor,
        per_layer_input: Tensor | None = None,
        *,
        position_embeddings: Angles,
        **_: object,
    ) -> Tensor:
        hidden, scale = hidden_states[0], getattr(layer, "layer_scalar", None)
        out = layer.self_attn(layer.input_layernorm(hidden), position_embeddings, state())
        hidden = _added(hidden, out, layer.post_attention_layernorm)
        out = layer.mlp(layer.pre_feedforward_layernorm(hidden))
        if hasattr(layer, "experts"):
            weights, choices = layer.router(hidden)[-2:]
            routed = layer.experts(layer.pre_feedforward_layernorm_2(hidden), choices, weights)
            out = _added(layer.post_feedforward_layernorm_1(out), routed, layer.post_feedforward_layernorm_2)
        if per_layer_input is None:
            return _added(hidden, out, layer.post_feedforward_layernorm, scale).unsqueeze(0)

        hidden = _added(hidden, out, layer.post_feedforward_layernorm)
        gated = gated_pair(layer.per_layer_input_gate(hidden), per_layer_input[0].contiguous(), layer.act_fn)
        out = layer.per_layer_projection(gated)
        return _added(hidden, out, layer.post_per_layer_input_norm, scale).unsqueeze(0)

    layer.forward = forward
