"""Matrix products, by our kernel where it is faster than torch's: bfloat16 on AVX-512 without AMX."""

from typing import Any

import torch
from torch import Tensor

from archspan import native

PANEL = 64
MAX_DEPTH = 3072  # of a product that the kernel rounds straight to bfloat16


def is_fast(like: Tensor) -> bool:
    return (
        like.dtype == torch.bfloat16 and native.applies(like) and hasattr(native.library(), "multiply_float")
    )


def _fits(a: Tensor, b: Tensor) -> bool:
    if not (is_fast(a) and b.dtype == a.dtype and a.numel() and b.numel()):
        return False
    is_dense = all(matrix.is_contiguous() or matrix.T.is_contiguous() for matrix in (a, b))
    return is_dense and (a.shape[1] % 2 == 0 or (b.is_contiguous() and not a.is_contiguous()))


def _multiply(out: Tensor, a: Tensor, b: Tensor) -> Tensor:
    native.run("multiply", out, a, b, *out.shape, a.shape[1], not a.is_contiguous(), not b.is_contiguous())
    return out


def matmul(a: Tensor, b: Tensor) -> Tensor:
    if not _fits(a, b):
        return a @ b
    if a.shape[1] <= MAX_DEPTH:
        return _multiply(a.new_empty(len(a), b.shape[1]), a, b)
    return _multiply(a.new_zeros(len(a), b.shape[1], dtype=torch.float32), a, b).to(a.dtype)


def add_product(sums: Tensor, a: Tensor, b: Tensor) -> None:
    """Add a @ b to a contiguous float32 matrix."""
    if _fits(a, b):
        _multiply(sums, a, b)
    elif a.dtype == sums.dtype:
        sums.addmm_(a, b)
    else:
        sums.add_(a @ b)


class PackedWeight:
    """A linear layer's weight in the order in which a product reads it. Otherwise each product reorders it."""

    def __init__(self, weight: Tensor) -> None:
        self.rows, self.columns = weight.shape
        self.is_ours = is_fast(weight) and self.columns % 2 == 0
        if self.is_ours:
            self.data = weight.new_empty(-(-self.rows // PANEL) * PANEL, self.columns)
            native.run("pack_weight", weight.contiguous(), self.data, self.rows, self.columns)
        else:
            self.data = torch.ops.mkldnn._reorder_linear_weight(weight, PANEL)

    @staticmethod
    def is_possible(weight: Tensor) -> bool:
        return (
            weight.is_cpu
            and torch.backends.mkldnn.is_available()
            and (weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
        )

    def linear(self, hidden: Tensor, bias: Tensor | None) -> Tensor:
        if not self.is_ours:
            return torch.ops.mkldnn._linear_pointwise(hidden, self.data, bias, "none", [], "")
        out = hidden.new_empty(*hidden.shape[:-1], self.rows, dtype=torch.bfloat16)
        if rows := out.numel() // self.rows:
            native.run(
                "multiply_packed",
                out,
                hidden.bfloat16().contiguous(),
                self.data,
                rows,
                self.rows,
                self.columns,
            )
        return out if bias is None else out.add_(bias)


class Linear(torch.autograd.Function):
    """A weight that has a float32 `direct_grad` gets its gradient added there, and none from autograd."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        rows = hidden.reshape(-1, weight.shape[1]).contiguous()
        ctx.save_for_backward(rows, weight)
        ctx.direct_grad = getattr(weight, "direct_grad", None)
        return matmul(rows, weight.T).view(*hidden.shape[:-1], len(weight))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor | None]:
        rows, weight = ctx.saved_tensors
        grad, grad_weight = grads[0].reshape(-1, len(weight)).contiguous(), None
        if ctx.needs_input_grad[1] and ctx.direct_grad is None:
            grad_weight = matmul(grad.T, rows)
        elif ctx.needs_input_grad[1]:
            add_product(ctx.direct_grad, grad.T, rows)
        return matmul(grad, weight).view(*grads[0].shape[:-1], weight.shape[1]), grad_weight
