"""Allocates and resizes device memory."""

from typing import Any

import torch
from torch import Tensor, UntypedStorage

from simulated import dry_mode, memory

CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
aten = torch.ops.aten


def _new_host_storage(nbytes: int) -> UntypedStorage:
    """All bits set is NaN in every float type, and -1 as an index. A dry run reads such memory on purpose."""
    return torch.full(
        (nbytes,), 0 if dry_mode.enabled else 255, dtype=torch.uint8, device="cpu"
    ).untyped_storage()


def _new_storage(nbytes: int) -> UntypedStorage:
    is_virtual = dry_mode.enabled and nbytes > dry_mode.LARGEST_REAL_FLOATS
    return memory.storage_over(None if is_virtual else _new_host_storage(nbytes), nbytes)


def _allocate(layout: Tensor) -> Tensor:
    if dry_mode.should_be_virtual(layout):
        return memory.to_device(layout)
    host = torch.empty(0, dtype=layout.dtype, device="cpu")
    host.set_(_new_host_storage(layout.untyped_storage().nbytes()), 0, layout.shape, layout.stride())
    return memory.to_device(host)


def _empty(size: list[int], *, dtype: Any = None, memory_format: Any = None, **options: Any) -> Tensor:
    _check_options(**options)
    return _allocate(torch.empty(size, dtype=dtype, memory_format=memory_format, device="meta"))


def _empty_strided(size: list[int], stride: list[int], *, dtype: Any = None, **options: Any) -> Tensor:
    _check_options(**options)
    return _allocate(torch.empty_strided(size, stride, dtype=dtype, device="meta"))


def _check_options(pin_memory: bool | None = None, **_: Any) -> None:
    if pin_memory:
        raise RuntimeError("Only dense CPU tensors can be pinned")


def _resize_storage(storage: UntypedStorage, nbytes: int) -> None:
    old = storage.allocation
    if nbytes == old.nbytes:
        return
    new = _new_storage(nbytes)
    kept = min(nbytes, old.nbytes)
    if kept and old.host is not None and new.allocation.host is not None:
        new.allocation.host[:kept].copy_(old.host[:kept])
    memory.replace_storage(storage, new)


def _resize(tensor: Tensor, size: list[int], **options: Any) -> Tensor:
    needed = (tensor.storage_offset() + torch.Size(size).numel()) * tensor.element_size()
    if needed > tensor.untyped_storage().nbytes():
        _resize_storage(tensor.untyped_storage(), needed)
    return aten.resize_.default.redispatch(CPU_KERNEL, tensor, size, **options)


def _set_storage(*arguments: Any) -> Tensor:
    return aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNEL, *arguments)


# The CPU's kernels for `resize_` and `set_` only write sizes and strides, if the storage is large enough.
KERNELS = {
    "aten::empty.memory_format": _empty,
    "aten::empty_strided": _empty_strided,
    "aten::resize_": _resize,
    "aten::set_.source_Storage_storage_offset": _set_storage,
}


def install() -> None:
    """Storages do not go through the dispatcher."""
    real_new, real_resize = UntypedStorage.__new__, UntypedStorage.resize_

    def new(cls: type, *arguments: Any, **options: Any) -> UntypedStorage:
        if torch.device(options.get("device") or "cpu").type == "cuda":
            return _new_storage(arguments[0] if arguments else 0)
        return real_new(cls, *arguments, **options)

    def resize(storage: UntypedStorage, nbytes: int) -> UntypedStorage:
        if storage.device.type != "cuda":
            return real_resize(storage, nbytes)
        _resize_storage(storage, nbytes)
        return storage

    UntypedStorage.__new__ = new
    UntypedStorage.resize_ = resize
