"""Attention with a sigmoid gate on each head's output."""

from typing import Any

from torch import Tensor

from archspan.megatron import compat
from archspan.megatron.builders import Site, builder, resized
from archspan.megatron.kinds.attention import SelfAttention, attention_spec
from archspan.megatron.view import PackView
from archspan.modeling.kinds.gated import GatedAttention
from archspan.ops.output_gate import sigmoid_gated


class GatedSelfAttention(SelfAttention):
    """For each key head, `linear_qkv` has its queries' gates before the usual rows."""

    def __init__(self, config: compat.TransformerConfig, *args: Any, **kwargs: Any) -> None:
        super().__init__(resized(config, attention_output_gate=True), *args, **kwargs)

    def forward(
        self, hidden: Tensor, *, packed_seq_params: PackView, **_: object
    ) -> tuple[Tensor, Tensor | None]:
        view, sharing = packed_seq_params, self.kind.heads // self.kind.key_heads
        gate, qkv = self.projected(hidden).split([sharing, sharing + 2], dim=2)
        query, key, value = self.rotated(qkv.contiguous(), view)
        out = self.core_attention(self.own_heads(query), key, value, view)
        return self.linear_proj(sigmoid_gated(out, self.own_heads(gate.flatten(1, 2)).contiguous()))


@builder.register
def _(kind: GatedAttention, site: Site) -> compat.ModuleSpec:
    return attention_spec(kind, site, GatedSelfAttention)
