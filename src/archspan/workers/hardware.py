"""What a rank's device can do, and how much of it is in use."""

import ctypes
import platform
import resource
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil
import torch

from archspan.device import current_device, resolve_dtype
from archspan.engine.memory import Device
from archspan.files import appears

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h


@dataclass(frozen=True)
class Hardware:
    device: str
    dtype: str
    matrix_rate: float  # FLOP/s
    name: str = ""  # of a GPU


class Probe:
    """Stands on each rank before its worker, whose settings depend on what it finds."""

    def device(self, neighbours: int) -> Device:
        return local_device(current_device().type, neighbours)

    def dtype(self, name: str) -> torch.dtype:
        return resolve_dtype(name)

    def sees(self, path: Path) -> bool:
        return appears(path)


def local_device(kind: str, ranks: int) -> Device:
    """One rank's, of the `ranks` on this machine."""
    if kind == "cuda":
        return Device(kind, torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory)
    return Device(kind, psutil.virtual_memory().total // ranks)


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, which then zeroes them again for every activation."""
    if current_device().type == "cpu" and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


@cache
def matrix_rate(dtype: torch.dtype) -> float:
    """The best of a few large matmuls: the yardstick for utilisation."""
    return _best_matmul_rate(8192 if current_device().type == "cuda" else 1536, dtype)


def present_rate(dtype: torch.dtype) -> float | None:
    """The same within a few milliseconds. No other rank and no data have a part in it, so it shows a slow device.

    None if the GPU has no room for it, as when servers that share the GPU have filled it.
    """
    if current_device().type != "cuda":
        return _best_matmul_rate(256, dtype)
    reserved = torch.cuda.memory_reserved()
    try:
        return _best_matmul_rate(6144, dtype)
    except torch.OutOfMemoryError:
        return None
    finally:
        # This rank may have left the GPU to another process, which cannot use what torch has cached.
        if torch.cuda.memory_reserved() > reserved:
            torch.cuda.empty_cache()


def _best_matmul_rate(size: int, dtype: torch.dtype) -> float:
    matrix = torch.ones(size, size, dtype=dtype, device=current_device())
    seconds: list[float] = []
    while len(seconds) < 6 and sum(seconds[1:]) < 0.2:
        started = time.perf_counter()
        torch.nn.functional.linear(matrix, matrix)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def peak_memory() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if platform.system() == "Darwin" else peak * 1024  # Linux counts KiB
