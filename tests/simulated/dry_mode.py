"""Dry mode, in which a full-size model is counted without being computed.

Large float tensors are virtual: they have a size and an address, but no memory. So is every float computed
from one. Integers stay real, so that lengths, indices and counts are right. Where a value must be read from
a virtual tensor it is one, or zero if it becomes an integer. Where its order matters it is random.
"""

from typing import Any

import torch
from torch import Tensor

from simulated import host_kernels, memory
from simulated.call import Call

LARGEST_REAL_FLOATS = 1 << 19  # bytes
LARGEST_REAL_TENSOR = 1 << 26  # a larger one of integers is a buffer of bytes

enabled = False
_layouts: dict[Any, Any] = {}  # meta kernels are slow, and layers repeat their shapes
_generator = torch.Generator().manual_seed(0)


def should_be_virtual(layout: Tensor) -> bool:
    limit = LARGEST_REAL_FLOATS if layout.is_floating_point() else LARGEST_REAL_TENSOR
    return enabled and layout.untyped_storage().nbytes() > limit


def applies_to(call: Call) -> bool:
    if not enabled:
        return False
    if call.name == "topk" and call["self"].is_floating_point():
        return True  # small scores are real, but come from weights that were never loaded
    return any(memory.is_virtual(tensor) for tensor in call.tensors)


def forget_values(tensor: Tensor) -> None:
    """For a tensor that a skipped kernel should have written."""
    if tensor.is_cuda and tensor.is_floating_point():
        memory.allocation_of(tensor).host = None


def run(call: Call) -> Any:
    if call.name == "_local_scalar_dense":
        return torch.ones((), dtype=call["self"].dtype).item()
    if call.name == "copy_":
        return _copy(call["self"], call["src"])
    if call.written:
        return _write(call)
    return memory.map_tensors(lambda layout: _new_output(call, layout), output_layouts(call))


def _copy(target: Tensor, source: Tensor) -> Tensor:
    if not memory.is_virtual(target) and not should_be_virtual(target):
        memory.to_host(target).fill_(1 if target.is_floating_point() else 0)
    forget_values(target)
    return target


def _write(call: Call) -> Any:
    """Skip an operator that works in place or has an `out`."""
    is_resizing = "out" in call.kwargs and not call.written[0].numel()
    if is_resizing:
        call.written[0].data = _new_output(call, output_layouts(call))
    elif host_kernels.is_replaced(call.operator):
        output_layouts(call)  # for the kernel's checks
    for tensor in call.written:
        forget_values(tensor)
    returns = len(call.operator.schema.returns)
    if returns == 0:
        return None
    return call.written[0] if returns == 1 else tuple(call.written)


def _cache_key(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_cuda
    if isinstance(value, list | tuple):
        return tuple(_cache_key(item) for item in value)
    return type(value), value


def output_layouts(call: Call) -> Any:
    """The call's result, as meta tensors."""
    if host_kernels.is_replaced(call.operator):  # these check the real lengths and offsets
        args, kwargs = memory.map_tensors(_meta_if_float, (call.args, call.kwargs))
        return host_kernels.find(call.operator)(*args, **kwargs)
    if any(index.dtype == torch.bool for index in call.indices):
        return memory.to_meta(call["self"])[_without_masks(call["indices"])]
    key = (call.operator, _cache_key(call.args), _cache_key(list(call.kwargs.items())))
    if key not in _layouts:
        args, kwargs = memory.map_tensors(_meta_unless_scalar, (call.args, call.kwargs))
        if "device" in kwargs:
            kwargs["device"] = torch.device("meta")
        _layouts[key] = call.operator.overload(*args, **kwargs)
    return _layouts[key]


def _meta_if_float(tensor: Tensor) -> Tensor:
    return memory.to_meta(tensor) if tensor.is_floating_point() else memory.to_host(tensor)


def _meta_unless_scalar(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_cpu and tensor.dim() == 0 else memory.to_meta(tensor)


def _without_masks(indices: list[Tensor | None]) -> tuple[Any, ...]:
    plain: list[Any] = []
    for index in indices:
        if index is None:
            plain.append(slice(None))
        elif index.dtype == torch.bool:
            plain += memory.to_host(index).nonzero(as_tuple=True)
        else:
            plain.append(memory.to_host(index))
    return tuple(plain)


def _ones_if_virtual(tensor: Tensor) -> Tensor:
    if memory.is_virtual(tensor):
        return torch.ones((), dtype=tensor.dtype).expand(tensor.shape)
    return memory.to_host(tensor)


def _new_output(call: Call, layout: Tensor) -> Tensor:
    if layout.is_floating_point() or should_be_virtual(layout):
        return memory.to_device(layout)
    values = torch.empty_strided(layout.shape, layout.stride(), dtype=layout.dtype).zero_()
    if call.name in ("topk", "sort"):
        scores = torch.rand(call["self"].shape, generator=_generator)
        values.copy_(scores.topk(layout.size(call["dim"]), call["dim"]).indices)
    elif torch.Tag.pointwise in call.operator.overload.tags and not call.written:  # a comparison
        args, kwargs = memory.map_tensors(_ones_if_virtual, (call.args, call.kwargs))
        values.copy_(call.operator.overload(*args, **kwargs))
    return memory.to_device(values)
