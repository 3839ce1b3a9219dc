"""Megatron's attention, on packs: shared prefixes, windows and context parallelism."""

from typing import Any

from torch import Tensor, nn

from archspan.megatron import compat
from archspan.megatron.builders import Site, builder, resized
from archspan.megatron.layers import ColumnLinear, RMSNorm, RowLinear
from archspan.megatron.view import PackView
from archspan.modeling.kinds.attention import Attention
from archspan.ops.attention import Scoring, attention
from archspan.ops.rope import split_and_rotate

mappings = compat.tensor_parallel.mappings


class PackedAttention(nn.Module):
    """Takes the place of Megatron's core attention. Its inputs are [tokens, heads, head_dim]."""

    def __init__(self, kind: Attention, **_: object) -> None:
        super().__init__()
        self.window, self.scoring = kind.window, Scoring(kind.scale)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, view: PackView) -> Tensor:
        key, value = view.of_whole_pack(key), view.of_whole_pack(value)
        return attention(query, key, value, view.plan(self.window), self.scoring).flatten(1).unsqueeze(1)


class SelfAttention(compat.SelfAttention):
    """Megatron's parameters, with one fused pass from the projection to attention's inputs."""

    def __init__(self, config: compat.TransformerConfig, *args: Any, kind: Attention, **kwargs: Any) -> None:
        config = resized(
            config, num_attention_heads=kind.heads, num_query_groups=kind.key_heads, kv_channels=kind.head_dim
        )
        super().__init__(config, *args, attn_mask_type=compat.AttnMaskType.causal, **kwargs)
        self.kind = kind
        self.ranks_per_key_head = max(1, self.tp_group.size() // kind.key_heads)

    def forward(
        self, hidden: Tensor, *, packed_seq_params: PackView, **_: object
    ) -> tuple[Tensor, Tensor | None]:
        view = packed_seq_params
        query, key, value = self.rotated(self.projected(hidden), view)
        return self.linear_proj(self.core_attention(self.own_heads(query), key, value, view))

    def projected(self, hidden: Tensor) -> Tensor:
        """[tokens, key heads, rows, head_dim], with all that belongs to this rank's key heads."""
        qkv, _ = self.linear_qkv(hidden)
        group, key_heads = self.tp_group, self.kind.key_heads
        if self.ranks_per_key_head > 1:  # each of them has projected only a part of it
            qkv = mappings.all_gather_last_dim_from_tensor_parallel_region(qkv, group)
            # A view would keep every key head's projection for the backward pass.
            qkv = qkv.chunk(key_heads, dim=-1)[group.rank() // self.ranks_per_key_head].contiguous()
        return qkv.squeeze(1).unflatten(1, (max(1, key_heads // group.size()), -1, self.kind.head_dim))

    def rotated(self, qkv: Tensor, view: PackView) -> tuple[Tensor, Tensor, Tensor]:
        config = self.config
        norms = (self.q_layernorm.scale, self.k_layernorm.scale) if config.qk_layernorm else (None, None)
        return split_and_rotate(qkv, *view.angles(self.kind.rope), *norms, config.layernorm_epsilon)

    def own_heads(self, query: Tensor) -> Tensor:
        """Ranks that share a key head divide its queries."""
        if self.ranks_per_key_head == 1:
            return query
        return query.chunk(self.ranks_per_key_head, dim=1)[self.tp_group.rank() % self.ranks_per_key_head]


def attention_spec(
    kind: Attention, site: Site, module: type[SelfAttention] = SelfAttention, **replaced: object
) -> compat.ModuleSpec:
    """`replaced` are submodules."""
    norm = RMSNorm if site.config.qk_layernorm else None
    parts = {
        "linear_qkv": site.linear(ColumnLinear, "linear_qkv"),
        "q_layernorm": norm,
        "k_layernorm": norm,
        "core_attention": compat.ModuleSpec(PackedAttention, {"kind": kind}),
        "linear_proj": site.linear(RowLinear, "linear_proj"),
    }
    return compat.ModuleSpec(module, {"kind": kind}, compat.SelfAttentionSubmodules(**parts | replaced))


builder.register(Attention, attention_spec)
