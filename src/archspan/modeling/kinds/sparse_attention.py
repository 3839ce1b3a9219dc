"""Latent attention to the few keys that an indexer chooses for each query."""

from dataclasses import dataclass
from typing import Self

from archspan.config.layout import Layout
from archspan.errors import UserError
from archspan.modeling.kinds.attention import LatentAttention, divisors
from archspan.modeling.kinds.layer import Exchange, Kernels, Saved, Work


@dataclass(frozen=True, kw_only=True)
class Indexer:
    heads: int
    head_dim: int
    interleaved: bool  # whether the features that turn together are neighbours
    norm_eps: float


@dataclass(frozen=True, kw_only=True)
class SparseAttention(LatentAttention):
    chosen: int  # keys for each query
    indexer: Indexer | None  # without one, it reuses an earlier layer's choice
    choice_of: int | None = None  # the layer that chooses, if several use that choice

    def fitted(self, layout: Layout) -> Self:
        if self.latent % layout.tp:
            raise UserError(
                f"tp={layout.tp} does not divide this model's attention latents. "
                f"tp can be {divisors(self.latent, self.rotary_dim, self.query_latent or 0)}."
            )
        return super().fitted(layout)

    def saved(self, hidden: int, layout: Layout) -> list[Saved]:
        """In a pack with a sequence longer than `chosen`. Others keep less."""
        heads, width = self.heads / layout.tp, self.latent + self.rotary_dim
        table = [
            Saved(hidden / layout.tp, "norm"),  # the input
            Saved((self.query_latent or 0) + width),  # the latents, gathered
            Saved(heads * self.head_dim),  # the query
            Saved(heads * self.latent),  # in the latent's space
            Saved(heads * width),  # and with its rotated part
            Saved(width * layout.cp),  # all ranks' normed latents
            Saved(heads * self.latent * min(2, layout.tp)),  # the output, by token and by head
            Saved(heads * self.value_dim),  # and out of the latent's space
        ]
        if self.indexer:
            # The choice, in int32.
            table.append(Saved(2 * self.chosen / layout.tp, is_lent=self.choice_of is not None))
        return table

    def work(self, hidden: int, layout: Layout) -> Work:
        """Queries and outputs are in the latent's space, and are traded between the tensor-parallel ranks."""
        heads, width = self.heads / layout.tp, self.latent + self.rotary_dim
        traded = heads * (width + self.latent)
        return [
            *super().work(hidden, layout),
            Exchange("tp", heads * width, is_all_to_all=True),
            Exchange("tp", heads * self.latent, is_all_to_all=True),
            Kernels(4 * traded, 6 * traded, launches=15),
        ]

    def flops(self, length: int) -> float:
        """As the model defines it, with expanded heads."""
        return super().flops(length) + self.indexing(length)

    def pairs(self, length: int) -> float:
        return (length**2 - max(0, length - self.chosen) ** 2) / 2

    def indexing(self, length: int) -> float:
        """The indexer's FLOPs. It need score nothing while all keys are chosen."""
        if not self.indexer or length <= self.chosen:
            return 0
        return (length**2 - self.chosen**2) * self.indexer.heads * self.indexer.head_dim

    def cached_per_token(self, tp: int) -> int:
        return super().cached_per_token(tp) + (self.indexer.head_dim if self.indexer else 0)
