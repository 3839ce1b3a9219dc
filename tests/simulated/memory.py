"""Device memory: CUDA storages whose bytes lie in host storages, or nowhere if they are virtual."""

import copy
import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

DEVICE = torch.device("cuda", 0)
ALIGNMENT = 512  # of the CUDA allocator's blocks


@dataclass
class Usage:
    live: int = 0
    peak: int = 0
    next_virtual_address: int = 1 << 56  # beyond all real memory


usage = Usage()
serials = itertools.count()


class Allocation:
    def __init__(self, host: UntypedStorage | None, nbytes: int, address: int = 0) -> None:
        self.host, self.nbytes, self.address, self.serial = host, nbytes, address, next(serials)
        self.usage = usage  # the module's names may be gone when the last tensor is freed
        usage.live += nbytes
        usage.peak = max(usage.peak, usage.live)

    def __del__(self) -> None:
        self.usage.live -= self.nbytes

    def uncounted_twin(self) -> "Allocation":
        twin = copy.copy(self)
        twin.usage = Usage()
        return twin


by_address: weakref.WeakValueDictionary[int, Allocation] = weakref.WeakValueDictionary()


def _storage_at(address: int, nbytes: int) -> UntypedStorage:
    return torch._C._construct_storage_from_data_pointer(address, DEVICE, nbytes)


def storage_over(host: UntypedStorage | None, nbytes: int) -> UntypedStorage:
    if host is None:
        address = usage.next_virtual_address
        usage.next_virtual_address += (nbytes // ALIGNMENT + 1) * ALIGNMENT
    else:
        address = host.data_ptr()
    # torch asks the driver for the device of a null pointer.
    storage = _storage_at(address or ALIGNMENT, nbytes)
    # torch keeps this object for as long as the storage.
    storage.allocation = by_address[address] = Allocation(host, nbytes, address)
    return storage


def to_device(tensor: Tensor) -> Tensor:
    """A CUDA tensor over a host tensor's memory. A meta tensor becomes a virtual one."""
    host = tensor.untyped_storage()
    storage = storage_over(None if tensor.is_meta else host, host.nbytes())
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(layout_of(tensor), storage)


def layout_of(tensor: Tensor) -> dict[str, Any]:
    return {
        "dtype": tensor.dtype,
        "size": list(tensor.shape),
        "stride": list(tensor.stride()),
        "storage_offset": tensor.storage_offset(),
    }


def tensor_in(allocation: Allocation, layout: dict[str, Any]) -> Tensor:
    storage = _storage_at(allocation.address or ALIGNMENT, allocation.nbytes)
    storage.allocation = allocation
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(layout, storage)


def allocation_of(tensor: Tensor) -> Allocation:
    allocation = tensor.untyped_storage().allocation
    if not allocation.nbytes and tensor.numel():
        raise RuntimeError("CUDA error: an illegal memory access. The tensor's storage was freed.")
    return allocation


def is_virtual(tensor: Tensor) -> bool:
    return tensor.is_cuda and allocation_of(tensor).host is None


def to_host(tensor: Tensor) -> Tensor:
    """A CPU tensor over a CUDA tensor's memory."""
    if not tensor.is_cuda:
        return tensor
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return view.set_(allocation_of(tensor).host, tensor.storage_offset(), tensor.shape, tensor.stride())


def to_meta(tensor: Tensor) -> Tensor:
    elements = tensor.untyped_storage().nbytes() // tensor.element_size()
    whole = torch.empty(elements, dtype=tensor.dtype, device="meta")
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def replace_storage(storage: UntypedStorage, other: UntypedStorage) -> None:
    """In place, so that every view follows. torch swaps storages only if one is empty or their sizes match."""
    storage._swap_data_ptr_(_storage_at(ALIGNMENT, 0))
    storage._swap_data_ptr_(other)
    storage.allocation = other.allocation


def touched_bytes(tensor: Tensor) -> int:
    """A broadcast dimension is read once."""
    if not tensor.numel():
        return 0
    nbytes = tensor.element_size()
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        if stride:
            nbytes *= size
    return nbytes


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, dict):
        yield from tensors_in(list(value.values()))


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Several times quicker than a pytree, which matters once for every operator."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list):
        return [map_tensors(function, item) for item in value]
    if isinstance(value, tuple):
        return tuple(map_tensors(function, item) for item in value)
    if isinstance(value, dict):
        return {name: map_tensors(function, item) for name, item in value.items()}
    return value
