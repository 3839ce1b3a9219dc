from __future__ import annotations

from typing import TYPE_CHECKING, Any

from archspan.bridge.families.llama import Llama
from archspan.bridge.families.qwen2_moe import EXPERT_FIELDS, SPARSE_LAYER_FIELDS, Qwen2Moe
from archspan.bridge.families.qwen3 import QK_NORMS
from archspan.bridge.family import register
from archspan.bridge.mappings import QKV, Mapping, Rows, Same
from archspan.modeling.kinds.gated import GatedAttention, GatedDeltaNet
from archspan.modeling.kinds.layer import Mixer

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


class GatedQKV(QKV):
    """In `q_proj` each query head is followed by its gate. For each key head in turn, all the gates come first."""

    def arrange(self, whole: list[Rows], config: PreTrainedConfig) -> list[Rows]:
        runs, size = super().arrange(whole, config), config.head_dim
        arranged = []
        for queries, key, value in zip(runs[::3], runs[1::3], runs[2::3], strict=True):
            heads = [Rows(queries.name, queries.start + row, size) for row in range(0, queries.count, size)]
            arranged += [*heads[1::2], *heads[::2], key, value]
        return arranged


class ByKeyHead(Mapping):
    """For each of a delta net's key heads in turn: its share of each tensor."""

    def arrange(self, whole: list[Rows], config: PreTrainedConfig) -> list[Rows]:
        heads = config.linear_num_key_heads
        return [
            Rows(rows.name, rows.start + head * rows.count // heads, rows.count // heads)
            for head in range(heads)
            for rows in whole
        ]


class QKVByKeyHead(ByKeyHead):
    """The first tensor holds all queries, then all keys, then all values."""

    def arrange(self, whole: list[Rows], config: PreTrainedConfig) -> list[Rows]:
        (qkv, *others), keys = whole, config.linear_num_key_heads * config.linear_key_head_dim
        parts = [
            Rows(qkv.name, 0, keys),
            Rows(qkv.name, keys, keys),
            Rows(qkv.name, 2 * keys, qkv.count - 2 * keys),
        ]
        return super().arrange([*parts, *others], config)


class GatedHybrid(Llama):
    """Gated delta nets between layers of gated attention: Qwen3-Next and Qwen3.5."""

    settings = Llama.settings | {"qk_layernorm": True, "layernorm_zero_centered_gamma": True}
    fixed = Llama.fixed | {"hidden_act": "silu", "attn_output_gate": True}
    layer: tuple[Mapping, ...] = (
        # Qwen2-MoE's table has the dense MLP, the experts and the gated shared expert.
        *(mapping for mapping in Qwen2Moe.layer if not isinstance(mapping, QKV)),
        GatedQKV(
            "self_attention.linear_qkv.weight",
            "self_attn.q_proj.weight",
            "self_attn.k_proj.weight",
            "self_attn.v_proj.weight",
        ),
        *QK_NORMS,
        QKVByKeyHead("self_attention.convolution", "linear_attn.conv1d.weight"),
        Same("self_attention.a_log", "linear_attn.A_log"),
        Same("self_attention.dt_bias", "linear_attn.dt_bias"),
        Same("self_attention.norm.weight", "linear_attn.norm.weight"),
        Same("self_attention.linear_proj.weight", "linear_attn.out_proj.weight"),
    )

    def mixer(self, layer: int) -> Mixer:
        config = self.config
        delta_net = GatedDeltaNet(
            key_heads=config.linear_num_key_heads,
            value_heads=config.linear_num_value_heads,
            key_dim=config.linear_key_head_dim,
            value_dim=config.linear_value_head_dim,
            taps=config.linear_conv_kernel_dim,
        )
        if config.layer_types[layer] == "linear_attention":
            return delta_net
        return GatedAttention(**self.attention_fields(layer))

    def shrink(self, config: dict[str, Any], text: dict[str, Any]) -> None:
        text.update(linear_key_head_dim=16, linear_value_head_dim=8)


SPARSE_SETTINGS = {"moe_shared_expert_gate": True}
SPARSE_FIELDS = EXPERT_FIELDS | {"moe_shared_expert_intermediate_size": "shared_expert_intermediate_size"}


@register("Qwen3NextForCausalLM")
class Qwen3Next(GatedHybrid):
    settings = GatedHybrid.settings | SPARSE_SETTINGS
    fields = GatedHybrid.fields | SPARSE_FIELDS
    covered = SPARSE_LAYER_FIELDS
    layer = (
        *GatedHybrid.layer,
        ByKeyHead(
            "self_attention.linear_in.weight",
            "linear_attn.in_proj_qkvz.weight",
            "linear_attn.in_proj_ba.weight",
        ),
    )

    def configure(self) -> dict[str, Any]:
        return super().configure() | {"moe_router_pre_softmax": not self.config.norm_topk_prob}
