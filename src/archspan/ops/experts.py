"""A mixture of experts: sorting tokens by expert, one matmul for all experts, and summing the results.

Nothing here adds with atomics, so results are reproducible. Only the definition of the matmul asks the host.
"""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from archspan.ops import forms, gradients
from archspan.ops.fusion import fused


class Groups:
    """Consecutive runs of rows, one for each expert."""

    def __init__(self, counts: Tensor, sizes: list[int] | None = None) -> None:
        self.counts = counts
        self.ends = counts.cumsum(0, dtype=torch.int32)
        if sizes is not None:
            self.sizes = sizes

    @cached_property
    def sizes(self) -> list[int]:
        """The counts on the host. Unless they were given, this waits for the device."""
        return self.counts.tolist()


class Sorting:
    """Copies each token to the experts that it chose, in the experts' order, and sums the copies again."""

    def __init__(self, choices: Tensor, experts: int) -> None:
        """`choices` is [tokens, choices a token]."""
        ordered, self.order = choices.flatten().sort(stable=True)
        bounds = torch.searchsorted(ordered, torch.arange(experts + 1, device=choices.device))
        self.counts = bounds.diff()
        self.tokens = self.order // choices.shape[1]  # of each copy
        # The inverse of `order`: where each token's copies lie.
        positions = torch.arange(len(ordered), device=choices.device)
        self.copies = torch.empty_like(positions).scatter_(0, self.order, positions).view_as(choices)

    def spread(self, rows: Tensor) -> Tensor:
        return _Spread.apply(rows, self)

    def combine(self, rows: Tensor) -> Tensor:
        return _Combine.apply(rows, self)

    def arrange(self, values: Tensor) -> Tensor:
        """From a value for each choice to [copies, 1]. No index repeats, so its gradient is no sum."""
        return values.flatten().index_select(0, self.order).unsqueeze(1)


@fused({"rows": 1, "copies": 1})
def sum_copies(rows: Tensor, copies: Tensor) -> Tensor:
    return rows[copies].float().sum(1).to(rows.dtype)


def _summed(rows: Tensor, copies: Tensor) -> Tensor:
    if copies.shape[1] == 1:
        return rows.index_select(0, copies[:, 0])
    return sum_copies(rows, copies)


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sorting: Sorting) -> Tensor:
        ctx.sorting = sorting
        return rows.index_select(0, sorting.tokens)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _summed(grads[0], ctx.sorting.copies), None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sorting: Sorting) -> Tensor:
        ctx.sorting = sorting
        return _summed(rows, sorting.copies)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0].index_select(0, ctx.sorting.tokens), None


def definition(rows: Tensor, weight: Tensor, groups: Groups) -> Tensor:
    parts = zip(rows.split(groups.sizes), weight.unbind(), strict=True)
    return torch.cat([functional.linear(part, matrix) for part, matrix in parts])


def grouped_linear(rows: Tensor, weight: Tensor, groups: Groups) -> Tensor:
    """Each group of rows through its own expert's matrix. `weight` is [experts, outputs, inputs]."""
    form = forms.choose(
        "experts",
        (weight.dtype, weight.shape[1:]),
        weight.device,
        lambda: {"grouped_mm": _GroupedLinear.apply} if has_grouped_mm(weight) else {},
        partial(_check, weight),
        definition,
    )
    return form(rows, weight, groups)


def aligned_rank(rank: int) -> int:
    """The next that fills multiples of 16 bytes in any dtype, as the grouped matmul needs."""
    return math.ceil(rank / 8) * 8


def grouped_low_rank(rows: Tensor, a: Tensor, b: Tensor, scale: float, groups: Groups) -> Tensor:
    """What each expert's adapter adds. `a` is [experts, rank, inputs], and `b` [experts, outputs, rank]."""
    if padding := aligned_rank(a.shape[1]) - a.shape[1]:
        a, b = functional.pad(a, (0, 0, 0, padding)), functional.pad(b, (0, padding))
    return grouped_linear(grouped_linear(rows, a, groups) * scale, b, groups)


def has_grouped_mm(weight: Tensor) -> bool:
    """Before Hopper, and in float32, torch's is a loop that waits for the device at every call."""
    if any(size * weight.element_size() % 16 != 0 for size in weight.shape[1:]):
        return False
    if weight.is_cpu:
        return True
    if weight.dtype != torch.bfloat16:
        return False
    generation, _ = torch.cuda.get_device_capability(weight.device)
    return generation in (9, 10)


def _check(like: Tensor, form: Callable[[Tensor, Tensor, Groups], Tensor]) -> None:
    sizes = [37, 0, 1, 90]
    groups = Groups(torch.tensor(sizes, device=like.device), sizes)
    outputs, inputs = like.shape[1:]
    tensors = forms.random_tensors(
        [(sum(sizes), inputs), (len(sizes), outputs, inputs)], like.dtype, like.device
    )
    forms.require_same_function(
        lambda rows, weight: form(rows, weight, groups), partial(definition, groups=groups), tensors
    )


def _some_empty(probe: list[Tensor]) -> None:
    _, grad, counts = probe
    counts[0] = 0
    grad[0] = torch.nan


@fused({}, probe=_some_empty)
def add_expert_gradients(total: Tensor, grad: Tensor, counts: Tensor) -> tuple[()]:
    """grouped_mm may leave an expert without tokens unwritten."""
    total.add_(torch.where(counts[:, None, None] > 0, grad, 0))
    return ()


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, groups: Groups) -> Tensor:
        ctx.save_for_backward(rows if weight.requires_grad else None)
        ctx.weight, ctx.groups = weight, groups
        return _grouped_mm(rows, weight.mT, groups)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (rows,) = ctx.saved_tensors
        weight, groups = ctx.weight, ctx.groups
        grad = grads[0].contiguous()
        grad_rows = _grouped_mm(grad, weight, groups)
        if not ctx.needs_input_grad[1]:
            return grad_rows, None, None
        total = gradients.main_grad(weight)
        if total is None:
            total = grad_weight = torch.zeros_like(weight)
        else:
            grad_weight = gradients.placeholder(weight)
        if len(rows):
            add_expert_gradients(total, functional.grouped_mm(grad.T, rows, offs=groups.ends), groups.counts)
        return grad_rows, grad_weight, None


def _grouped_mm(rows: Tensor, matrices: Tensor, groups: Groups) -> Tensor:
    if not len(rows):
        return rows.new_empty(0, matrices.shape[2])
    return functional.grouped_mm(rows, matrices, offs=groups.ends)
