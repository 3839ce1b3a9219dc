"""Answers what torch's C++ would ask the CUDA driver, by replacing virtual methods of its CUDAHooks."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_bool, c_int8, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch

from simulated import pinned

# Slots in the vtable, in the order of ATen/detail/AcceleratorHooksInterface.h.
HAS_PRIMARY_CONTEXT, INIT, IS_PINNED_POINTER, PINNED_ALLOCATOR = 4, 5, 11, 12
HOOKS_SLOTS = 96  # more than it has
HEADER_SLOTS = 2  # the offset and the type information that precede a vtable
# The same for c10/core/Allocator.h.
ALLOCATE, RAW_DELETER, ALLOCATOR_SLOTS = 2, 4, 6


class DataPtr(ctypes.Structure):
    """c10::DataPtr, as libstdc++ lays it out."""

    _fields_ = (
        ("data", c_void_p),
        ("deleter", c_void_p),
        ("context", c_void_p),
        ("device_type", c_int8),
        ("device_index", c_int8),
    )


def _immortal(value: Any) -> Any:
    """C++ keeps its address until after Python has cleared this module."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def _callback(signature: Any, function: Any) -> int:
    return ctypes.cast(_immortal(signature(function)), c_void_p).value


def _pinned_allocator() -> int:
    """The address of a c10::Allocator."""
    free = _callback(CFUNCTYPE(None, c_void_p), pinned.allocated.pop)

    def allocate(result: int, this: int, nbytes: int) -> int:
        address = pinned.allocate(nbytes)
        ctypes.cast(result, POINTER(DataPtr))[0] = DataPtr(address, free, address, 0, -1)
        return result

    table = _immortal((c_void_p * ALLOCATOR_SLOTS)())
    table[ALLOCATE] = _callback(CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_size_t), allocate)
    table[RAW_DELETER] = _callback(CFUNCTYPE(c_void_p, c_void_p), lambda this: free)
    return ctypes.addressof(_immortal(c_void_p(ctypes.addressof(table))))


def install() -> None:
    torch._C._ensureCUDADeviceGuardSet()  # a guard that does nothing, which is enough for autograd's engine
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so"))
    get_hooks = library._ZN2at6detail12getCUDAHooksEv  # at::detail::getCUDAHooks()
    get_hooks.restype = POINTER(c_void_p)
    hooks = get_hooks()

    allocator = _pinned_allocator()
    methods = {
        HAS_PRIMARY_CONTEXT: _callback(CFUNCTYPE(c_bool, c_void_p, c_int8), lambda this, index: index == 0),
        INIT: _callback(CFUNCTYPE(None, c_void_p), lambda this: None),
        IS_PINNED_POINTER: _callback(
            CFUNCTYPE(c_bool, c_void_p, c_void_p), lambda this, address: pinned.is_pinned(address or 0)
        ),
        PINNED_ALLOCATOR: _callback(CFUNCTYPE(c_void_p, c_void_p), lambda this: allocator),
    }
    header_bytes = HEADER_SLOTS * ctypes.sizeof(c_void_p)
    Table = c_void_p * HOOKS_SLOTS
    table = _immortal(Table(*Table.from_address(hooks[0] - header_bytes)))  # the original is read-only
    for slot, method in methods.items():
        table[HEADER_SLOTS + slot] = method
    hooks[0] = ctypes.addressof(table) + header_bytes
