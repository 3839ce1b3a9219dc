"""Megatron's latent attention, rotated by each token's own position."""

from typing import Any

from torch import Tensor

from archspan.megatron import compat
from archspan.megatron.builders import Site, builder
from archspan.megatron.compat.overrides import MLASelfAttention
from archspan.megatron.kinds.attention import PackedAttention
from archspan.megatron.layers import ColumnLinear, RMSNorm, RowLinear
from archspan.megatron.view import PackView
from archspan.modeling.kinds.attention import LatentAttention
from archspan.ops.rope import expand_and_rotate

mappings = compat.tensor_parallel.mappings


class LatentSelfAttention(MLASelfAttention):
    def __init__(self, *args: Any, kind: LatentAttention, **kwargs: Any) -> None:
        super().__init__(*args, attn_mask_type=compat.AttnMaskType.causal, **kwargs)
        self.kind = kind

    def forward(
        self, hidden: Tensor, *, packed_seq_params: PackView, **_: object
    ) -> tuple[Tensor, Tensor | None]:
        view, config, group = packed_seq_params, self.config, self.tp_group
        heads = (self.num_attention_heads_per_partition, -1)

        query_latent, latent = self.down_projections(hidden)
        if config.q_lora_rank is None:
            query, _ = self.linear_q_proj(query_latent)
        else:
            query, _ = self.linear_q_up_proj(self.q_layernorm(query_latent))

        latent = mappings.gather_from_tensor_model_parallel_region(latent, group)
        latent, key_rotary = latent.split([config.kv_lora_rank, config.qk_pos_emb_head_dim], dim=-1)
        latent = mappings.scatter_to_sequence_parallel_region(latent, group)
        key_rotary = mappings.copy_to_tensor_model_parallel_region(key_rotary, group)  # all heads share it
        key_value, _ = self.linear_kv_up_proj(self.kv_layernorm(latent))

        query, key_value = (tensor.squeeze(1).unflatten(1, heads) for tensor in (query, key_value))
        inputs = expand_and_rotate(query, key_value, key_rotary, *view.angles(), self.kind.interleaved)
        return self.linear_proj(self.core_attention(*inputs, view))


def latent_attention_spec(
    kind: LatentAttention, site: Site, module: type[LatentSelfAttention] = LatentSelfAttention
) -> compat.ModuleSpec:
    def latent_norm(config: compat.TransformerConfig, hidden_size: int, eps: float) -> RMSNorm:
        return RMSNorm(config, hidden_size, kind.norm_eps)

    submodules = compat.MLASelfAttentionSubmodules(
        q_layernorm=latent_norm if kind.query_latent else None,
        kv_layernorm=latent_norm,
        linear_q_proj=ColumnLinear,
        linear_q_up_proj=ColumnLinear,
        linear_kv_up_proj=ColumnLinear,
        # Megatron accepts only its own class for these two.
        linear_q_down_proj=compat.ColumnParallelLinear,
        linear_kv_down_proj=compat.ColumnParallelLinear,
        core_attention=compat.ModuleSpec(PackedAttention, {"kind": kind}),
        linear_proj=site.linear(RowLinear, "linear_proj"),
    )
    return compat.ModuleSpec(module, {"kind": kind}, submodules)


builder.register(LatentAttention, latent_attention_spec)
