"""Megatron's MoE layer: the experts, and how tokens reach them."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from archspan.device import current_device
from archspan.megatron import compat
from archspan.megatron.builders import Builder, Site, builder
from archspan.megatron.compat.overrides import SharedExpertMLP
from archspan.megatron.kinds.mlp import projections
from archspan.megatron.layers import MLP
from archspan.megatron.view import PackView
from archspan.modeling.kinds.mlp import MixtureOfExperts
from archspan.ops.activation import gated
from archspan.ops.experts import Groups, Sorting, grouped_linear

mappings = compat.tensor_parallel.mappings


class StackedLinear(nn.Module):
    """One matrix for each of this rank's experts, split across the expert-tensor ranks along `dim`."""

    bias: nn.Parameter  # set by the experts that have one

    def __init__(
        self, shape: tuple[int, int, int], config: compat.TransformerConfig, dim: int, stride: int
    ) -> None:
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

    def __init__(
        self,
        experts: int,
        config: compat.TransformerConfig,
        *,
        pg_collection: compat.ProcessGroupCollection,
        name: str | None = None,
    ) -> None:
        super().__init__()
        width = config.moe_ffn_hidden_size // pg_collection.expt_tp.size()
        self.activation = config.activation_func
        self.linear_fc1 = StackedLinear((experts, 2 * width, config.hidden_size), config, dim=1, stride=2)
        self.linear_fc2 = StackedLinear((experts, config.hidden_size, width), config, dim=2, stride=1)

    def forward(self, tokens: Tensor, weights: Tensor, groups: Groups) -> Tensor:
        return self.linear_fc2(gated(self.linear_fc1(tokens, groups), weights, self.activation), groups)


class SharedExperts(SharedExpertMLP, MLP):
    """Megatron's gate around our MLP."""


class MoELayer(compat.MoELayer):
    """Dispatches by itself. Megatron's dispatcher waits for the device three times a pass, and adds with atomics."""

    def __init__(self, *args: Any, pg_collection: compat.ProcessGroupCollection, **kwargs: Any) -> None:
        super().__init__(*args, pg_collection=pg_collection, **kwargs)
        self.expert_ranks = pg_collection.tp_ep  # in which the expert-tensor rank changes fastest

    def forward(self, hidden: Tensor, *, packed_seq_params: PackView, **_: object) -> tuple[Tensor, None]:
        out = self.through_experts(hidden, *self.router(hidden, packed_seq_params))
        if self.shared_experts is not None:
            out = out + self.shared_experts(hidden)
        return out, None

    def through_experts(self, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        choices, weights = self._with_every_shard(choices, weights)
        sorting = Sorting(choices, self.expert_ranks.size() * self.num_local_experts)
        tokens, weights = sorting.spread(hidden.squeeze(1)), sorting.arrange(weights)
        if self.expert_ranks.size() == 1:
            results = self.experts(tokens, weights, Groups(sorting.counts))
        else:
            results = self._across_ranks(tokens, weights, sorting.counts)
        return sorting.combine(results).unsqueeze(1)

    def _with_every_shard(self, choices: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """An expert that is split over ranks counts as one expert on each, since their outputs are summed too."""
        shards, local_experts = self.config.expert_tensor_parallel_size, self.num_local_experts
        if shards == 1:
            return choices, weights
        ep_rank, expert_index = choices // local_experts, choices % local_experts
        on_first_shard = ep_rank * (shards * local_experts) + expert_index
        on_each_shard = [on_first_shard + shard * local_experts for shard in range(shards)]
        return torch.cat(on_each_shard, dim=1), weights.repeat(1, shards)

    def _across_ranks(self, tokens: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        """Send tokens to their experts' ranks, and get the results back. `counts` is by rank and expert."""
        group, local_experts = self.expert_ranks, self.num_local_experts
        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts, group=group)
        # The layer's one wait for the device.
        sent, received = torch.stack([counts, arriving]).view(2, -1, local_experts).cpu()
        send_splits, receive_splits = sent.sum(1).tolist(), received.sum(1).tolist()
        tokens = mappings.all_to_all(group, tokens, receive_splits, send_splits)
        weights = mappings.all_to_all(group, weights, receive_splits, send_splits)

        # They arrive by rank and then by expert, and are needed by expert.
        expert_indices = torch.repeat_interleave(arriving, output_size=sum(receive_splits)) % local_experts
        by_expert = Sorting(expert_indices.unsqueeze(1), local_experts)
        groups = Groups(by_expert.counts, received.sum(0).tolist())
        results = self.experts(by_expert.spread(tokens), by_expert.arrange(weights), groups)
        return mappings.all_to_all(group, by_expert.combine(results), send_splits, receive_splits)


def mixture_builder(
    kind: MixtureOfExperts, site: Site, module: type[MoELayer] = MoELayer, experts: Builder = GroupedExperts
) -> Builder:
    submodules = compat.MoESubmodules(
        experts=experts,
        shared_experts=partial(SharedExperts, submodules=projections(site)),
        router=partial(builder(kind.router, site), expert_layer=sum(site.blueprint.sparse[: site.layer])),
    )
    return partial(module, submodules=submodules)


builder.register(MixtureOfExperts, mixture_builder)
