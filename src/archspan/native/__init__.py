"""Fused CPU kernels, compiled once for this processor. Without a C++ compiler, callers use torch's operators."""

import ctypes
import hashlib
import os
import platform
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

HERE = Path(__file__).parent
FLAGS = (
    "-std=c++17",
    "-O2",
    "-fno-tree-loop-distribute-patterns",
    "-fno-strict-aliasing",
    "-march=native",
    "-ffp-contract=fast",
    "-fopenmp",
    "-shared",
    "-fPIC",
)
TYPES = {torch.float32: "float", torch.bfloat16: "bfloat16"}


@cache
def library() -> ctypes.CDLL | None:
    compiler = os.environ.get("CXX", "c++")
    sources = [path.read_text() for path in sorted(HERE.iterdir()) if path.suffix in (".h", ".cpp")]
    recipe = repr(
        (sources, compiler, FLAGS, platform.platform(), sorted(torch.cpu.get_capabilities().items()))
    )
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "archspan"
    path = folder / f"kernels-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so"
    try:
        if not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as scratch:  # several ranks may compile at once
                draft = Path(scratch) / path.name
                subprocess.run(
                    [compiler, *FLAGS, HERE / "kernels.cpp", "-o", draft], check=True, capture_output=True
                )
                draft.replace(path)
        return ctypes.CDLL(str(path))
    except (OSError, subprocess.CalledProcessError):
        return None


def applies(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in TYPES and library() is not None


def run(name: str, first: Tensor, *rest: Tensor | int | float | None) -> None:
    """Call the kernel for `first`'s dtype. Tensors go as pointers, so the caller answers for their layout."""
    arguments = (first, *rest)
    kernel = _kernel(name, first.dtype, tuple(map(type, arguments)))
    kernel(*[value.data_ptr() if isinstance(value, Tensor) else value for value in arguments])


@cache
def _kernel(name: str, dtype: torch.dtype, kinds: tuple[type, ...]) -> Callable[..., None]:
    loaded = library()
    assert loaded is not None
    scalars: dict[type, Any] = {float: ctypes.c_float, int: ctypes.c_int64, bool: ctypes.c_int64}
    return ctypes.CFUNCTYPE(None, *(scalars.get(kind, ctypes.c_void_p) for kind in kinds)).in_dll(
        loaded, f"{name}_{TYPES[dtype]}"
    )
