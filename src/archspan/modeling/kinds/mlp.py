"""A gated MLP, or a mixture of them."""

from dataclasses import dataclass, replace
from typing import Self

from archspan.config.layout import Layout
from archspan.errors import UserError
from archspan.modeling.kinds.attention import divisors
from archspan.modeling.kinds.layer import (
    Exchange,
    Kernels,
    Saved,
    Sublayer,
    Work,
    round_up,
    sequence_parallel,
)

IMBALANCE = 1.25  # routed tokens on the busiest expert-parallel rank, over the mean


@dataclass(frozen=True, kw_only=True)
class Mlp(Sublayer):
    width: int

    def fitted(self, layout: Layout) -> Self:
        return replace(self, width=round_up(self.width, layout.tp))

    def saved(self, hidden: int, layout: Layout) -> list[Saved]:
        return [
            Saved(hidden, "norm", "linear_fc1"),  # the input, gathered
            Saved(2 * self.width / layout.tp),  # gate and up
            Saved(self.width / layout.tp, "activation", "linear_fc2"),
        ]

    def work(self, hidden: int, layout: Layout) -> Work:
        width = self.width / layout.tp
        return [*sequence_parallel(hidden), Kernels(3 * width, 5 * width, part="activation")]


@dataclass(frozen=True, kw_only=True)
class Router:
    """The best experts of a softmax."""


@dataclass(frozen=True, kw_only=True)
class SigmoidRouter(Router):
    """Sigmoid scores, chosen with a bias and within the best groups."""

    normalize: bool = True


@dataclass(frozen=True, kw_only=True)
class MixtureOfExperts(Sublayer):
    experts: int
    chosen: int
    width: int
    shared: Mlp | None = None  # which every token passes through
    router: Router = Router()

    def fitted(self, layout: Layout) -> Self:
        if self.experts % layout.ep:
            raise UserError(
                f"ep={layout.ep} does not divide {self.experts} experts. ep can be {divisors(self.experts)}."
            )
        shared = self.shared.fitted(layout) if self.shared else None
        return replace(self, width=round_up(self.width, layout.etp), shared=shared)

    def routed(self, layout: Layout) -> float:
        """Rows that reach a rank's experts for each token of its context-parallel rank, if routing is even."""
        return self.chosen / layout.tp * layout.etp

    def saved(self, hidden: int, layout: Layout) -> list[Saved]:
        routed = self.routed(layout)
        if layout.ep > 1:
            routed *= IMBALANCE
        return [
            Saved(hidden / layout.tp),  # the router's input
            Saved(routed * hidden, input_of="experts.linear_fc1"),
            Saved(routed * 2 * self.width / layout.etp),  # gate and up
            Saved(routed * self.width / layout.etp, "activation", "experts.linear_fc2"),
            *(self.shared.saved(hidden, layout) if self.shared else ()),
        ]

    def work(self, hidden: int, layout: Layout) -> Work:
        own, copies = hidden / layout.tp, self.routed(layout) * hidden
        width = self.routed(layout) * self.width / layout.etp
        work: Work = [
            Kernels(3 * own, 9 * own, launches=14),  # the router, in float32, and the sorting
            Kernels(
                3 * copies + own, 3 * copies + own, launches=2
            ),  # copied to the experts, and summed again
            Kernels(3 * width, 8 * width, launches=2, part="activation"),
        ]
        if layout.ep * layout.etp > 1:
            work += [Exchange("experts", size, is_all_to_all=True) for size in (copies, copies, 0)]
            work.append(Kernels(4 * copies, 4 * copies, launches=13))  # sorted again where they arrive
        if self.shared:
            work += [*self.shared.work(hidden, layout), Kernels(5 * own, 8 * own, launches=4)]
        return work
