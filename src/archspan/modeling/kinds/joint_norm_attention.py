"""Attention with one RMSNorm over all of a token's query heads, and one over all its key heads."""

from dataclasses import dataclass

from archspan.config.layout import Layout
from archspan.modeling.kinds.attention import Attention
from archspan.modeling.kinds.layer import Exchange, Kernels, Work


@dataclass(frozen=True, kw_only=True)
class JointNormAttention(Attention):
    normed_key_heads: int  # the model's own, to which a layout may add padding

    def work(self, hidden: int, layout: Layout) -> Work:
        """The squares are summed in a pass of their own, and then over the ranks."""
        rotated = self.rotated_width(layout.tp)
        return [*super().work(hidden, layout), Kernels(rotated, 5 * rotated, launches=2), Exchange("tp", 0)]
