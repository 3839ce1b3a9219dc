"""A layer: a mixer and an MLP, each behind a norm and around a residual."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from archspan.config.layout import Layout


class Saved(NamedTuple):
    """A tensor that a rank keeps for the backward pass."""

    elements: float  # for each token of its context-parallel rank
    part: str | None = None  # the cheap part whose recomputation drops it
    input_of: str | None = None  # the projection, if only its weight's gradient needs this
    is_lent: bool = False  # to later layers, so it stays even if its own is recomputed


class Kernels(NamedTuple):
    """Work that is bound by memory: the elements read and written, for each token of a context-parallel rank."""

    forward: float
    backward: float
    launches: float = 1  # in each direction, roughly
    part: str | None = None  # the cheap part whose recomputation runs the forward again


class Exchange(NamedTuple):
    """A collective of the forward pass. The backward pass has one of the same size."""

    among: Literal["tp", "cp", "experts"]
    elements: float  # the larger of its input and output, for each token of a context-parallel rank
    is_all_to_all: bool = False
    part: str | None = None


Work = list[Kernels | Exchange]


def norms(count: int, elements: float, part: str | None = None) -> Kernels:
    """Each reads and writes once. Backward, the input's and the weight's gradient each read two tensors."""
    return Kernels(2 * count * elements, 5 * count * elements, 2.5 * count, part)


def sequence_parallel(hidden: int) -> Work:
    """Around a sublayer whose weights the tensor-parallel ranks divide: a gather and a reduce-scatter."""
    return [Exchange("tp", hidden, part="norm"), Exchange("tp", hidden)]


@dataclass(frozen=True, kw_only=True)
class Sublayer:
    def fitted(self, layout: Layout) -> Self:
        """With the sizes that this layout pads it to. Raises `UserError`, with sizes that work, if none fit."""
        return self

    def saved(self, hidden: int, layout: Layout) -> list[Saved]:
        """From its normed input on."""
        raise NotImplementedError

    def work(self, hidden: int, layout: Layout) -> Work:
        """All that it does beside its projections and a mixer's `flops`."""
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

    def work(self, hidden: int, layout: Layout) -> Work:
        own = hidden / layout.tp
        return [
            norms(2, own, "norm"),
            Kernels(6 * own, 6 * own, launches=2),  # the residuals
            *self.mixer.fitted(layout).work(hidden, layout),
            *self.mlp.fitted(layout).work(hidden, layout),
        ]


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
