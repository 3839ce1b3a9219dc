from typing import Any

from archspan.bridge.families.glm4_moe import SigmoidMoe
from archspan.bridge.family import register
from archspan.bridge.mappings import Same


@register("DeepseekV3ForCausalLM")
class DeepseekV3(SigmoidMoe):
    settings = SigmoidMoe.settings | {
        "multi_latent_attention": True,
        "qk_layernorm": True,
        "rope_type": "rope",
    }
    fields = SigmoidMoe.fields | {
        "num_query_groups": "num_attention_heads",
        "q_lora_rank": "q_lora_rank",
        "kv_lora_rank": "kv_lora_rank",
        "qk_head_dim": "qk_nope_head_dim",
        "qk_pos_emb_head_dim": "qk_rope_head_dim",
        "v_head_dim": "v_head_dim",
    }
    fixed = SigmoidMoe.fixed | {"attention_bias": False}
    layer = (
        *SigmoidMoe.layer,
        Same("self_attention.linear_q_proj.weight", "self_attn.q_proj.weight"),
        Same("self_attention.linear_q_down_proj.weight", "self_attn.q_a_proj.weight"),
        Same("self_attention.q_layernorm.weight", "self_attn.q_a_layernorm.weight"),
        Same("self_attention.linear_q_up_proj.weight", "self_attn.q_b_proj.weight"),
        Same("self_attention.linear_kv_down_proj.weight", "self_attn.kv_a_proj_with_mqa.weight"),
        Same("self_attention.kv_layernorm.weight", "self_attn.kv_a_layernorm.weight"),
        Same("self_attention.linear_kv_up_proj.weight", "self_attn.kv_b_proj.weight"),
    )

    def attention_options(self) -> dict[str, Any]:
        return {"interleaved": self.config.rope_interleave}
