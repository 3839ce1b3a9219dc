from __future__ import annotations

from collections.abc import Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from archspan.bridge.families.gemma3 import DENSE_MLP, PROJECTIONS, Gemma
from archspan.bridge.family import FSDP_ADVICE, FamilyError, register
from archspan.bridge.mappings import QKV, Experts, GateUp, Mapping, Same, Shape, Weight
from archspan.errors import UserError
from archspan.modeling.gemma_vision import Gemma4Vision
from archspan.modeling.kinds.layer import Layer, Sublayer
from archspan.modeling.kinds.mlp import Mlp
from archspan.modeling.kinds.sandwich import (
    ExpertsBesideMlp,
    NormedRouter,
    NormedValueAttention,
    PerLayerInput,
    SandwichLayer,
)

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


class OwnProjections(Mapping):
    """`QKV` of those projections that a layer has, by that layer's own key heads."""

    def weights(
        self, key_prefix: str, prefix: str, shapes: dict[str, Shape], config: PreTrainedConfig
    ) -> Iterator[Weight]:
        names = [name for name in self.hugging_face if prefix + name in shapes]
        (head_dim,) = shapes[f"{prefix}self_attn.q_norm.weight"]
        layer: Any = SimpleNamespace(num_key_value_heads=shapes[prefix + names[-1]][0] // head_dim)
        return QKV(self.megatron, *names).weights(key_prefix, prefix, shapes, layer)


EXPERTS_BESIDE_MLP = (
    GateUp("mlp.shared_experts.linear_fc1.weight", "mlp.gate_proj.weight", "mlp.up_proj.weight"),
    Same("mlp.shared_experts.linear_fc2.weight", "mlp.down_proj.weight"),
    Same("mlp.post_shared_layernorm.weight", "post_feedforward_layernorm_1.weight"),
    Same("mlp.router.weight", "router.proj.weight"),
    Same("mlp.router.scale", "router.scale"),
    Same("mlp.router.per_expert_scale", "router.per_expert_scale"),
    Same("mlp.pre_experts_layernorm.weight", "pre_feedforward_layernorm_2.weight"),
    Experts("mlp.experts.linear_fc1.weight", "experts.{}.gate_proj.weight", "experts.{}.up_proj.weight"),
    Experts("mlp.experts.linear_fc2.weight", "experts.{}.down_proj.weight"),
    Same("mlp.post_experts_layernorm.weight", "post_feedforward_layernorm_2.weight"),
)


@register("Gemma4ForCausalLM")
class Gemma4(Gemma):
    covered = Gemma.covered | {
        # These show in each layer's modules.
        "global_head_dim",
        "num_global_key_value_heads",
        "attention_k_eq_v",
        "use_double_wide_mlp",
        # These act only with a field that is read.
        "use_bidirectional_attention",
        "vocab_size_per_layer_input",
        "num_experts",
        "top_k_experts",
        "moe_intermediate_size",
    }
    outer = (
        *Gemma.outer,
        Same("embedding.per_layer.table", "embed_tokens_per_layer.weight"),
        Same("embedding.per_layer.projection.weight", "per_layer_model_projection.weight"),
        Same("embedding.per_layer.norm.weight", "per_layer_projection_norm.weight"),
    )
    layer = (
        *Gemma.layer,
        OwnProjections("self_attention.linear_qkv.weight", *PROJECTIONS),
        Same("own_input_gate.weight", "per_layer_input_gate.weight"),
        Same("own_input_projection.weight", "per_layer_projection.weight"),
        Same("post_own_input_layernorm.weight", "post_per_layer_input_norm.weight"),
        Same("layer_scalar", "layer_scalar"),
    )
    router = NormedRouter()

    def __init__(self, skeleton: PreTrainedModel) -> None:
        super().__init__(skeleton)
        self.layer = (*self.layer, *(EXPERTS_BESIDE_MLP if self.config.enable_moe_block else DENSE_MLP))

    def configure(self) -> dict[str, Any]:
        config, settings = self.config, super().configure()
        if not config.enable_moe_block:
            return settings
        if config.use_double_wide_mlp and config.num_kv_shared_layers:
            raise FamilyError(
                "The model's config sets both use_double_wide_mlp and enable_moe_block. The Gemma4 family "
                f"implements only one at a time. {FSDP_ADVICE}"
            )
        return settings | {
            "num_moe_experts": config.num_experts,
            "moe_router_topk": config.top_k_experts,
            "moe_ffn_hidden_size": config.moe_intermediate_size,
            "moe_shared_expert_intermediate_size": config.intermediate_size,
        }

    def describe(self, layer: int) -> Layer:
        config, own_input, needs_layer = self.config, None, self._lender(layer)
        if config.hidden_size_per_layer_input:
            width, vocab_size = config.hidden_size_per_layer_input, config.vocab_size_per_layer_input
            if vocab_size < config.vocab_size:
                raise UserError(
                    f"The model's config sets vocab_size_per_layer_input to {vocab_size}, so some of its "
                    f"{config.vocab_size} tokens have no per-layer embedding."
                )
            # They are computed beside the embeddings, and stay on that stage.
            own_input, needs_layer = PerLayerInput(width=width, vocab_size=vocab_size), 0
        return SandwichLayer(
            mixer=self.mixer(layer),
            mlp=self.mlp(layer),
            is_scaled=True,
            own_input=own_input,
            needs_layer=needs_layer,
        )

    def _lender(self, layer: int) -> int | None:
        """The last layers use the keys and values of the last one of their type that has its own."""
        types, first_borrower = self.config.layer_types, self.layer_count - self.config.num_kv_shared_layers
        if layer < first_borrower:
            return None
        lenders = [index for index in range(first_borrower) if types[index] == types[layer]]
        if not lenders:
            raise UserError(f"The model's num_kv_shared_layers leaves layer {layer} no keys to attend to.")
        return lenders[-1]

    def mixer(self, layer: int) -> NormedValueAttention:
        return NormedValueAttention(
            **self.attention_fields(layer),
            keys_as_values=self.attention_module(layer).use_alternative_attention,
            lends=any(self._lender(later) == layer for later in range(layer, self.layer_count)),
            borrows_from=self._lender(layer),
        )

    def mlp(self, layer: int) -> Sublayer:
        if self.config.enable_moe_block:
            return ExpertsBesideMlp(**self.expert_fields())
        return Mlp(width=self.language_model.layers[layer].mlp.intermediate_size)

    def shrink(self, config: dict[str, Any], text: dict[str, Any]) -> None:
        if text["num_kv_shared_layers"]:
            text["layer_types"] += ["sliding_attention", "full_attention"]
            text["num_hidden_layers"], text["num_kv_shared_layers"] = len(text["layer_types"]), 2
        # transformers derives `per_layer_config` from the next two.
        text.pop("per_layer_config", None)
        text["global_head_dim"] = 2 * text["head_dim"]
        text["num_global_key_value_heads"] = self.attention_fields(self.layer_count - 1)["key_heads"]
        text["hidden_size_per_layer_input"] = min(text["hidden_size_per_layer_input"], 8)
        text["vocab_size_per_layer_input"] = text["vocab_size"]


@register("Gemma4ForConditionalGeneration")
class Gemma4WithImages(Gemma4):
    prefix = "model.language_model."
    vision = Gemma4Vision

    def __init__(self, skeleton: PreTrainedModel) -> None:
        super().__init__(skeleton)
        # No audio is ever given, so no engine builds its tower. The export carries its tensors.
        skeleton.config.audio_config = skeleton.model.audio_tower = skeleton.model.embed_audio = None

    def shrink(self, config: dict[str, Any], text: dict[str, Any]) -> None:
        super().shrink(config, text)
        config["audio_config"] = None
        config["vision_config"] |= {"head_dim": 8, "position_embedding_size": 64}
