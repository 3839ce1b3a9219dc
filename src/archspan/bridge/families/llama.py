from functools import cache
from typing import Any

from torch import nn
from transformers.activations import ACT2FN

from archspan.bridge.family import Family, register
from archspan.bridge.mappings import QKV, GateUp, Mapping, Same


@cache
def activation_named(name: str) -> nn.Module:
    """One object for all models, since a fused form is compiled and checked for each that it meets."""
    return ACT2FN[name]


@register("LlamaForCausalLM")
class Llama(Family):
    settings: dict[str, Any] = {"normalization": "RMSNorm", "gated_linear_unit": True}
    fields = {
        "num_layers": "num_hidden_layers",
        "hidden_size": "hidden_size",
        "ffn_hidden_size": "intermediate_size",
        "num_attention_heads": "num_attention_heads",
        "num_query_groups": "num_key_value_heads",
        "layernorm_epsilon": "rms_norm_eps",
    }
    fixed: dict[str, Any] = {
        "is_causal": True,
        "rope_interleaved": False,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
    }
    outer: tuple[Mapping, ...] = (
        Same("embedding.word_embeddings.weight", "embed_tokens.weight"),
        Same("decoder.final_layernorm.weight", "norm.weight"),
    )
    layer: tuple[Mapping, ...] = (
        Same("input_layernorm.weight", "input_layernorm.weight"),
        QKV(
            "self_attention.linear_qkv.weight",
            "self_attn.q_proj.weight",
            "self_attn.k_proj.weight",
            "self_attn.v_proj.weight",
        ),
        Same("self_attention.linear_proj.weight", "self_attn.o_proj.weight"),
        Same("pre_mlp_layernorm.weight", "post_attention_layernorm.weight"),
        GateUp("mlp.linear_fc1.weight", "mlp.gate_proj.weight", "mlp.up_proj.weight"),
        Same("mlp.linear_fc2.weight", "mlp.down_proj.weight"),
    )

    def configure(self) -> dict[str, Any]:
        config = self.config
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        return super().configure() | {
            "kv_channels": head_dim,
            "activation_func": activation_named(config.hidden_act),
        }
