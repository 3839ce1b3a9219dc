"""How a token chooses its experts."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from archspan.megatron import compat
from archspan.megatron.balancer import Balancer, Routing
from archspan.megatron.builders import Builder, Site, builder
from archspan.megatron.routed_tokens import RoutedTokens
from archspan.megatron.view import PackView
from archspan.modeling.kinds import mlp as kinds


class Router(compat.TopKRouter):
    """Chooses and weighs in two steps, so that the sampler's choice can take the place of its own."""

    def __init__(self, *args: Any, expert_layer: int, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.expert_layer = expert_layer  # its index among the model's layers with experts
        self.balancer: Balancer | None = None  # set for the length of an update
        self.frozen_expert_bias = True  # to Megatron, which would update it even if the step is skipped

    def forward(self, hidden: Tensor, view: PackView) -> tuple[Tensor, Tensor]:
        """Each token's experts and their weights, as [tokens, chosen]."""
        tokens = view.shared("routed tokens", partial(RoutedTokens, view, self.tp_group))
        logits = self.gating(hidden).flatten(0, -2)
        with torch.no_grad():
            choices = own = self.choose(logits)
        is_replayed = None
        if view.pack.routes is not None:
            replayed, is_replayed = tokens.replayed(self.expert_layer)
            choices = torch.where(is_replayed.unsqueeze(1), replayed, own)
        weights = self.weigh(logits, choices)
        if self.balancer is not None:
            routing = Routing(self.expert_layer, tokens, logits, own, choices, is_replayed)
            weights = self.balancer.observe(routing, weights)
        return choices, weights

    def choose(self, logits: Tensor) -> Tensor:
        return self._top_k(logits, None)[1]

    def weigh(self, logits: Tensor, choices: Tensor) -> Tensor:
        return self._top_k(logits, choices)[0]

    def _top_k(self, logits: Tensor, choices: Tensor | None) -> tuple[Tensor, Tensor]:
        config = self.config
        return compat.topk_routing_with_score_function(
            logits,
            self.topk,
            use_pre_softmax=config.moe_router_pre_softmax,
            num_groups=config.moe_router_num_groups,
            group_topk=config.moe_router_group_topk,
            scaling_factor=config.moe_router_topk_scaling_factor,
            score_function=self.score_function,
            expert_bias=self.expert_bias,
            precomputed_indices=choices,
            dense_output=True,
        )


class SigmoidRouter(Router):
    """DeepSeek-V3's choice of experts.

    Megatron ranks a group by its best `top_k / groups` experts and always normalises the weights. The
    published models rank it by its best two, and may not normalise.
    """

    def __init__(self, *args: Any, normalize: bool, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.normalize = normalize

    def choose(self, logits: Tensor) -> Tensor:
        scores = logits.float().sigmoid() + self.expert_bias
        if self.config.moe_router_group_topk != self.config.moe_router_num_groups:
            scores = self._within_best_groups(scores)
        return scores.topk(self.topk).indices

    def weigh(self, logits: Tensor, choices: Tensor) -> Tensor:
        weights = logits.gather(1, choices).float().sigmoid()
        if self.normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return weights * self.config.moe_router_topk_scaling_factor

    def _within_best_groups(self, scores: Tensor) -> Tensor:
        by_group = scores.unflatten(1, (self.config.moe_router_num_groups, -1))
        group_scores = by_group.topk(2).values.sum(-1)
        best_groups = group_scores.topk(self.config.moe_router_group_topk).indices
        is_excluded = torch.ones_like(group_scores, dtype=torch.bool).scatter_(1, best_groups, False)
        return by_group.masked_fill(is_excluded.unsqueeze(-1), -torch.inf).flatten(1)


@builder.register(kinds.Router)
def _softmax(kind: kinds.Router, site: Site) -> Builder:
    return Router


@builder.register(kinds.SigmoidRouter)
def _sigmoid(kind: kinds.SigmoidRouter, site: Site) -> Builder:
    return partial(SigmoidRouter, normalize=kind.normalize)
