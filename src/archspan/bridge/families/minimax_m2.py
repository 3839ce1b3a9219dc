from typing import Any

from archspan.bridge.families.llama import Llama
from archspan.bridge.families.mixtral import EXPERTS, Mixtral
from archspan.bridge.families.qwen3 import QK_NORMS
from archspan.bridge.family import register
from archspan.bridge.mappings import Same
from archspan.errors import UserError
from archspan.modeling.kinds.joint_norm_attention import JointNormAttention
from archspan.modeling.kinds.layer import Mixer
from archspan.modeling.kinds.mlp import SigmoidRouter


@register("MiniMaxM2ForCausalLM")
class MiniMaxM2(Llama):
    settings = Llama.settings | {
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
        "moe_router_topk_scaling_factor": 1.0,
    }
    fields = Mixtral.fields
    # transformers ignores these, and the servers do not.
    fixed = Llama.fixed | {
        "use_qk_norm": True,
        "qk_norm_type": "per_layer",
        "use_routing_bias": True,
        "scoring_func": "sigmoid",
        "shared_intermediate_size": 0,
    }
    renames = Mixtral.renames
    served = Mixtral.served
    layer = (*Llama.layer, *QK_NORMS, *EXPERTS, Same("mlp.router.expert_bias", "mlp.e_score_correction_bias"))
    router = SigmoidRouter()

    def configure(self) -> dict[str, Any]:
        turned = 2 * len(self.language_model.rotary_emb.inv_freq)
        if (stated := getattr(self.config, "rotary_dim", turned)) != turned:
            raise UserError(
                f"The model's config sets rotary_dim to {stated}, which the servers read, but transformers would "
                f"turn {turned} features of a head. Set partial_rotary_factor to {stated / self.config.head_dim} "
                "in config.json."
            )
        return super().configure()

    def mixer(self, layer: int) -> Mixer:
        fields = self.attention_fields(layer)
        return JointNormAttention(**fields, normed_key_heads=fields["key_heads"])

    def shrink(self, config: dict[str, Any], text: dict[str, Any]) -> None:
        if "rotary_dim" in text:
            text["rotary_dim"] = text["rotary_dim"] * text["head_dim"] // self.config.head_dim
