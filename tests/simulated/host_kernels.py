"""Host versions of the operators that only CUDA has, or that CUDA treats differently.

In dry mode their floats are meta tensors, and their integers are real.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from simulated import attention
from simulated.call import Operator
from simulated.checks import HALF_TYPES, is_aligned, require

aten = torch.ops.aten


def _into(out: Tensor | None, result: Tensor) -> Tensor:
    if out is None:
        return result
    require(out.dtype == result.dtype, f"`out` must be {result.dtype}, not {out.dtype}")
    require(out.shape == result.shape or not out.numel(), f"`out` must have shape {tuple(result.shape)}")
    return out.resize_(result.shape).copy_(result)


def _float32_matmul(left: Tensor, right: Tensor, out_dtype: torch.dtype, dims: int) -> Tensor:
    require(left.dim() == right.dim() == dims, f"both operands must have {dims} dimensions")
    require(left.dtype == right.dtype, f"operands differ in type: {left.dtype} and {right.dtype}")
    is_widening = out_dtype == torch.float32 and left.dtype in HALF_TYPES
    require(is_widening or out_dtype == left.dtype, "out_dtype must be the inputs' type, or float32")
    return left.float() @ right.float()


def mm(left: Tensor, right: Tensor, out_dtype: torch.dtype, *, out: Tensor | None = None) -> Tensor:
    return _into(out, _float32_matmul(left, right, out_dtype, dims=2).to(out_dtype))


def bmm(left: Tensor, right: Tensor, out_dtype: torch.dtype, *, out: Tensor | None = None) -> Tensor:
    return _into(out, _float32_matmul(left, right, out_dtype, dims=3).to(out_dtype))


def addmm(
    addend: Tensor,
    left: Tensor,
    right: Tensor,
    out_dtype: torch.dtype,
    *,
    beta: float = 1,
    alpha: float = 1,
    out: Tensor | None = None,
) -> Tensor:
    require(addend.dtype in (out_dtype, left.dtype), "the addend must have out_dtype or the inputs' type")
    result = _float32_matmul(left, right, out_dtype, dims=2)
    if not result.is_meta:
        result *= alpha
        if beta:  # otherwise the addend is not read, and may hold NaN
            result.add_(addend, alpha=beta)
    return _into(out, result.to(out_dtype))


def _check_grouped_operand(matrix: Tensor) -> None:
    require(matrix.dtype in (*HALF_TYPES, torch.float32), f"grouped_mm does not take {matrix.dtype}")
    require(matrix.dim() in (2, 3), "grouped_mm takes 2 or 3 dimensions")
    require(is_aligned(matrix.storage_offset(), matrix), "grouped_mm needs data aligned to 16 bytes")
    (rows, columns), (row_stride, column_stride) = matrix.shape[-2:], matrix.stride()[-2:]
    if row_stride == 1 and column_stride >= max(1, rows):
        leading_stride = column_stride
    else:
        require(column_stride == 1 and row_stride >= max(1, columns), "grouped_mm got invalid strides")
        leading_stride = row_stride
    require(is_aligned(leading_stride, matrix), "grouped_mm needs strides that are multiples of 16 bytes")


def grouped_mm(
    left: Tensor, right: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Tensor:
    """What the real kernel may leave unwritten is NaN: rows past the last offset, and empty groups' results."""
    _check_grouped_operand(left)
    _check_grouped_operand(right)
    require(left.dtype == right.dtype, "grouped_mm's operands differ in type")
    require(bias is None and out_dtype in (None, left.dtype), "grouped_mm takes no bias or other out_dtype")
    require(left.shape[-1] == right.shape[-2], "grouped_mm's contraction dimensions differ")
    require((offs is None) == (left.dim() == right.dim() == 3), "grouped_mm needs offsets for a 2D operand")
    if offs is None:
        return left @ right
    require(offs.dim() == 1 and offs.dtype == torch.int32, "grouped_mm needs a vector of int32 offsets")
    require(len(offs) < 1024, "grouped_mm takes fewer than 1024 groups")
    require(all(len(stack) == len(offs) for stack in (left, right) if stack.dim() == 3), "one offset a group")
    groups = [slice(start, stop) for start, stop in pairwise([0, *offs.tolist()])]

    if right.dim() == 3:
        shape, length = (left.shape[0], right.shape[2]), left.shape[0]
    elif left.dim() == 3:
        shape, length = (left.shape[1], right.shape[1]), right.shape[1]
    else:
        shape, length = (len(groups), left.shape[0], right.shape[1]), left.shape[1]
    require(
        all(group.start <= group.stop <= length for group in groups), f"offsets must rise to at most {length}"
    )
    result = left.new_full(shape, torch.nan)
    if result.is_meta:
        return result
    for index, group in enumerate(groups):
        if right.dim() == 3:
            result[group] = left[group] @ right[index]
        elif left.dim() == 3:
            result[:, group] = left[index] @ right[:, group]
        elif group.stop > group.start:
            result[index] = left[:, group] @ right[group]
    return result


def rms_norm(x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> tuple[Tensor, Tensor]:
    require(weight is None or weight.dtype == x.dtype, "the fused RMSNorm needs a weight of the input's type")
    dims = tuple(range(-len(shape), 0))
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    rstd = (wide.square().mean(dims, keepdim=True) + eps).rsqrt()
    normed = wide * rstd if weight is None else wide * rstd * weight
    return normed.to(x.dtype).contiguous(), rstd.contiguous()


def rms_norm_backward(
    grad: Tensor, x: Tensor, shape: list[int], rstd: Tensor, weight: Tensor | None, wanted: list[bool]
) -> tuple[Tensor | None, Tensor | None]:
    dims = tuple(range(-len(shape), 0))
    normed, grad = x * rstd, grad.to(rstd.dtype)
    grad_x = grad_weight = None
    if wanted[0]:
        grad_normed = grad if weight is None else grad * weight
        grad_x = (grad_normed - normed * (grad_normed * normed).mean(dims, keepdim=True)) * rstd
        grad_x = grad_x.to(x.dtype).contiguous()
    if wanted[1] and weight is not None:
        grad_weight = (grad * normed).reshape(-1, *shape).sum(0).to(weight.dtype)
    return grad_x, grad_weight


def histc(values: Tensor, *arguments: Any) -> Tensor:
    """CUDA also counts integers, as transformers' experts do."""
    return torch.histc(values.double(), *arguments).to(values.dtype)


def _widening(softmax: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Only CUDA takes `half_to_float`."""
    return lambda x, dim, half_to_float: softmax(x.float() if half_to_float else x, dim, False)


def _narrowing(backward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda grad, output, dim, input_dtype: backward(grad, output, dim, grad.dtype).to(input_dtype)


KERNELS: dict[Any, Callable[..., Any]] = {
    aten.mm.dtype: mm,
    aten.mm.dtype_out: mm,
    aten.bmm.dtype: bmm,
    aten.bmm.dtype_out: bmm,
    aten.addmm.dtype: addmm,
    aten.addmm.dtype_out: addmm,
    aten._grouped_mm.default: grouped_mm,
    aten._fused_rms_norm.default: rms_norm,
    aten._fused_rms_norm_backward.default: rms_norm_backward,
    aten.histc.default: histc,
    aten._softmax.default: _widening(aten._softmax),
    aten._log_softmax.default: _widening(aten._log_softmax),
    aten._softmax_backward_data.default: _narrowing(aten._softmax_backward_data),
    aten._log_softmax_backward_data.default: _narrowing(aten._log_softmax_backward_data),
    aten._flash_attention_forward.default: attention.flash_forward,
    aten._flash_attention_backward.default: attention.flash_backward,
    aten._scaled_dot_product_flash_attention.default: attention.dense_flash_forward,
    aten._scaled_dot_product_flash_attention_backward.default: attention.dense_flash_backward,
    aten._scaled_dot_product_cudnn_attention.default: attention.cudnn_forward,
    aten._scaled_dot_product_cudnn_attention_backward.default: attention.cudnn_backward,
}


def is_replaced(operator: Operator) -> bool:
    return operator.overload in KERNELS


def find(operator: Operator) -> Callable[..., Any]:
    return KERNELS.get(operator.overload, operator.overload)
