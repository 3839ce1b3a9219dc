"""Softmax attention: full, windowed or latent."""

import math
from dataclasses import dataclass, replace
from typing import Self

from archspan.config.layout import Layout
from archspan.errors import UserError, some
from archspan.modeling.kinds.layer import Mixer, Saved, round_up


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

    def saved(self, hidden: int, layout: Layout) -> list[Saved]:
        key_value = self.key_heads * (self.head_dim + self.value_dim) / layout.tp
        qkv = self.heads * self.head_dim / layout.tp + key_value
        table = [
            Saved(hidden, "norm"),  # the input, gathered
            Saved(qkv),  # the projection
            Saved(qkv, "rope"),  # the rotated query, key and value
            Saved(self.heads * self.value_dim / layout.tp),  # the output
        ]
        if layout.cp > 1:
            table.append(Saved(key_value * layout.cp))  # all ranks' keys and values
        return table

    def flops(self, length: int) -> float:
        past_window = max(0, length - self.window) if self.window else 0
        pairs = (length**2 - past_window**2) / 2
        return pairs * 2 * self.heads * (self.head_dim + self.value_dim)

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

    def cached_per_token(self, tp: int) -> int:
        """Its one head is not split."""
        return self.latent + self.rotary_dim
