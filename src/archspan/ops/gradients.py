"""Weight gradients that go straight into a float32 sum.

A weight that has a `main_grad` follows Megatron's protocol: its gradient is added there, and autograd gets a
placeholder. Such a weight must be used through `ops` alone, since what autograd brings it is then ignored.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from archspan.ops import forms

CPU_ADDED_ELEMENTS = 1 << 21


def main_grad(weight: Tensor) -> Tensor | None:
    return getattr(weight, "main_grad", None)


def placeholder(weight: Tensor) -> Tensor:
    """What autograd gets for a weight whose gradient is already in its `main_grad`. It has no memory."""
    vars(weight)["grad_added_to_main_grad"] = True
    return torch._efficientzerotensor(weight.shape, dtype=weight.dtype, device=weight.device)


def add_matmul(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Add a @ b to a float32 matrix."""
    if a.dtype == total.dtype:
        total.addmm_(a, b)
    elif a.is_cpu:
        _add_rounded(total, a, b)
    else:
        add = forms.choose(
            "weight gradient",
            a.dtype,
            a.device,
            lambda: {"addmm into float32": _add_in_place},
            lambda form: _check(form, a.dtype, a.device),
            _add_rounded,
        )
        add(total, a, b)


def _add_rounded(total: Tensor, a: Tensor, b: Tensor) -> None:
    result = a @ b
    # A CPU converts all of an operand before it adds, so a large one goes in parts that stay in its cache.
    rows = max(1, CPU_ADDED_ELEMENTS // total.shape[1] if total.is_cpu else len(total))
    for part, addend in zip(total.split(rows), result.split(rows), strict=True):
        part.add_(addend)


def _add_in_place(total: Tensor, a: Tensor, b: Tensor) -> None:
    torch.addmm(total, a, b, out_dtype=torch.float32, out=total)


def _check(form: Callable[[Tensor, Tensor, Tensor], None], dtype: torch.dtype, device: torch.device) -> None:
    grad, hidden, before = forms.random_tensors([(67, 96), (67, 128), (96, 128)], dtype, device)
    total = 8 * before.float()
    expected = total + grad.T.float() @ hidden.float()
    form(total, grad.T, hidden)
    forms.require_close([total], [expected], dtype)
