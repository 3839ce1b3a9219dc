"""How a token chooses its experts."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from archspan.megatron import compat
from archspan.megatron.builders import Builder, Site, builder
from archspan.modeling.kinds import mlp as kinds


class SigmoidRouter(compat.TopKRouter):
    """DeepSeek-V3's choice of experts.

    Megatron ranks a group by its best `top_k / groups` experts and always normalises the weights. The
    published models rank it by its best two, and may not normalise. The bias stays as it was loaded.
    """

    def __init__(self, *args: Any, normalize: bool, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.normalize = normalize
        self.frozen_expert_bias = True

    def routing(self, logits: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self.is_aux_loss_enabled():  # attaches the loss that was asked for to the logits' gradient
            attached, _ = super().routing(logits, *args, **kwargs)
            logits = logits + 0 * attached.view_as(logits)
        scores = logits.flatten(0, -2).float().sigmoid()
        routed = self._choose(scores.detach() + self.expert_bias)
        weights = scores * routed
        if self.normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return weights * self.config.moe_router_topk_scaling_factor, routed

    def _choose(self, scores: Tensor) -> Tensor:
        """[tokens, experts]: whether an expert is among the token's best, within its best groups."""
        if self.config.moe_router_group_topk != self.config.moe_router_num_groups:
            scores = self._within_best_groups(scores)
        chosen = scores.topk(self.topk).indices
        return torch.zeros_like(scores, dtype=torch.bool).scatter_(1, chosen, True)

    def _within_best_groups(self, scores: Tensor) -> Tensor:
        by_group = scores.unflatten(1, (self.config.moe_router_num_groups, -1))
        group_scores = by_group.topk(2).values.sum(-1)
        best_groups = group_scores.topk(self.config.moe_router_group_topk).indices
        is_excluded = torch.ones_like(group_scores, dtype=torch.bool).scatter_(1, best_groups, False)
        return by_group.masked_fill(is_excluded.unsqueeze(-1), -torch.inf).flatten(1)


@builder.register(kinds.Router)
def _softmax(kind: kinds.Router, site: Site) -> Builder:
    return compat.TopKRouter


@builder.register(kinds.SigmoidRouter)
def _sigmoid(kind: kinds.SigmoidRouter, site: Site) -> Builder:
    return partial(SigmoidRouter, normalize=kind.normalize)
