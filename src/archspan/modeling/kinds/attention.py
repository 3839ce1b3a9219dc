"""Softmax attention: full, windowed or latent."""

import math
from dataclasses import dataclass, replace
from typing import Self

from archspan.config.layout import Layout
from archspan.errors import UserError, some
from archspan.modeling.kinds.layer import (
    Exchange,
    Kernels,
    Mixer,
    Saved,
    Work,
    norms,
    round_up,
    sequence_parallel,
)


def divisors(*sizes: int) -> str:
    """The numbers of ranks that can split all these sizes, for a message."""
    common = math.gcd(*sizes)
    return some((divisor for divisor in range(1, common + 1) if common % divisor == 0), 12)


@dataclass(frozen=True, kw_only=True)
class Attention(Mixer):
    heads: int
    key_heads: int
    head_dim: int
    scale: float
    window: int | None = None  # how many tokens a query sees, itself included
    rope: str | None = None  # which of the model's RoPEs turns it, if it has several

    @property
    def value_dim(self) -> int:
        return self.head_dim

    def fitted(self, layout: Layout) -> Self:
        # Megatron itself lets several ranks share a key head, when everything divides.
        tp, rows = layout.tp, (self.heads + 2 * self.key_heads) * self.head_dim
        if tp % self.key_heads == 0 and self.heads % tp == 0 and rows % tp == 0:
            return self
        key_heads = round_up(self.key_heads, tp)
        return replace(self, key_heads=key_heads, heads=key_heads * self.heads // self.key_heads)

    def output_width(self, tp: int) -> float:
        return self.heads * self.value_dim / tp

    def key_value_width(self, tp: int) -> float:
        """A key head is never split."""
        return max(1, self.key_heads / tp) * (self.head_dim + self.value_dim)

    def rotated_width(self, tp: int) -> float:
        """A rank rotates all the queries of its key heads, even if it shares those with others."""
        return self.heads * self.head_dim / min(tp, self.key_heads) + self.key_value_width(tp)

    def gathered_width(self, tp: int) -> float:
        """Ranks that share a key head gather the whole projection."""
        return self.rotated_width(1) if tp > self.key_heads else 0

    def saved(self, hidden: int, layout: Layout) -> list[Saved]:
        tp = layout.tp
        key_value = self.key_value_width(tp)
        table = [
            Saved(hidden, "norm", "linear_qkv"),  # the input, gathered
            Saved(self.rotated_width(tp)),  # the projection
            Saved(self.heads * self.head_dim / tp, "rope" if tp <= self.key_heads else None),  # the query
            Saved(self.output_width(tp)),
        ]
        if layout.cp > 1:
            return [*table, Saved(key_value * layout.cp)]  # all ranks' keys and values
        return [*table, Saved(key_value, "rope")]

    def work(self, hidden: int, layout: Layout) -> Work:
        rotated = self.rotated_width(layout.tp)
        work = [*sequence_parallel(hidden), Kernels(2 * rotated, 7 * rotated, launches=6, part="rope")]
        if gathered := self.gathered_width(layout.tp):
            work += [Exchange("tp", gathered), Kernels(2 * gathered + 2 * rotated, 5 * gathered, launches=4)]
        if layout.cp > 1:
            whole = self.key_value_width(layout.tp) * layout.cp
            work += [Exchange("cp", whole / 2)] * 2
            work.append(Kernels(2 * whole, 8 * whole, launches=3))  # into the pack's order
        return work

    def pairs(self, length: int) -> float:
        """Of a query and a key that it sees, in a sequence's first `length` tokens."""
        past_window = max(0, length - self.window) if self.window else 0
        return (length**2 - past_window**2) / 2

    def flops(self, length: int) -> float:
        return self.pairs(length) * 2 * self.heads * (self.head_dim + self.value_dim)

    def cached_per_token(self, tp: int) -> int:
        """A layer with a window keeps every token too."""
        return 2 * max(1, self.key_heads // tp) * self.head_dim


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Attention):
    """Keys and values come from one latent. Of a head's `head_dim` features, the last `rotary_dim` turn."""

    query_latent: int | None
    latent: int
    rotary_dim: int
    value_head_dim: int
    interleaved: bool  # whether the features that turn together are neighbours
    norm_eps: float = 1e-6  # transformers ignores rms_norm_eps for the latents' norms

    @property
    def value_dim(self) -> int:
        return self.value_head_dim

    def fitted(self, layout: Layout) -> Self:
        latents = [self.latent + self.rotary_dim]
        if self.query_latent:
            latents.append(self.query_latent)
        if any(size % layout.tp for size in latents):
            raise UserError(
                f"tp={layout.tp} does not divide this model's attention latents. "
                f"tp can be {divisors(*latents)}."
            )
        heads = round_up(self.heads, layout.tp)
        return replace(self, heads=heads, key_heads=heads)

    def work(self, hidden: int, layout: Layout) -> Work:
        """Its two down projections each gather the input, and their results are gathered and scattered."""
        latents = (self.query_latent or 0) + self.latent
        return [
            *super().work(hidden, layout),
            *sequence_parallel(hidden),
            *[Exchange("tp", latents / 2)] * 4,
            norms(2, latents / 2 / layout.tp),
        ]

    def cached_per_token(self, tp: int) -> int:
        """Its one head is not split."""
        return self.latent + self.rotary_dim
