"""Loads, stores and atomics for Triton's interpreter. Its own are slow, and follow a wild pointer anywhere."""

import ctypes
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from simulated import triton_math

AnyBytes = ctypes.c_char * (1 << 47)  # one type for all lengths, since ctypes makes a class for each


def active_lanes(pointers: TensorHandle, mask: TensorHandle) -> np.ndarray:
    return np.broadcast_to(mask.data.astype(bool, copy=False), pointers.data.shape)


class CheckedMemory:
    """Each access must stay inside the storage of one of the kernel's arguments."""

    def __init__(self, kernel_name: str, host_tensors: Iterable[Tensor]) -> None:
        self.kernel_name = kernel_name
        storages = [tensor.untyped_storage() for tensor in host_tensors]
        self.ranges = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]

    def overrides(self) -> dict[str, Any]:
        return {
            "create_masked_load": self.load,
            "create_masked_store": self.store,
            "create_atomic_rmw": self.update,
        }

    def _window(self, addresses: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
        """An array over the memory that the addresses span, and their indices in it."""
        addresses = addresses.view(np.int64)
        start, stop = int(addresses.min()), int(addresses.max()) + dtype.itemsize
        if not any(low <= start and stop <= high for low, high in self.ranges):
            raise RuntimeError(f"CUDA error: an illegal memory access in {self.kernel_name}.")
        window = np.frombuffer(AnyBytes.from_address(start), dtype, (stop - start) // dtype.itemsize)
        return window, (addresses - start) >> (dtype.itemsize.bit_length() - 1)

    def load(self, pointers: TensorHandle, mask: TensorHandle, other: Any, *_: Any) -> TensorHandle:
        element, active = pointers.get_element_ty(), active_lanes(pointers, mask)
        dtype = interpreter._get_np_dtype(element)
        if active.all():
            window, indices = self._window(pointers.data, dtype)
            return TensorHandle(window.take(indices), element)
        values = np.zeros(active.shape, dtype)
        if other is not None:
            values[...] = other.data
        if active.any():
            window, indices = self._window(pointers.data[active], dtype)
            values[active] = window.take(indices)
        return TensorHandle(values, element)

    def store(self, pointers: TensorHandle, value: TensorHandle, mask: TensorHandle, *_: Any) -> None:
        active = active_lanes(pointers, mask)
        addresses, values = pointers.data, np.broadcast_to(value.data, active.shape)
        if not active.all():
            addresses, values = addresses[active], values[active]
        if addresses.size:
            window, indices = self._window(addresses, interpreter._get_np_dtype(pointers.get_element_ty()))
            window[indices] = values

    def update(
        self, operation: Any, pointers: TensorHandle, value: TensorHandle, mask: TensorHandle, *rest: Any
    ) -> Any:
        before = self.load(pointers, mask, None)
        if not triton_math.is_bfloat16(value):
            builder = interpreter.interpreter_builder
            return InterpreterBuilder.create_atomic_rmw(builder, operation, pointers, value, mask, *rest)
        # The only atomic on bfloat16 is addition. This rounds once a block, where a GPU rounds every time.
        active = active_lanes(pointers, mask)
        if active.any():
            window, indices = self._window(pointers.data[active], value.data.dtype)
            targets, positions = np.unique(indices, return_inverse=True)
            sums = np.bincount(positions, weights=triton_math.widen(value).data[active])
            old = triton_math.widen(TensorHandle(window[targets], value.dtype))
            window[targets] = triton_math.round_to_bfloat16(old.data + sums).data
        return before
