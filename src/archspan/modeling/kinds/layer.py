"""A layer: a mixer and an MLP, each behind a norm and around a residual."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from archspan.config.layout import Layout


class Saved(NamedTuple):
    """A tensor that a rank keeps for the backward pass."""

    elements: float  # for each token of its context-parallel rank
    part: str | None = None  # the cheap part whose recomputation drops it


@dataclass(frozen=True, kw_only=True)
class Sublayer:
    def fitted(self, layout: Layout) -> Self:
        """With the sizes that this layout pads it to. Raises `UserError`, with sizes that work, if none fit."""
        return self

    def saved(self, hidden: int, layout: Layout) -> list[Saved]:
        """From its normed input on."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Mixer(Sublayer):
    """Carries information between tokens."""

    def flops(self, length: int) -> float:
        """For a sequence's first `length` tokens, without the projections."""
        raise NotImplementedError

    def cached_per_token(self, tp: int) -> int:
        """Elements that a rank of the sampler keeps."""
        return 0

    def state_bytes(self, tp: int) -> int:
        """What a rank of the sampler keeps for each sequence, whatever its length."""
        return 0


@dataclass(frozen=True, kw_only=True)
class Layer:
    mixer: Mixer
    mlp: Sublayer
    needs_layer: int | None = None  # an earlier one whose results it reuses, and which its stage must hold

    def saved(self, hidden: int, layout: Layout) -> list[Saved]:
        residuals = Saved(2 * hidden / layout.tp)
        sublayers = (self.mixer.fitted(layout), self.mlp.fitted(layout))
        return [residuals, *(saved for sublayer in sublayers for saved in sublayer.saved(hidden, layout))]


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
