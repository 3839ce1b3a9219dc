"""Replaces every CUDA kernel with one that checks devices, runs on the host, and writes to the ledger."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from simulated import accounting, allocator, capture, collectives, dry_mode, host_kernels, ledger, memory
from simulated.call import Call, Operator

# These have one kernel for all devices, which would go on to the driver.
ALSO_REPLACED = {"aten::copy_", "aten::convolution"}
# These never touch memory.
KEPT = {"set_", "is_set_to", "_efficientzerotensor", "record_stream"}

_libraries: dict[str, torch.library.Library] = {}  # a library's kernels last as long as it does


def _check_devices(call: Call) -> None:
    if call.name == "copy_":
        return
    for tensor in call.tensors:
        if tensor.is_cuda:
            continue
        is_scalar = tensor.dim() == 0 and not any(tensor is other for other in call.written)
        is_index = any(tensor is index for index in call.indices) and call["self"].is_cuda
        if not is_scalar and not is_index:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {call.operator.overload} at "
                f"{ledger.current_place()} got one of shape {tuple(tensor.shape)} on {tensor.device}."
            )


def _run_on_host(call: Call) -> Any:
    views = {id(tensor): memory.to_host(tensor) for tensor in call.tensors}
    args, kwargs = memory.map_tensors(lambda tensor: views[id(tensor)], (call.args, call.kwargs))
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    result = host_kernels.find(call.operator)(*args, **kwargs)
    for tensor in call.written:
        if views[id(tensor)].shape != tensor.shape:  # an `out` that the kernel resized
            tensor.data = memory.to_device(views[id(tensor)])
    originals = {id(views[id(tensor)]): tensor for tensor in call.tensors}

    def back_to_device(tensor: Tensor) -> Tensor:
        return originals[id(tensor)] if id(tensor) in originals else memory.to_device(tensor)

    return memory.map_tensors(back_to_device, result)


def _kernel(operator: Operator, *args: Any, **kwargs: Any) -> Any:
    args = tuple(
        torch.tensor(value)
        if isinstance(value, int | float) and index in operator.tensor_positions
        else value
        for index, value in enumerate(args)
    )
    call = Call(operator, args, kwargs)
    _check_devices(call)
    if reason := accounting.sync_reason(call):
        ledger.note_sync(reason)
    if active := capture.current():
        return _record(active, call)
    return collectives.run(call) if operator.namespace == "c10d" else _run(call)


def _run(call: Call) -> Any:
    result = dry_mode.run(call) if dry_mode.applies_to(call) else _run_on_host(call)
    if ledger.is_recording():
        accounting.account(call, result)
    return result


def _record(active: capture.Capture, call: Call) -> Any:
    """Its new outputs are unset until a replay."""
    if accounting.is_host_copy(call) and not all(
        tensor.is_cuda or tensor.is_pinned() for tensor in call.tensors
    ):
        active.refuse("a copy from pageable memory")
    outputs = None
    if call.operator.namespace == "c10d":
        result = collectives.skip(call)
    elif call.written:
        if "out" in call.kwargs and not call.written[0].numel():
            call.written[0].data = _unset_outputs(active, call)
        returns = len(call.operator.schema.returns)
        result = tuple(call.written) if returns > 1 else call.written[0] if returns else None
    else:
        result = outputs = _unset_outputs(active, call)
    active.add(partial(_replay, call.operator), call.args, call.kwargs, outputs)
    return result


def _unset_outputs(active: capture.Capture, call: Call) -> Any:
    def with_valid_offsets(tensor: Tensor) -> Tensor:
        is_unset = active.owns(tensor) and not tensor.is_floating_point()
        return memory.to_device(torch.zeros_like(tensor, device="cpu")) if is_unset else tensor

    def allocate(layout: Tensor) -> Tensor:
        return torch.empty_strided(layout.shape, layout.stride(), dtype=layout.dtype, device=memory.DEVICE)

    if not call.operator.schema.returns:
        return None
    if host_kernels.is_replaced(call.operator):  # these read their integers to check them
        call = Call(call.operator, *memory.map_tensors(with_valid_offsets, (call.args, call.kwargs)))
    return memory.map_tensors(allocate, dry_mode.output_layouts(call))


def _replay(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: Any) -> None:
    call = Call(operator, args, kwargs)
    if operator.namespace == "c10d":
        collectives.run_to_the_end(call)
        return
    result = _run(call)
    for output, value in zip(memory.tensors_in(outputs), memory.tensors_in(result), strict=False):
        if memory.is_virtual(value):
            dry_mode.forget_values(output)
        elif not memory.is_virtual(output):
            memory.to_host(output).copy_(memory.to_host(value))


def _without_modes(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """A caller's `with torch.device(...)` must not reach the host tensors that a kernel makes."""

    def run(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return kernel(*args, **kwargs)

    return run


def _replacement(full_name: str) -> Callable[..., Any] | None:
    if full_name in allocator.KERNELS:
        return allocator.KERNELS[full_name]
    if full_name not in ALSO_REPLACED and not torch._C._dispatch_has_kernel_for_dispatch_key(
        full_name, "CUDA"
    ):
        return None
    namespace, _, rest = full_name.partition("::")
    name, _, overload_name = rest.partition(".")
    overload = getattr(getattr(getattr(torch.ops, namespace), name), overload_name or "default")
    if name in KEPT or (namespace == "aten" and overload.is_view):
        return None
    return partial(_kernel, Operator(overload))


def install() -> None:
    _libraries.update({namespace: torch.library.Library(namespace, "IMPL") for namespace in ("aten", "c10d")})
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        for full_name in torch._C._dispatch_get_all_op_names():
            namespace, _, name = full_name.partition("::")
            if namespace in _libraries and (kernel := _replacement(full_name)):
                _libraries[namespace].impl(name, _without_modes(kernel), "CUDA", allow_override=True)
