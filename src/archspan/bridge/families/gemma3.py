from __future__ import annotations

from typing import TYPE_CHECKING, Any

from archspan.bridge.families.llama import Llama, activation_named
from archspan.bridge.family import Family, register
from archspan.bridge.mappings import QKV, GateUp, Mapping, Same
from archspan.errors import UserError
from archspan.modeling.gemma_vision import Gemma3Vision
from archspan.modeling.kinds.layer import Layer
from archspan.modeling.kinds.sandwich import SandwichLayer

if TYPE_CHECKING:
    from transformers import PreTrainedModel

PROJECTIONS = ("self_attn.q_proj.weight", "self_attn.k_proj.weight", "self_attn.v_proj.weight")
DENSE_MLP = (
    GateUp("mlp.linear_fc1.weight", "mlp.gate_proj.weight", "mlp.up_proj.weight"),
    Same("mlp.linear_fc2.weight", "mlp.down_proj.weight"),
)


class Gemma(Family):
    """What Gemma 3 and Gemma 4 have in common."""

    settings = Llama.settings | {"qk_layernorm": True}
    fields = {setting: field for setting, field in Llama.fields.items() if setting != "num_query_groups"}
    covered = {"head_dim", "num_key_value_heads", "sliding_window"}  # read from each layer
    fixed: dict[str, Any] = {"is_causal": True}
    outer = Llama.outer
    layer: tuple[Mapping, ...] = (
        Same("input_layernorm.weight", "input_layernorm.weight"),
        Same("self_attention.q_layernorm.weight", "self_attn.q_norm.weight"),
        Same("self_attention.k_layernorm.weight", "self_attn.k_norm.weight"),
        Same("self_attention.linear_proj.weight", "self_attn.o_proj.weight"),
        Same("post_attention_layernorm.weight", "post_attention_layernorm.weight"),
        Same("pre_mlp_layernorm.weight", "pre_feedforward_layernorm.weight"),
        Same("post_mlp_layernorm.weight", "post_feedforward_layernorm.weight"),
    )

    def __init__(self, skeleton: PreTrainedModel) -> None:
        if (value := skeleton.config.get_text_config().use_bidirectional_attention) in (True, "all"):
            raise UserError(
                f"The model's config sets use_bidirectional_attention to {value!r}. Its text then sees later "
                "text, so it is not a causal language model that can be trained here."
            )
        super().__init__(skeleton)

    def configure(self) -> dict[str, Any]:
        first = self.attention_fields(0)
        return super().configure() | {
            "num_query_groups": first["key_heads"],
            "kv_channels": first["head_dim"],
            "activation_func": activation_named(self.config.hidden_activation),
        }

    def attention_fields(self, layer: int) -> dict[str, Any]:
        module, heads = self.attention_module(layer), self.config.num_attention_heads
        return {
            "heads": heads,
            "key_heads": heads // module.num_key_value_groups,
            "head_dim": module.head_dim,
            "scale": module.scaling,
            "window": module.sliding_window,
            "rope": self.config.layer_types[layer],
        }

    def ends(self) -> dict[str, Any]:
        return {
            "embedding_scale": self.config.hidden_size**0.5,
            "logit_cap": self.config.final_logit_softcapping,
        }


@register("Gemma3ForCausalLM")
class Gemma3(Gemma):
    settings = Gemma.settings | {"layernorm_zero_centered_gamma": True}
    covered = Gemma.covered | {"query_pre_attn_scalar"}
    # transformers ignores the cap, and other engines do not.
    fixed = Gemma.fixed | {"attn_logit_softcapping": None}
    layer = (*Gemma.layer, QKV("self_attention.linear_qkv.weight", *PROJECTIONS), *DENSE_MLP)

    def describe(self, layer: int) -> Layer:
        return SandwichLayer(mixer=self.mixer(layer), mlp=self.mlp(layer))


@register("Gemma3ForConditionalGeneration")
class Gemma3WithImages(Gemma3):
    prefix = "model.language_model."
    # With images transformers ignores this cap too.
    fixed = Gemma3.fixed | {"final_logit_softcapping": None}
    renames = {
        r"^language_model\.lm_head\.": "lm_head.",
        r"^language_model\.(model\.)?": "model.language_model.",
        r"^(model\.)?vision_tower\.(vision_model\.)?": "model.vision_tower.",
        r"^multi_modal_projector\.": "model.multi_modal_projector.",
    }
    served = {
        r"^lm_head\.": "language_model.lm_head.",
        r"^model\.language_model\.": "language_model.model.",
        r"^model\.vision_tower\.": "vision_tower.vision_model.",
        r"^model\.multi_modal_projector\.": "multi_modal_projector.",
    }
    vision = Gemma3Vision

    def shrink(self, config: dict[str, Any], text: dict[str, Any]) -> None:
        config["mm_tokens_per_image"] = 9
        config["vision_config"]["image_size"] = 6 * config["vision_config"]["patch_size"]
