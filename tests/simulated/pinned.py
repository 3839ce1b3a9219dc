"""Pinned host memory, which here is ordinary memory at addresses that are remembered."""

import ctypes
import mmap
from typing import Any

MAP_NORESERVE = 0x4000  # a page takes memory only once it is written, so a dry run's buffers take none
ALREADY_REGISTERED, NOT_REGISTERED = 712, 713  # CUDA's error codes

allocated: dict[int, mmap.mmap] = {}
_registered: dict[int, int] = {}


def allocate(nbytes: int) -> int:
    """Removing the address from `allocated` frees it."""
    block = mmap.mmap(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(block))
    allocated[address] = block
    return address


def is_pinned(address: int) -> bool:
    sizes = {start: len(block) for start, block in allocated.copy().items()} | _registered
    return any(start <= address < start + nbytes for start, nbytes in sizes.items())


class Runtime:
    """What `torch.cuda.cudart()` gives."""

    cudaError = type("cudaError", (), {"success": 0})

    def cudaHostRegister(self, address: int, nbytes: int, flags: int) -> int:
        if is_pinned(address) or is_pinned(address + nbytes - 1):
            return ALREADY_REGISTERED
        _registered[address] = nbytes
        return 0

    def cudaHostUnregister(self, address: int) -> int:
        return NOT_REGISTERED if _registered.pop(address, None) is None else 0

    def cudaGetErrorString(self, error: Any) -> str:
        return f"CUDA error {error}"
