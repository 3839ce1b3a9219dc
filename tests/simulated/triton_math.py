"""What Triton's interpreter lacks: bfloat16 arithmetic, libdevice, and quick reductions and scans."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, ScanOps, TensorHandle


def _through_torch(function: Callable[..., torch.Tensor]) -> Callable[..., np.ndarray]:
    return lambda values: function(torch.from_numpy(np.array(values))).numpy()


LIBDEVICE = {
    "abs": np.abs, "ceil": np.ceil, "floor": np.floor, "trunc": np.trunc, "rint": np.rint, "nearbyint": np.rint,
    "exp": np.exp, "exp2": np.exp2, "expm1": np.expm1, "fast_expf": np.exp,
    "log": np.log, "log2": np.log2, "log10": np.log10, "log1p": np.log1p, "fast_logf": np.log,
    "sqrt": np.sqrt, "sqrt_rn": np.sqrt, "rsqrt": lambda x: 1 / np.sqrt(x), "pow": np.power, "hypot": np.hypot,
    "div_rn": np.divide, "fast_dividef": np.divide, "mul_rn": np.multiply, "fmod": np.fmod,
    "fma": lambda x, y, z: x * y + z, "copysign": np.copysign, "nextafter": np.nextafter,
    "sin": np.sin, "cos": np.cos, "tan": np.tan, "asin": np.arcsin, "acos": np.arccos, "atan": np.arctan,
    "atan2": np.arctan2, "sinh": np.sinh, "cosh": np.cosh, "tanh": np.tanh,
    "erf": _through_torch(torch.erf), "erfc": _through_torch(torch.erfc), "lgamma": _through_torch(torch.lgamma),
    "isnan": np.isnan, "isinf": np.isinf, "finitef": np.isfinite, "isfinited": np.isfinite, "signbit": np.signbit,
}  # fmt: skip


def _tensor(data: np.ndarray, dtype: tl.dtype, shape: Any) -> tl.tensor:
    handle = TensorHandle(data, dtype)
    return tl.tensor(handle, tl.block_type(dtype, list(shape)) if len(shape) else dtype)


def _libdevice_function(name: str) -> Callable[..., tl.tensor]:
    def call(*arguments: Any) -> tl.tensor:
        if name not in LIBDEVICE:
            raise NotImplementedError(f"libdevice.{name} is missing from simulated/triton_math.py.")
        tensors = [interpreter.interpreter_semantic.to_tensor(argument) for argument in arguments]
        dtype = tensors[0].dtype
        if dtype in (tl.bfloat16, tl.float16):
            raise TypeError(f"libdevice.{name} does not take {dtype}.")
        result = LIBDEVICE[name](*(tensor.handle.data for tensor in tensors))
        shape = result.shape if any(tensor.type.is_block() for tensor in tensors) else ()
        if result.dtype == bool:
            return _tensor(result, tl.int1, shape)
        return _tensor(result.astype(tensors[0].handle.data.dtype, copy=False), dtype, shape)

    return call


def libdevice_patches() -> list[tuple[Any, str, Any]]:
    names = [name for name, value in vars(libdevice).items() if callable(value) and not name.startswith("_")]
    return [
        (module, name, _libdevice_function(name)) for module in (libdevice, cuda_libdevice) for name in names
    ]


# The interpreter holds bfloat16 as uint16, and would compute on the bits.


def is_bfloat16(handle: Any) -> bool:
    return isinstance(handle, TensorHandle) and handle.dtype.scalar == tl.bfloat16


def widen(handle: Any) -> Any:
    if not is_bfloat16(handle):
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def round_to_bfloat16(values: Any) -> TensorHandle:
    rounded = torch.from_numpy(np.array(values, np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _in_float32(method: Callable[..., TensorHandle]) -> Callable[..., TensorHandle]:
    def call(builder: Any, *arguments: Any) -> TensorHandle:
        if not any(map(is_bfloat16, arguments)):
            return method(builder, *arguments)
        result = method(builder, *map(widen, arguments))
        return result if result.data.dtype == bool else round_to_bfloat16(result.data)

    return call


def _patch_bfloat16() -> None:
    cast, convert, dot = (
        InterpreterBuilder.cast_impl,
        InterpreterBuilder.create_fp_to_fp,
        InterpreterBuilder.create_dot,
    )

    def cast_impl(builder: Any, source: TensorHandle, target: tl.dtype) -> TensorHandle:
        if target.scalar == tl.bfloat16:
            return round_to_bfloat16(widen(source).data)
        return cast(builder, widen(source), target)

    def create_fp_to_fp(builder: Any, source: TensorHandle, target: tl.dtype, rounding: Any) -> TensorHandle:
        return convert(builder, widen(source), target, rounding)

    InterpreterBuilder.cast_impl = cast_impl
    InterpreterBuilder.create_fp_to_fp = create_fp_to_fp
    InterpreterBuilder.create_dot = lambda builder, a, b, *rest: dot(builder, widen(a), widen(b), *rest)
    InterpreterBuilder.get_bf16 = lambda builder, value: round_to_bfloat16([value])
    for name in ("binary_op", "unary_op", "ternary_op", "create_fma"):
        setattr(InterpreterBuilder, name, _in_float32(getattr(InterpreterBuilder, name)))

    for operations in (ReduceOps, ScanOps):
        operations.apply_impl = _without_bfloat16(operations.apply_impl)


def _without_bfloat16(apply: Callable[..., Any]) -> Callable[..., Any]:
    """For a reduction or a scan."""

    def call(operation: Any, inputs: tuple[tl.tensor, ...]) -> Any:
        if all(tensor.dtype != tl.bfloat16 for tensor in inputs):
            return apply(operation, inputs)
        wide = tuple(tensor.to(tl.float32) if tensor.dtype == tl.bfloat16 else tensor for tensor in inputs)
        results = apply(operation, wide)
        results = results if isinstance(results, list | tuple) else [results]
        return [result.to(tensor.dtype) for result, tensor in zip(results, inputs, strict=True)]

    return call


# The interpreter calls a combining function once for each element. These call it on whole arrays.


def _combine(operation: Any, dtypes: list[tl.dtype], left: list[Any], right: list[Any]) -> list[np.ndarray]:
    operands = [
        _tensor(data, dtype, data.shape) for data, dtype in zip(left + right, dtypes * 2, strict=True)
    ]
    results = operation.combine_fn(*operands)
    return [result.handle.data for result in (results if isinstance(results, tuple) else [results])]


def _reduce_by_halves(operation: ReduceOps, inputs: tuple[tl.tensor, ...]) -> list[tl.tensor]:
    dims = len(inputs[0].shape)
    inputs, axis = operation.unravel(inputs, operation.axis)
    dtypes, arrays = [tensor.dtype for tensor in inputs], [tensor.handle.data for tensor in inputs]
    while arrays[0].shape[axis] > 1:  # a block's sizes are powers of two
        halves = [np.split(array, 2, axis) for array in arrays]
        arrays = _combine(operation, dtypes, [half[0] for half in halves], [half[1] for half in halves])
    if not operation.keep_dims:
        arrays = [array.squeeze(axis) for array in arrays]
    elif operation.axis is None:
        arrays = [array.reshape([1] * dims) for array in arrays]
    return [operation.to_tensor(array, dtype) for array, dtype in zip(arrays, dtypes, strict=True)]


def _scan_by_doubling(operation: ScanOps, inputs: tuple[tl.tensor, ...]) -> list[tl.tensor]:
    dtypes = [tensor.dtype for tensor in inputs]
    arrays = [np.moveaxis(tensor.handle.data, operation.axis, 0).copy() for tensor in inputs]
    distance = 1
    while distance < len(arrays[0]):
        earlier = [np.roll(array, distance, axis=0) for array in arrays]
        for array, combined in zip(arrays, _combine(operation, dtypes, earlier, arrays), strict=True):
            array[distance:] = combined[distance:]
        distance *= 2
    arrays = [np.moveaxis(array, 0, operation.axis) for array in arrays]
    return [operation.to_tensor(array, dtype) for array, dtype in zip(arrays, dtypes, strict=True)]


def install() -> None:
    ReduceOps.generic_reduce = _reduce_by_halves
    ScanOps.generic_scan = _scan_by_doubling
    _patch_bfloat16()
