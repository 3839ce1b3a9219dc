"""Gated MLPs and experts."""

from collections.abc import Callable

from torch import Tensor, nn

from archspan.ops.activation import gated
from archspan.ops.experts import Groups, Sorting, grouped_linear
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


class Experts(nn.Module):
    """Each rank has a part of every expert's width."""

    def __init__(self, builder: Builder, module: HfModule) -> None:
        super().__init__()
        self.count, hidden, width = module.down_proj.shape
        self.parallel, self.activation = builder.parallel, activation_of(module)
        own, weights, dtype = builder.parallel.share(width), builder.weights, module.down_proj.dtype
        self.gate_up = weights.new((self.count, 2 * len(own), hidden), dtype)
        self.down = weights.new((self.count, hidden, len(own)), dtype)

        def load_gate_up(whole: Tensor) -> None:
            self.gate_up.unflatten(1, (2, -1)).copy_(whole.unflatten(1, (2, -1))[:, :, own.start : own.stop])

        def load_down(whole: Tensor) -> None:
            self.down.copy_(whole[..., own.start : own.stop])

        weights.expect(builder.names[module.gate_up_proj], module.gate_up_proj, load_gate_up)
        weights.expect(builder.names[module.down_proj], module.down_proj, load_down)

    def forward(self, hidden: Tensor, choices: Tensor, routing_weights: Tensor) -> Tensor:
        sorting = Sorting(choices, self.count)
        groups = Groups(sorting.counts)
        gate_up = grouped_linear(sorting.spread(hidden), self.gate_up, groups)
        activated = gated(gate_up, sorting.arrange(routing_weights), self.activation)
        return self.parallel.sum_(sorting.combine(grouped_linear(activated, self.down, groups)))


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
