"""Gemma's layer, which norms a sublayer's output as well as its input, and the sublayers that only it has."""

from dataclasses import dataclass, replace
from typing import Self

from archspan.config.layout import Layout
from archspan.modeling.kinds.attention import Attention
from archspan.modeling.kinds.layer import Kernels, Layer, Saved, Work, norms, round_up
from archspan.modeling.kinds.mlp import MixtureOfExperts, Router


@dataclass(frozen=True, kw_only=True)
class PerLayerInput:
    """A short vector for each token and layer, from an embedding of its own and from the model's input."""

    width: int
    vocab_size: int


@dataclass(frozen=True, kw_only=True)
class SandwichLayer(Layer):
    is_scaled: bool = False  # by a number that is not trained
    own_input: PerLayerInput | None = None

    def saved(self, hidden: int, layout: Layout) -> list[Saved]:
        table = [*super().saved(hidden, layout), Saved(2 * hidden / layout.tp)]  # the sublayers' outputs
        if self.own_input:
            table.append(Saved((2 * hidden + 6 * self.own_input.width) / layout.tp))
        return table

    def work(self, hidden: int, layout: Layout) -> Work:
        """In the forward pass, an output's norm is part of the residual's kernel."""
        own = hidden / layout.tp
        work = [*super().work(hidden, layout), Kernels(0, 10 * own, launches=3)]
        if self.own_input:
            work += [norms(1, own), Kernels(3 * own, 3 * own, launches=3)]
        return work


@dataclass(frozen=True, kw_only=True)
class NormedValueAttention(Attention):
    """Values pass through a norm without a weight."""

    keys_as_values: bool = False  # one projection gives both, before their norms
    lends: bool = False  # its keys and values to later layers
    borrows_from: int | None = None  # the layer whose keys and values it uses, having none

    def fitted(self, layout: Layout) -> Self:
        """Alike whichever projections it has, so that a borrower has its lender's heads."""
        tp = layout.tp
        if tp % self.key_heads == 0 and self.heads % tp == 0 and self.key_heads * self.head_dim % tp == 0:
            return self
        key_heads = round_up(self.key_heads, tp)
        return replace(self, key_heads=key_heads, heads=key_heads * self.heads // self.key_heads)

    @property
    def projected_heads(self) -> int:
        if self.borrows_from is not None:
            return self.heads
        return self.heads + self.key_heads * (1 if self.keys_as_values else 2)

    def cached_per_token(self, tp: int) -> int:
        return super().cached_per_token(tp) if self.borrows_from is None else 0


@dataclass(frozen=True, kw_only=True)
class NormedRouter(Router):
    """Norms its own input, and scales each expert's weight by a trained number."""


@dataclass(frozen=True, kw_only=True)
class ExpertsBesideMlp(MixtureOfExperts):
    """The experts and the shared MLP each have their own norms, before and after."""

    def saved(self, hidden: int, layout: Layout) -> list[Saved]:
        return [*super().saved(hidden, layout), Saved(2 * hidden / layout.tp)]  # their outputs

    def work(self, hidden: int, layout: Layout) -> Work:
        return [*super().work(hidden, layout), norms(4, hidden / layout.tp)]
