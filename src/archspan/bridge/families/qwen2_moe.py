from typing import Any

from archspan.bridge.families.mixtral import EXPERTS
from archspan.bridge.families.qwen2 import Qwen2
from archspan.bridge.family import register
from archspan.bridge.mappings import GateUp, Same

EXPERT_FIELDS = {
    "num_moe_experts": "num_experts",
    "moe_router_topk": "num_experts_per_tok",
    "moe_ffn_hidden_size": "moe_intermediate_size",
}

SPARSE_LAYER_FIELDS = {"decoder_sparse_step", "mlp_only_layers"}  # they show in which layers have experts


@register("Qwen2MoeForCausalLM")
class Qwen2Moe(Qwen2):
    settings = Qwen2.settings | {"moe_shared_expert_gate": True}
    fields = (
        Qwen2.fields
        | EXPERT_FIELDS
        | {"moe_shared_expert_intermediate_size": "shared_expert_intermediate_size"}
    )
    covered = Qwen2.covered | SPARSE_LAYER_FIELDS
    layer = (
        *Qwen2.layer,
        *EXPERTS,
        GateUp(
            "mlp.shared_experts.linear_fc1.weight",
            "mlp.shared_expert.gate_proj.weight",
            "mlp.shared_expert.up_proj.weight",
        ),
        Same("mlp.shared_experts.linear_fc2.weight", "mlp.shared_expert.down_proj.weight"),
        Same("mlp.shared_experts.gate_weight", "mlp.shared_expert_gate.weight"),
    )

    def configure(self) -> dict[str, Any]:
        # A softmax over the chosen experts alone is the full softmax, normalised over them.
        return super().configure() | {"moe_router_pre_softmax": not self.config.norm_topk_prob}
