"""Gated MLPs and experts."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from archspan.bridge.lora import factor_name
from archspan.ops.activation import gated
from archspan.ops.experts import Groups, Sorting, aligned_rank, grouped_linear
from archspan.rollout.sampler.projection import Builder, Part, Projection
from archspan.types import HfModule


def activation_of(module: HfModule) -> Callable[[Tensor], Tensor]:
    """As a function where we can, since each layer's own module would be compiled apart."""
    return nn.functional.silu if type(module.act_fn).__name__ in ("SiLU", "SiLUActivation") else module.act_fn


class Mlp(nn.Module):
    def __init__(self, builder: Builder, module: HfModule) -> None:
        super().__init__()
        own = builder.parallel.share(module.down_proj.in_features)
        self.gate_up = Projection(builder, [Part(module.gate_proj, own), Part(module.up_proj, own)])
        self.down = Projection(builder, [Part(module.down_proj)], own)
        self.activation = activation_of(module)

    def forward(self, hidden: Tensor, residual: Tensor | None = None) -> Tensor:
        rows = hidden.flatten(0, -2)  # as a shared expert, it is given transformers' batch axis
        return self.down(gated(self.gate_up(rows), None, self.activation), residual).view_as(hidden)


class StackedProjection(nn.Module):
    """This rank's block of each expert's matrix.

    An adapter's B lies beside the matrix as further columns, so that one matmul adds the change before it rounds.
    """

    def __init__(
        self,
        builder: Builder,
        stack: Tensor,
        matrices: Callable[[Tensor], Tensor],
        own_rows: Callable[[Tensor], Tensor],
        columns: range,
    ) -> None:
        """`matrices` views the stack as [experts, outputs, inputs], and `own_rows` takes our outputs from such."""
        super().__init__()
        weights, name = builder.weights, builder.names[stack]
        lora = builder.lora if name in builder.adapted else None
        experts, outputs, inputs = matrices(stack).shape
        rows, width = own_rows(matrices(stack)).shape[1], len(columns)
        padded_rank = aligned_rank(lora.rank) if lora else 0
        self.weight = weights.new((experts, rows, width + padded_rank), stack.dtype)
        self.lora_a: Tensor | None = None

        def load(whole: Tensor) -> None:
            self.weight[..., :width] = own_rows(matrices(whole)[..., columns.start : columns.stop])

        weights.expect(name, stack, load)
        if lora is None:
            return
        rank, self.lora_scale = lora.rank, lora.scale
        lora_a = self.lora_a = weights.new((experts, padded_rank, width), stack.dtype)

        def load_a(factor: Tensor) -> None:
            lora_a[:, :rank] = factor[..., columns.start : columns.stop]

        def load_b(factor: Tensor) -> None:
            self.weight[..., width : width + rank] = own_rows(factor)

        weights.expect(factor_name(name, "A"), stack.new_empty(experts, rank, inputs), load_a)
        weights.expect(factor_name(name, "B"), stack.new_empty(experts, outputs, rank), load_b)

    def forward(self, rows: Tensor, groups: Groups) -> Tensor:
        if self.lora_a is not None:
            rows = torch.cat([rows, grouped_linear(rows, self.lora_a, groups) * self.lora_scale], dim=1)
        return grouped_linear(rows, self.weight, groups)


class Experts(nn.Module):
    """Each rank has a part of every expert's width."""

    record: list[Tensor] | None = None  # to which it adds its choices

    def __init__(self, builder: Builder, module: HfModule) -> None:
        super().__init__()
        self.count, hidden, width = self.matrices(module.down_proj).shape
        self.parallel, own = builder.parallel, builder.parallel.share(width)
        if hasattr(module, "act_fn"):
            self.activation = activation_of(module)

        def own_rows(gate_up: Tensor) -> Tensor:
            return self.halves(gate_up)[:, :, own.start : own.stop].flatten(1, 2)

        self.first = StackedProjection(builder, module.gate_up_proj, self.matrices, own_rows, range(hidden))
        self.second = StackedProjection(builder, module.down_proj, self.matrices, lambda down: down, own)

    @property
    def gate_up(self) -> Tensor:
        return self.first.weight

    @property
    def down(self) -> Tensor:
        return self.second.weight

    def matrices(self, stack: Tensor) -> Tensor:
        """One of transformers' stacks as [experts, outputs, inputs]."""
        return stack

    def halves(self, gate_up: Tensor) -> Tensor:
        """A whole stack's rows as [experts, 2, width, ...]."""
        return gate_up.unflatten(1, (2, -1))

    def forward(self, hidden: Tensor, choices: Tensor, routing_weights: Tensor) -> Tensor:
        if self.record is not None:
            self.record.append(choices)
        sorting = Sorting(choices, self.count)
        results = self.through(
            sorting.spread(hidden), sorting.arrange(routing_weights), Groups(sorting.counts)
        )
        return self.parallel.sum_(sorting.combine(results))

    def through(self, rows: Tensor, routing_weights: Tensor, groups: Groups) -> Tensor:
        """Takes rows sorted by expert."""
        return self.second(gated(self.first(rows, groups), routing_weights, self.activation), groups)


class MixtureOfExperts(nn.Module):
    """transformers' own block and router, around our experts."""

    def __init__(self, builder: Builder, block: HfModule) -> None:
        super().__init__()
        self.block = block
        block.experts = Experts(builder, block.experts)
        for name in ("shared_expert", "shared_experts"):
            if hasattr(block, name):
                setattr(block, name, Mlp(builder, getattr(block, name)))

    def forward(self, hidden: Tensor, residual: Tensor) -> Tensor:
        return residual.add_(self.block(hidden.unsqueeze(0))[0])
