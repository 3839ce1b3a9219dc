from archspan.bridge.families.mistral import Mistral
from archspan.bridge.family import register
from archspan.bridge.mappings import Experts, Same

EXPERTS = (
    Same("mlp.router.weight", "mlp.gate.weight"),
    Experts(
        "mlp.experts.linear_fc1.weight", "mlp.experts.{}.gate_proj.weight", "mlp.experts.{}.up_proj.weight"
    ),
    Experts("mlp.experts.linear_fc2.weight", "mlp.experts.{}.down_proj.weight"),
)


@register("MixtralForCausalLM")
class Mixtral(Mistral):
    fields = Mistral.fields | {
        "num_moe_experts": "num_local_experts",
        "moe_router_topk": "num_experts_per_tok",
        "moe_ffn_hidden_size": "intermediate_size",
    }
    renames = {
        r"\.block_sparse_moe\.": ".mlp.",
        r"\.w1\.": ".gate_proj.",
        r"\.w3\.": ".up_proj.",
        r"\.w2\.": ".down_proj.",
    }
    served = {
        r"\.mlp\.": ".block_sparse_moe.",
        r"\.gate_proj\.": ".w1.",
        r"\.up_proj\.": ".w3.",
        r"\.down_proj\.": ".w2.",
    }
    layer = (*Mistral.layer, *EXPERTS)
