"""Runs a Triton kernel in Triton's interpreter, directly on the device's memory.

TRITON_INTERPRET stays unset, so that the same kernels can also be compiled.
"""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle
from triton.runtime.jit import JITFunction

from simulated import memory, triton_math
from simulated.triton_memory import CheckedMemory

builder = interpreter.interpreter_builder
_lock = threading.RLock()  # the interpreter's state is global
_ABSENT = object()
DOT_PRECISIONS = ("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6")  # an H100's; all are computed in float32 here


@dataclass
class Launch:
    function: JITFunction
    arguments: dict[str, Any]
    signature: dict[str, str]
    grid: tuple[int, int, int]

    def __post_init__(self) -> None:
        self.tensors = {name: value for name, value in self.arguments.items() if isinstance(value, Tensor)}
        for name, tensor in self.tensors.items():
            if not tensor.is_cuda and not tensor.is_pinned():
                raise ValueError(f"Pointer argument {name} cannot be accessed from Triton (cpu tensor?)")


@contextmanager
def replacing(replacements: Iterable[tuple[Any, str, Any]]) -> Iterator[None]:
    """Set attributes for a while. `mock.patch` is too slow for hundreds of them at every launch."""
    originals = []
    for owner, name, value in replacements:
        originals.append((owner, name, vars(owner).get(name, _ABSENT)))
        setattr(owner, name, value)
    try:
        yield
    finally:
        for owner, name, value in reversed(originals):
            if value is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, value)


_rewritten: dict[Callable[..., Any], Callable[..., Any]] = {}


class _LoopIndex(int):
    """In a compiled kernel it is a tensor, and so can be cast."""

    def to(self, dtype: tl.dtype) -> tl.tensor:
        return interpreter.interpreter_semantic.to_tensor(int(self)).to(dtype)


def _rewrite(function: Callable[..., Any]) -> Callable[..., Any]:
    plain = interpreter.FunctionRewriter(function).rewrite_ast()
    # A module's own `range`, such as that of triton.language, comes first.
    names = {"range": lambda *bounds: map(_LoopIndex, range(*bounds))} | plain.__globals__
    rewritten = FunctionType(plain.__code__, names, plain.__name__, plain.__defaults__, plain.__closure__)
    rewritten.__kwdefaults__ = plain.__kwdefaults__
    return rewritten


def _call(function: JITFunction, *args: Any, **kwargs: Any) -> Any:
    if function.fn not in _rewritten:
        _rewritten[function.fn] = _rewrite(function.fn)
    return _rewritten[function.fn](*args, **kwargs)


@cache
def _language_patches() -> list[tuple[Any, str, Any]]:
    """What the interpreter changes in `triton.language`, which it would search for again at every call."""
    scope = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    patches = [(owner, name, getattr(owner, name)) for owner, name, _ in scope._changes]
    scope.restore()
    return [*patches, *triton_math.libdevice_patches(), (JITFunction, "__call__", _call)]


def _kernel_value(value: Any, type_name: str) -> Any:
    if type_name == "constexpr":
        return value
    dtype = tl.str_to_ty(type_name, None)
    return tl.tensor(TensorHandle(np.array([value], dtype=interpreter._get_np_dtype(dtype)), dtype), dtype)


def run_programs(
    launch: Launch, programs: Iterable[tuple[int, ...]], addresses: dict[str, int], overrides: dict[str, Any]
) -> None:
    """Run some of a launch's programs, with its tensors at `addresses`, and some of the builder replaced."""
    values = {
        name: _kernel_value(addresses.get(name, value), launch.signature.get(name, "constexpr"))
        for name, value in launch.arguments.items()
    }
    patches = [(builder, name, value) for name, value in overrides.items()]
    with _lock, replacing([*_language_patches(), *patches]), np.errstate(all="ignore"):
        builder.set_grid_dim(*launch.grid)
        for program in programs:
            builder.set_grid_idx(*program)
            _call(launch.function, **values)


def run(launch: Launch, programs: Iterable[tuple[int, ...]] | None = None) -> None:
    """By default, the whole grid."""
    views = {name: memory.to_host(tensor) for name, tensor in launch.tensors.items()}
    addresses = {name: view.data_ptr() for name, view in views.items()}
    overrides = CheckedMemory(launch.function.__name__, views.values()).overrides()
    run_programs(launch, programs or itertools.product(*map(range, launch.grid)), addresses, overrides)


def install() -> None:
    # `debug` turns on Inductor's checks of indirect indices. Checking for overflow would triple the time.
    builder.options = interpreter.InterpreterOptions(
        debug=True, sanitize_overflow=False, allowed_dot_input_precisions=DOT_PRECISIONS
    )
    triton_math.install()
