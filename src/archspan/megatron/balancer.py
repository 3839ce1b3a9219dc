"""The routers' losses, bias update and metrics, each over a whole update. docs/experts.md has the formulas.

A token of a layer is on one rank only, so every total is a sum over all ranks.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from archspan.batch.pack import Pack
from archspan.config.balancing import Balancing
from archspan.device import current_device, to_device
from archspan.megatron import compat
from archspan.megatron.routed_tokens import RoutedTokens


class Routing(NamedTuple):
    """What one router did with one micro-batch."""

    layer: int  # among those with experts
    tokens: RoutedTokens
    logits: Tensor  # [tokens, experts]
    own: Tensor  # [tokens, chosen]: what it would choose
    choices: Tensor  # what is used
    is_replayed: Tensor | None  # [tokens]


class _WithLoss(torch.autograd.Function):
    """Adds a term to the loss from any pipeline stage."""

    @staticmethod
    def forward(ctx: Any, carrier: Tensor, loss: Tensor) -> Tensor:
        return carrier

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient.new_ones((), dtype=torch.float32)


class Balancer:
    """Serves one update. With an `aux_coeff`, a pass that only counts comes first."""

    def __init__(
        self,
        settings: Balancing,
        config: compat.TransformerConfig,
        layers: int,
        packs: Sequence[Pack],
        dp: ProcessGroup,
        tp_cp: ProcessGroup,
    ) -> None:
        device = current_device()
        self.settings, self.layers, self.tp_cp = settings, layers, tp_cp
        self.experts, self.chosen = config.num_moe_experts, config.moe_router_topk
        self.is_sigmoid = config.moe_router_score_function == "sigmoid"
        lengths = [len(places) for pack in packs for places in pack.places]
        totals = to_device(torch.tensor([sum(lengths), len(lengths)]), device)
        dist.all_reduce(totals, group=dp)
        self.total_tokens, self.total_episodes = totals.clamp(min=1)

        self.is_counting = bool(settings.aux_coeff)
        # Tokens that give an expert one of their best scores, and tokens that it gets.
        self.favoured = torch.zeros(layers, self.experts, dtype=torch.int64, device=device)
        self.load = torch.zeros_like(self.favoured)
        coeffs = {
            "moe_aux_loss": settings.aux_coeff,
            "moe_seq_aux_loss": settings.seq_aux_coeff,
            "moe_z_loss": settings.z_coeff,
        }
        self.coeffs = {name: coeff for name, coeff in coeffs.items() if coeff}
        self.sums = {
            name: torch.zeros((), dtype=torch.float64, device=device)
            for name in ("replayed", "differing", *self.coeffs)
        }
        self.recorded: set[tuple[int, int]] = set()

    def end_counting(self) -> None:
        dist.all_reduce(self.favoured)
        self.is_counting = False

    def observe(self, routing: Routing, weights: Tensor) -> Tensor:
        """Gives the experts' weights back, with the losses attached."""
        if self.is_counting:
            _count(self.favoured[routing.layer], self._best(routing.logits), routing.tokens.repeats)
            return weights
        losses = self._losses(routing) if self.coeffs else {}
        # A recomputed layer comes twice.
        if (visit := (id(routing.tokens.pack), routing.layer)) not in self.recorded:
            self.recorded.add(visit)
            self._record(routing, losses)
        if not losses:
            return weights
        return _WithLoss.apply(weights, sum(self.coeffs[name] * loss for name, loss in losses.items()))

    def _best(self, logits: Tensor) -> Tensor:
        """As in Megatron, the losses see no bias, no groups and no replay."""
        return logits.detach().topk(self.chosen).indices

    def _losses(self, routing: Routing) -> dict[str, Tensor]:
        """This rank's tokens' share of each."""
        logits, tokens = routing.logits.float(), routing.tokens
        share = tokens.repeats / self.total_tokens
        losses = {}
        if self.settings.z_coeff:
            losses["moe_z_loss"] = share @ logits.logsumexp(1).square()
        if self.settings.aux_coeff:
            fractions = self.favoured[routing.layer] / (self.chosen * self.total_tokens)
            losses["moe_aux_loss"] = self.experts * share @ self._probs(logits) @ fractions
        if self.settings.seq_aux_coeff:
            is_best = torch.zeros_like(logits).scatter_(1, self._best(logits), 1)
            fractions = tokens.shares @ is_best / self.chosen
            dist.all_reduce(fractions, group=self.tp_cp)
            matched = (fractions * (tokens.shares @ self._probs(logits))).sum()
            losses["moe_seq_aux_loss"] = self.experts * matched / self.total_episodes
        return losses

    def _probs(self, logits: Tensor) -> Tensor:
        if not self.is_sigmoid:
            return logits.softmax(1)
        scores = logits.sigmoid()
        return scores / (scores.sum(1, keepdim=True) + 1e-20)

    @torch.no_grad()
    def _record(self, routing: Routing, losses: dict[str, Tensor]) -> None:
        repeats = routing.tokens.repeats
        _count(self.load[routing.layer], routing.choices, repeats)
        for name, loss in losses.items():
            self.sums[name] += loss
        if routing.is_replayed is not None:
            is_own = (routing.choices.unsqueeze(2) == routing.own.unsqueeze(1)).any(2)
            self.sums["replayed"] += (repeats * routing.is_replayed).sum()
            self.sums["differing"] += (repeats * ~is_own.all(1)).sum()

    def finish(self, is_replaying: bool) -> dict[str, float]:
        """The update's metrics, on every rank. This waits for the device."""
        totals = torch.stack(list(self.sums.values()))
        dist.all_reduce(totals)
        dist.all_reduce(self.load)
        sums = dict(zip(self.sums, totals.tolist(), strict=True))
        tokens = int(self.total_tokens)
        metrics = {name: sums[name] / self.layers for name in self.coeffs}
        busiest = int(self.load.amax(1).sum()) / self.layers
        metrics["moe_max_load"] = busiest * self.experts / (self.chosen * tokens)
        if is_replaying:
            metrics["routes_replayed"] = sums["replayed"] / (self.layers * tokens)
            metrics["routes_differing"] = sums["differing"] / max(1, sums["replayed"])
        return metrics

    def bias_change(self, layer: int) -> Tensor:
        """Up for an expert with less than the mean load, and down for one with more. Call `finish` first."""
        load = self.load[layer]
        return self.settings.bias_rate * (load.sum() - self.experts * load).sign()


def _count(counts: Tensor, choices: Tensor, repeats: Tensor) -> None:
    counts.scatter_add_(0, choices.flatten(), repeats.unsqueeze(1).expand_as(choices).flatten())
