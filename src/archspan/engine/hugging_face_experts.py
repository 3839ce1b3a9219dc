"""Adapters on transformers' own experts, as grouped low-rank matmuls beside the stacks."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from archspan.bridge.architecture import Architecture
from archspan.bridge.expert_lora import parameter_name
from archspan.bridge.lora import STACKS, factor_name
from archspan.ops.experts import Groups, Sorting, grouped_linear, grouped_low_rank
from archspan.types import HfModule


def add_expert_adapters(
    model: nn.Module, architecture: Architecture, dtype: torch.dtype, is_on: Callable[[], bool]
) -> None:
    """The factors have no storage, and go by the names that the bridge knows."""
    if architecture.lora is None:
        return
    for name in architecture.adapted:
        if name not in architecture.stacks:
            continue
        path, _, stack = name.rpartition(".")
        experts = model.get_submodule(path)
        for letter in "AB":
            shape = architecture.factor_shapes[factor_name(name, letter)]
            factor = nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"))
            experts.register_parameter(parameter_name(stack, letter), factor)
        experts.forward = partial(_forward, experts, architecture.lora.scale, is_on)


def _forward(
    experts: HfModule,
    scale: float,
    is_on: Callable[[], bool],
    hidden: Tensor,
    choices: Tensor,
    weights: Tensor,
) -> Tensor:
    sorting = Sorting(choices, len(experts.down_proj))
    groups = Groups(sorting.counts)

    def project(stack: str, rows: Tensor) -> Tensor:
        weight = getattr(experts, stack)
        out = grouped_linear(rows, weight.mT if experts.is_transposed else weight, groups)
        if experts.has_bias:
            out = out + getattr(experts, f"{stack}_bias")[sorting.arrange(choices)[:, 0]]
        a, b = (getattr(experts, parameter_name(stack, letter), None) for letter in "AB")
        if a is not None and b is not None and is_on():
            out = out + grouped_low_rank(rows, a, b, scale, groups)
        return out

    gate_up, down = STACKS
    results = project(down, experts._apply_gate(project(gate_up, sorting.spread(hidden))))
    return sorting.combine(results * sorting.arrange(weights)).to(hidden.dtype)
