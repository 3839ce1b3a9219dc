"""Attention with one RMSNorm over all of a token's query heads, and one over all its key heads."""

from dataclasses import dataclass

from archspan.modeling.kinds.attention import Attention


@dataclass(frozen=True, kw_only=True)
class JointNormAttention(Attention):
    normed_key_heads: int  # the model's own, to which a layout may add padding
