from typing import Any

from archspan.bridge.families.llama import Llama
from archspan.bridge.families.mixtral import EXPERTS
from archspan.bridge.families.qwen3 import QK_NORMS
from archspan.bridge.family import register
from archspan.bridge.mappings import GateUp, Same
from archspan.modeling.kinds.mlp import SigmoidRouter


class SigmoidMoe(Llama):
    """Group-limited sigmoid routing with a bias, and shared experts: GLM-4-MoE and DeepSeek-V3."""

    settings = Llama.settings | {
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
    }
    fields = Llama.fields | {
        "num_moe_experts": "n_routed_experts",
        "moe_router_topk": "num_experts_per_tok",
        "moe_ffn_hidden_size": "moe_intermediate_size",
        "moe_router_num_groups": "n_group",
        "moe_router_group_topk": "topk_group",
        "moe_router_topk_scaling_factor": "routed_scaling_factor",
    }
    fixed = Llama.fixed | {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
    covered = {"first_k_dense_replace"}
    layer = (
        *Llama.layer,
        *EXPERTS,
        Same("mlp.router.expert_bias", "mlp.gate.e_score_correction_bias"),
        GateUp(
            "mlp.shared_experts.linear_fc1.weight",
            "mlp.shared_experts.gate_proj.weight",
            "mlp.shared_experts.up_proj.weight",
        ),
        Same("mlp.shared_experts.linear_fc2.weight", "mlp.shared_experts.down_proj.weight"),
    )

    def configure(self) -> dict[str, Any]:
        shared = self.config.moe_intermediate_size * self.config.n_shared_experts
        return super().configure() | {"moe_shared_expert_intermediate_size": shared or None}

    def expert_fields(self) -> dict[str, Any]:
        return super().expert_fields() | {"router": SigmoidRouter(normalize=self.config.norm_topk_prob)}


@register("Glm4MoeForCausalLM")
class Glm4Moe(SigmoidMoe):
    fields = SigmoidMoe.fields | {"qk_layernorm": "use_qk_norm"}
    layer = (*SigmoidMoe.layer, *QK_NORMS)
