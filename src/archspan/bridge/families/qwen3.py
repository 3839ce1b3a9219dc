from archspan.bridge.families.qwen2 import Qwen2
from archspan.bridge.family import register
from archspan.bridge.mappings import Same

QK_NORMS = (
    Same("self_attention.q_layernorm.weight", "self_attn.q_norm.weight"),
    Same("self_attention.k_layernorm.weight", "self_attn.k_norm.weight"),
)


@register("Qwen3ForCausalLM")
class Qwen3(Qwen2):
    settings = Qwen2.settings | {"qk_layernorm": True}
    layer = (*Qwen2.layer, *QK_NORMS)
