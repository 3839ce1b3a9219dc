"""torch.compile on the device: Inductor generates its kernels for sm_90, and Triton's interpreter runs them."""

import getpass
import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from simulated import capture, dry_mode, ledger, memory, triton_compiler
from simulated.triton_compiler import Specialization

# The interpreter pays for each operation of each program, so it wants few programs, of blocks that fit a cache.
RUN_ELEMENTS = 1 << 17
SAMPLE_ELEMENTS = 1 << 14
PLAIN_GRIDS = {"Grid1D", "Grid2D", "Grid3D", "Grid2DWithYZOverflow", "MixOrderReductionGrid"}

is_eager = False


def set_eager(eager: bool) -> None:
    global is_eager
    if eager != is_eager:
        torch.compiler.set_stance("force_eager" if eager else "default")
    is_eager = eager


@contextmanager
def eager_regions(eager: bool = True) -> Iterator[None]:
    """Compiled functions run eagerly, which saves compiling them in tests of something else."""
    before = is_eager
    set_eager(eager)
    try:
        yield
    finally:
        set_eager(before)


def _next_power_of_two(number: int) -> int:
    return 1 << max(0, number - 1).bit_length()


class GeneratedKernel:
    """Takes the place of Inductor's autotuner around one kernel."""

    def __init__(self, autotuner: Any) -> None:
        self.function, self.meta = autotuner.fn, autotuner.inductor_meta
        self.config = autotuner.configs[0]
        self.signature = autotuner.triton_meta["signature"]
        self.constants = autotuner.triton_meta["constants"]
        self.has_plain_grid = self.meta["grid_type"] in PLAIN_GRIDS
        self.traffic: dict[Any, Any] = {}
        self.specialization = Specialization(
            self.function,
            self.signature,
            self.constants | self.config.kwargs,
            hints=autotuner.triton_meta["configs"][0],
            options={"num_warps": self.config.num_warps, "num_stages": self.config.num_stages, "debug": True},
        )

    def run(self, *values: Any, stream: Any = None, **options: Any) -> None:
        capture.launch_or_record(self._run, *values)

    def _run(self, *values: Any) -> None:
        from simulated import triton_interpreter, triton_traffic

        triton_compiler.remember(self.specialization)
        names = [name for name in self.function.arg_names if name not in self.config.kwargs]
        arguments = dict(zip(names + self.meta.get("extra_launcher_args", []), values, strict=True))
        with torch._C.DisableTorchFunction():
            if ledger.is_recording():
                key = tuple(value.shape if torch.is_tensor(value) else value for value in values)
                if key not in self.traffic:
                    launch = self._launch(arguments, SAMPLE_ELEMENTS)
                    # In other grids a program may wait for another, so none can run alone.
                    estimate = triton_traffic.sample if self.has_plain_grid else triton_traffic.whole_tensors
                    self.traffic[key] = estimate(launch)
                self.traffic[key].note(self.function.__name__)
            if any(memory.is_virtual(tensor) for tensor in memory.tensors_in(values)):
                for name, value in arguments.items():
                    if "out_ptr" in name:
                        dry_mode.forget_values(value)
            else:
                triton_interpreter.run(self._launch(arguments, RUN_ELEMENTS))

    def _launch(self, arguments: dict[str, Any], elements: int) -> Any:
        from torch._inductor.runtime.triton_heuristics import GridExpr

        from simulated.triton_interpreter import Launch

        blocks = dict(self.config.kwargs)
        if self.has_plain_grid:
            blocks |= self._large_blocks(arguments, elements)
        numbers = {name: value for name, value in arguments.items() if not torch.is_tensor(value)}
        grid = GridExpr.from_meta(self.meta, blocks).eval_slow(numbers | blocks)
        everything = self.constants | arguments | blocks
        ordered = {name: everything[name] for name in self.function.arg_names}
        return Launch(self.function, ordered, self.signature, grid)

    def _large_blocks(self, arguments: dict[str, Any], elements: int) -> dict[str, int]:
        blocks = {}
        for axis in ("r1_", "r0_", "x", "y", "z"):  # from the innermost
            if f"{axis}numel" not in arguments:
                continue
            numel, name = arguments[f"{axis}numel"], f"{axis.upper()}BLOCK"
            size = _next_power_of_two(numel)
            if name in self.config.kwargs:  # a persistent reduction fixes its own
                size = min(size, elements)
                if f"{axis}mask = {axis}index <" not in self.function.src:
                    size = math.gcd(size, numel)  # Inductor dropped the mask, so blocks must fit exactly
                if axis == "x" and "RSPLIT_SIZE" in self.config.kwargs:
                    size = math.gcd(size, self.config.kwargs["RSPLIT_SIZE"])
                blocks[name] = size
            elements = max(1, elements // size)
        return blocks


def _load_kernel(async_compile: Any, name: str, source: str, device_str: str = "cuda") -> GeneratedKernel:
    from torch._inductor.codecache import PyCodeCache

    return GeneratedKernel(getattr(PyCodeCache.load(source), name))


def _empty_strided(size: Any, stride: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device=memory.DEVICE)


def install() -> None:
    # Apart from the cache of real runs, which must never meet these entries.
    cache = Path(tempfile.gettempdir()) / f"torchinductor_simulated_{getpass.getuser()}"
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    os.environ["TRITON_CACHE_DIR"] = str(cache / "triton")

    from simulated import triton_jit

    triton_jit.install()

    from torch._inductor import config
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.runtime import triton_helpers

    # Defaults, because an assigned setting holds only on the thread that assigned it.
    config._config["compile_threads"].default = 1
    config._config["shape_padding"].default = False  # it decides by timing matmuls
    AsyncCompile.triton = _load_kernel
    triton_helpers.set_driver_to_gpu = lambda: None
    # Generated code calls these directly, past the dispatcher.
    torch._C._dynamo.guards._empty_strided_cuda = _empty_strided
    torch._C._cuda_getCurrentRawStream = lambda device: 0
