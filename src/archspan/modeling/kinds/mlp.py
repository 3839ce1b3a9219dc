"""A gated MLP, or a mixture of them."""

from dataclasses import dataclass, replace
from typing import Self

from archspan.config.layout import Layout
from archspan.errors import UserError
from archspan.modeling.kinds.attention import divisors
from archspan.modeling.kinds.layer import Saved, Sublayer, round_up

IMBALANCE = 1.25  # routed tokens on the busiest expert-parallel rank, over the mean


@dataclass(frozen=True, kw_only=True)
class Mlp(Sublayer):
    width: int

    def fitted(self, layout: Layout) -> Self:
        return replace(self, width=round_up(self.width, layout.tp))

    def saved(self, hidden: int, layout: Layout) -> list[Saved]:
        return [
            Saved(hidden, "norm"),  # the input, gathered
            Saved(2 * self.width / layout.tp),  # gate and up
            Saved(self.width / layout.tp, "activation"),
        ]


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

    def saved(self, hidden: int, layout: Layout) -> list[Saved]:
        routed = self.chosen / layout.tp * layout.etp
        if layout.ep > 1:
            routed *= IMBALANCE
        return [
            Saved(hidden / layout.tp),  # the router's input
            Saved(routed * hidden),  # the experts' input
            Saved(routed * 2 * self.width / layout.etp),  # gate and up
            Saved(routed * self.width / layout.etp, "activation"),
            *(self.shared.saved(hidden, layout) if self.shared else ()),
        ]
