"""GPT-OSS's attention, router and experts. Beside the plain kinds, they keep nothing of note."""

from dataclasses import dataclass

from archspan.config.layout import Layout
from archspan.modeling.kinds.attention import Attention
from archspan.modeling.kinds.layer import Kernels, Work
from archspan.modeling.kinds.mlp import MixtureOfExperts, Router


@dataclass(frozen=True, kw_only=True)
class SinkAttention(Attention):
    """Each head has a learned score that takes a share of its softmax, and brings no value."""

    def work(self, hidden: int, layout: Layout) -> Work:
        width = self.output_width(layout.tp)
        return [*super().work(hidden, layout), Kernels(2 * width, 2 * width, launches=2)]


@dataclass(frozen=True, kw_only=True)
class BiasedRouter(Router):
    """Its logits have a bias, which is trained."""


@dataclass(frozen=True, kw_only=True)
class ClampedExperts(MixtureOfExperts):
    """Both projections have biases, and gate and up are clamped."""

    alpha: float  # the gate's factor inside its sigmoid
    limit: float

    def work(self, hidden: int, layout: Layout) -> Work:
        outputs = self.routed(layout) * (hidden + 2 * self.width / layout.etp)
        return [*super().work(hidden, layout), Kernels(outputs, 2 * outputs, launches=8)]  # the biases
