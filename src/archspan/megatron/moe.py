"""The router and the experts inside Megatron's MoE layer."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from archspan.device import current_device, has_grouped_product
from archspan.megatron import core
from archspan.megatron.layers import gated


class SigmoidRouter(core.TopKRouter):
    """DeepSeek-V3's choice of experts.

    Megatron ranks a group by its best `top_k / groups` experts and always normalises the weights. The
    published models rank it by its best two, and may not normalise. The bias stays as it was loaded.
    """

    def __init__(self, *args: Any, normalize: bool, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.normalize = normalize
        self.frozen_expert_bias = True

    def routing(self, logits: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        config = self.config
        if self.is_aux_loss_enabled():  # attaches the loss that was asked for to the logits' gradient
            attached, _ = super().routing(logits, *args, **kwargs)
            logits = logits + 0 * attached.view_as(logits)
        scores = logits.flatten(0, -2).float().sigmoid()
        groups = (scores.detach() + self.expert_bias).unflatten(1, (config.moe_router_num_groups, -1))
        best = groups.topk(2).values.sum(-1).topk(config.moe_router_group_topk).indices
        closed = torch.ones_like(groups[..., 0], dtype=torch.bool).scatter_(1, best, False)
        chosen = groups.masked_fill(closed.unsqueeze(-1), -torch.inf).flatten(1).topk(self.topk).indices
        routed = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, chosen, True)
        weights = scores * routed
        if self.normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return weights * config.moe_router_topk_scaling_factor, routed


class StackedLinear(nn.Module):
    """One matrix for each of this rank's experts, split across the expert-tensor ranks along `dim`."""

    def __init__(self, shape: tuple[int, int, int], dim: int, stride: int, config: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=current_device()))
        core.tensor_parallel.set_tensor_model_parallel_attributes(self.weight, True, dim, stride)
        # False tells Megatron to reduce the gradient over the experts' own data-parallel group.
        vars(self.weight)["allreduce"] = (
            config.expert_model_parallel_size == 1
            and config.expert_tensor_parallel_size == config.tensor_model_parallel_size
        )

    def forward(self, tokens: Tensor, counts: Tensor) -> Tensor:
        if len(tokens) and has_grouped_product(self.weight):
            ends = counts.to(tokens.device).cumsum(0, dtype=torch.int32)
            return functional.grouped_mm(tokens, self.weight.mT, offs=ends)
        parts = zip(tokens.split(counts.tolist()), self.weight.unbind(), strict=True)
        return torch.cat([functional.linear(part, weight) for part, weight in parts])


class GroupedExperts(nn.Module):
    """Takes tokens sorted by expert. Megatron's dispatcher does all the communication."""

    def __init__(self, experts: int, config: Any, *, pg_collection: Any, name: str | None = None) -> None:
        super().__init__()
        width = config.moe_ffn_hidden_size // pg_collection.expt_tp.size()
        self.activation = config.activation_func
        self.linear_fc1 = StackedLinear((experts, 2 * width, config.hidden_size), 1, 2, config)
        self.linear_fc2 = StackedLinear((experts, config.hidden_size, width), 2, 1, config)

    def forward(self, tokens: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        weighted = (gated(self.linear_fc1(tokens, counts), self.activation) * weights.unsqueeze(-1)).to(
            tokens.dtype
        )
        return self.linear_fc2(weighted, counts), None
