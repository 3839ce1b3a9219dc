"""Megatron's MoE layer: its routers, the experts, and how tokens reach them."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from archspan.device import current_device
from archspan.megatron import compat
from archspan.megatron.layers import MLP
from archspan.ops.activation import gated
from archspan.ops.experts import Groups, Sorting, grouped_linear

mappings = compat.tensor_parallel.mappings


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
        compat.tensor_parallel.set_tensor_model_parallel_attributes(self.weight, True, dim, stride)
        # False tells Megatron to reduce the gradient over the experts' own data-parallel group.
        vars(self.weight)["allreduce"] = (
            config.expert_model_parallel_size == 1
            and config.expert_tensor_parallel_size == config.tensor_model_parallel_size
        )

    def forward(self, tokens: Tensor, groups: Groups) -> Tensor:
        return grouped_linear(tokens, self.weight, groups)


class GroupedExperts(nn.Module):
    """Takes tokens sorted by expert."""

    def __init__(self, experts: int, config: Any, *, pg_collection: Any, name: str | None = None) -> None:
        super().__init__()
        width = config.moe_ffn_hidden_size // pg_collection.expt_tp.size()
        self.activation = config.activation_func
        self.linear_fc1 = StackedLinear((experts, 2 * width, config.hidden_size), 1, 2, config)
        self.linear_fc2 = StackedLinear((experts, config.hidden_size, width), 2, 1, config)

    def forward(self, tokens: Tensor, weights: Tensor, groups: Groups) -> Tensor:
        return self.linear_fc2(gated(self.linear_fc1(tokens, groups), weights, self.activation), groups)


class SharedExperts(compat.SharedExpertMLP, MLP):
    """Megatron's gate around our MLP."""

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        # Megatron copies the config, and each copy of the activation would be compiled and checked anew.
        self.config.activation_func = config.activation_func


class MoELayer(compat.MoELayer):
    """Dispatches by itself. Megatron's dispatcher waits for the device three times a pass, and adds with atomics."""

    def __init__(self, *args: Any, pg_collection: Any, **kwargs: Any) -> None:
        super().__init__(*args, pg_collection=pg_collection, **kwargs)
        self.expert_ranks = pg_collection.tp_ep  # in which the expert-tensor rank changes fastest

    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        probs, routed = self.router(hidden)
        choices = routed.float().topk(self.router.topk).indices
        choices, weights = self._with_every_shard(choices, probs.gather(1, choices))
        sorting = Sorting(choices, self.expert_ranks.size() * self.num_local_experts)
        tokens, weights = sorting.spread(hidden.squeeze(1)), sorting.arrange(weights)
        if self.expert_ranks.size() == 1:
            results = self.experts(tokens, weights, Groups(sorting.counts))
        else:
            results = self._across_ranks(tokens, weights, sorting.counts)
        out = sorting.combine(results).unsqueeze(1)
        return (out if self.shared_experts is None else out + self.shared_experts(hidden)), None

    def _with_every_shard(self, choices: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """An expert that is split over ranks counts as one expert on each, since their outputs are summed too."""
        shards, local = self.config.expert_tensor_parallel_size, self.num_local_experts
        if shards == 1:
            return choices, weights
        on_first = choices // local * shards * local + choices % local
        return torch.cat([on_first + shard * local for shard in range(shards)], dim=1), weights.repeat(
            1, shards
        )

    def _across_ranks(self, tokens: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        group, local = self.expert_ranks, self.num_local_experts
        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts, group=group)
        on_host = (
            torch.stack([counts, arriving]).view(2, -1, local).cpu()
        )  # the layer's one wait for the device
        sent, received = on_host.sum(2).tolist()
        tokens, weights = (mappings.all_to_all(group, rows, received, sent) for rows in (tokens, weights))

        # They arrive by rank and then by expert, and are needed by expert.
        sender_and_expert = torch.repeat_interleave(arriving, output_size=sum(received))
        by_expert = Sorting((sender_and_expert % local).unsqueeze(1), local)
        groups = Groups(by_expert.counts, on_host[1].sum(0).tolist())
        results = self.experts(by_expert.spread(tokens), by_expert.arrange(weights), groups)
        return mappings.all_to_all(group, by_expert.combine(results), sent, received)
