"""The mixers of Qwen3-Next and Qwen3.5: the gated delta net, and attention with a gate on its output."""

from dataclasses import dataclass, replace
from typing import Self

from archspan.config.layout import Layout
from archspan.modeling.kinds.attention import Attention
from archspan.modeling.kinds.layer import Exchange, Kernels, Mixer, Saved, Work, round_up, sequence_parallel
from archspan.ops.delta_rule.lengths import CHUNK


@dataclass(frozen=True, kw_only=True)
class GatedAttention(Attention):
    """Each query head also projects a gate, whose sigmoid scales that head's output."""

    def gathered_width(self, tp: int) -> float:
        return super().gathered_width(tp) + self.output_width(1) if tp > self.key_heads else 0

    def work(self, hidden: int, layout: Layout) -> Work:
        width = self.output_width(layout.tp)
        parted = self.rotated_width(layout.tp) + width
        return [
            *super().work(hidden, layout),
            Kernels(2 * parted, 2 * parted, launches=2),  # the gate is copied apart from the rest
            Kernels(3 * width, 5 * width, part="activation"),
        ]

    def saved(self, hidden: int, layout: Layout) -> list[Saved]:
        width = self.output_width(layout.tp)
        return [
            *super().saved(hidden, layout),
            Saved(width),  # the gate
            Saved(width, "activation"),  # the gated output
        ]


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(Mixer):
    """Linear attention: a short convolution, the gated delta rule, and a gated norm."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # how many tokens the convolution sees, the token itself included

    @property
    def sharing(self) -> int:
        """Value heads for each key head."""
        return self.value_heads // self.key_heads

    @property
    def convolved(self) -> int:
        """Features for each key head: its query, its key and its values."""
        return 2 * self.key_dim + self.sharing * self.value_dim

    def fitted(self, layout: Layout) -> Self:
        key_heads = round_up(self.key_heads, layout.tp)
        return replace(self, key_heads=key_heads, value_heads=key_heads * self.sharing)

    def saved(self, hidden: int, layout: Layout) -> list[Saved]:
        held = self.key_heads // layout.tp
        scanned = round_up(held, layout.cp)  # context ranks trade their tokens for equally many heads
        values = held * self.sharing * self.value_dim
        return [
            Saved(hidden, "norm", "linear_in"),  # the input, gathered
            Saved(scanned * self.convolved),  # the convolution's input
            Saved(scanned * self.convolved, "rope"),  # the query, key and value
            Saved(scanned * self.sharing * CHUNK),  # each chunk's solved system
            Saved(2 * values),  # the output and its gate
            Saved(values, "activation"),  # the gated output
        ]

    def work(self, hidden: int, layout: Layout) -> Work:
        """The passes over each tensor are those that the simulated device counts for these kernels."""
        held = self.key_heads // layout.tp
        scanned = round_up(held, layout.cp)
        convolved, values = scanned * self.convolved, scanned * self.sharing * self.value_dim
        work = [
            *sequence_parallel(hidden),
            Kernels(
                2 * convolved + 4 * values, 11 * convolved + 8 * values, launches=20
            ),  # to the stream and back
            Kernels(3 * convolved, 26 * convolved, launches=6, part="rope"),  # the convolution
            Kernels(15 * values, 35 * values, launches=15),  # the rule, which keeps a state for each chunk
            Kernels(3 * values, 8 * values, launches=2, part="activation"),  # the gated norm
        ]
        if layout.cp > 1:
            work += [Exchange("cp", width, is_all_to_all=True) for width in (convolved, values)]
            work.append(Kernels(4 * convolved + 2 * values, 2 * convolved + 2 * values, launches=3))
        return work

    def flops(self, length: int) -> float:
        """Of the recurrence: it reads, writes and reads the state. The chunked form does more, as matmuls."""
        rule = 3 * self.value_heads * self.key_dim * self.value_dim
        return 2 * length * (rule + self.key_heads * self.convolved * self.taps)

    def state_bytes(self, tp: int) -> int:
        """The recurrent state is float32, and the convolution's is counted as that too."""
        of_key_head = self.sharing * self.key_dim * self.value_dim + (self.taps - 1) * self.convolved
        return 4 * max(1, self.key_heads // tp) * of_key_head
