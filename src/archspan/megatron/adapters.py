"""Low-rank adapters on Megatron's parallel linear layers. Only rank-wide activations are communicated."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from archspan.megatron import compat
from archspan.modeling.blueprint import AdapterPlan

mappings = compat.tensor_parallel.mappings


@dataclass
class Switch:
    on: bool = True


def attach(linear: Any, plan: AdapterPlan, switch: Switch) -> None:
    """The factor on the layer's split side is split with it. The other is whole, and sees its rank's tokens."""
    weight, group = linear.weight, linear.tp_group
    rows, columns = weight.shape
    is_column = isinstance(linear, compat.tensor_parallel.ColumnParallelLinear)
    linear.lora_A = nn.Parameter(weight.new_zeros(plan.parts * plan.rank, columns))
    linear.lora_B = nn.Parameter(weight.new_zeros(rows, plan.rank))
    split, whole = (linear.lora_B, linear.lora_A) if is_column else (linear.lora_A, linear.lora_B)
    compat.tensor_parallel.copy_tensor_model_parallel_attributes(split, weight)
    vars(whole)["sequence_parallel"] = True

    # For each local row, the scale in the column of the part that it belongs to. Padding belongs to none.
    owners = torch.tensor(plan.owners)
    if is_column:
        halves = owners.view(weight.partition_stride, -1)
        padded = functional.pad(halves, (0, rows * group.size() // len(halves) - halves.shape[1]), value=-1)
        owners = padded.chunk(group.size(), dim=1)[group.rank()].flatten()
    scales = ((owners[:, None, None] == torch.arange(plan.parts)[:, None]) * plan.scale).to(weight.device)

    def add(module: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        if not switch.on:
            return output
        narrow = functional.linear(inputs[0], linear.lora_A)
        if is_column:
            narrow = mappings.gather_from_sequence_parallel_region(narrow, True, group)
        else:
            narrow = mappings.reduce_scatter_to_sequence_parallel_region(narrow, group)
        spread = (linear.lora_B.unsqueeze(1) * scales).flatten(1).to(narrow.dtype)
        return output[0] + functional.linear(narrow, spread), output[1]

    linear.register_forward_hook(add)
