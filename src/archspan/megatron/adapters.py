"""Low-rank adapters on Megatron's linear layers and experts. Nothing wider than the rank is communicated."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn import functional

from archspan.megatron import compat
from archspan.megatron.kinds.moe import StackedLinear
from archspan.modeling.blueprint import AdapterPlan
from archspan.ops.experts import Groups, grouped_low_rank

mappings = compat.tensor_parallel.mappings
Output = tuple[Tensor, Tensor | None]  # of a linear layer, with any bias that is still to be added


@dataclass
class Switch:
    """Shared by a model's adapters. With them off, the model is its own reference."""

    on: bool = True


def attach(module: nn.Module, plan: AdapterPlan, switch: Switch) -> None:
    if isinstance(module, StackedLinear):
        _attach_to_stack(module, plan, switch)
    else:
        _attach_to_linear(module, plan, switch)


def _attach_to_stack(stack: StackedLinear, plan: AdapterPlan, switch: Switch) -> None:
    """The factor on the stack's split side is split with it. The other is whole on each expert-tensor rank.

    Those ranks all see the same tokens, so only the whole factor's gradient passes between them.
    """
    weight, group = stack.weight, compat.parallel_state.get_expert_tensor_parallel_group()
    experts, rows, columns = weight.shape
    is_column = vars(weight)["partition_dim"] == 1
    stack.lora_A = lora_a = nn.Parameter(weight.new_zeros(experts, plan.rank, columns))
    stack.lora_B = lora_b = nn.Parameter(weight.new_zeros(experts, rows, plan.rank))
    compat.tensor_parallel.copy_tensor_model_parallel_attributes(lora_b if is_column else lora_a, weight)
    for factor in (lora_a, lora_b):
        vars(factor)["allreduce"] = vars(weight)["allreduce"]

    def shared(factor: Tensor) -> Tensor:
        return factor if group.size() == 1 else mappings.copy_to_tensor_model_parallel_region(factor, group)

    def add_adapter(module: nn.Module, inputs: tuple[Tensor, Groups], output: Tensor) -> Tensor:
        if not switch.on:
            return output
        tokens, groups = inputs
        a, b = (shared(lora_a), lora_b) if is_column else (lora_a, shared(lora_b))
        return output + grouped_low_rank(tokens, a, b, plan.scale, groups)

    stack.register_forward_hook(add_adapter)


def _attach_to_linear(
    linear: compat.ColumnParallelLinear | compat.RowParallelLinear, plan: AdapterPlan, switch: Switch
) -> None:
    """The factor on the layer's split side is split with it. The other is whole, and sees its rank's tokens."""
    weight, group = linear.weight, linear.tp_group
    rows, columns = weight.shape
    is_column = isinstance(linear, compat.ColumnParallelLinear)
    linear.lora_A = nn.Parameter(weight.new_zeros(plan.parts * plan.rank, columns))
    linear.lora_B = nn.Parameter(weight.new_zeros(rows, plan.rank))
    split, whole = (linear.lora_B, linear.lora_A) if is_column else (linear.lora_A, linear.lora_B)
    compat.tensor_parallel.copy_tensor_model_parallel_attributes(split, weight)
    vars(whole)["sequence_parallel"] = True  # Megatron then sums its gradient over the ranks
    scales = _scales(plan, weight, group, is_column).to(weight.device)

    def add_adapter(module: nn.Module, inputs: tuple[Tensor, ...], output: Output) -> Output:
        if not switch.on:
            return output
        base, bias = output
        low_rank = functional.linear(inputs[0], linear.lora_A)
        if is_column:
            low_rank = mappings.gather_from_sequence_parallel_region(low_rank, True, group)
        else:
            low_rank = mappings.reduce_scatter_to_sequence_parallel_region(low_rank, group)
        # [rows, parts * rank], in which a row reads only its own projection's part of `low_rank`
        scaled_b = (linear.lora_B.unsqueeze(1) * scales).flatten(1).to(low_rank.dtype)
        return base + functional.linear(low_rank, scaled_b), bias

    linear.register_forward_hook(add_adapter)


def _scales(plan: AdapterPlan, weight: Tensor, group: ProcessGroup, is_column: bool) -> Tensor:
    """[local rows, parts, 1]: the scale where a row belongs to a part, else 0. Padding belongs to none."""
    owners = torch.tensor(plan.owners)
    if is_column:  # pad and split the rows as the weight's are
        sections = owners.view(vars(weight)["partition_stride"], -1)
        padded_size = len(weight) * group.size() // len(sections)
        padded = functional.pad(sections, (0, padded_size - sections.shape[1]), value=-1)
        owners = padded.chunk(group.size(), dim=1)[group.rank()].flatten()
    belongs = owners[:, None] == torch.arange(plan.parts)
    return torch.where(belongs, plan.scale, 0.0).unsqueeze(-1)
