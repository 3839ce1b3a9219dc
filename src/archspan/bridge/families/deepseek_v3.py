from typing import Any

from archspan.bridge.families.glm4_moe import SigmoidMoe
from archspan.bridge.family import register
from archspan.bridge.mappings import Same
from archspan.modeling.kinds.attention import LatentAttention
from archspan.modeling.kinds.layer import Mixer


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
    covered = SigmoidMoe.covered | {"num_key_value_heads"}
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

    def mixer(self, layer: int) -> Mixer:
        return LatentAttention(**self.attention_fields(layer))

    def attention_fields(self, layer: int) -> dict[str, Any]:
        config = self.config
        return super().attention_fields(layer) | {
            "head_dim": config.qk_nope_head_dim + config.qk_rope_head_dim,
            "query_latent": config.q_lora_rank,
            "latent": config.kv_lora_rank,
            "rotary_dim": config.qk_rope_head_dim,
            "value_head_dim": config.v_head_dim,
            "interleaved": config.rope_interleave,
        }
