"""Launches hand-written `@triton.jit` kernels on the device."""

import inspect
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction, mangle_type

from simulated import (
    capture,
    ledger,
    memory,
    paged_traffic,
    triton_compiler,
    triton_interpreter,
    triton_traffic,
)
from simulated.cuda_module import PROPERTIES
from simulated.triton_compiler import Specialization

COMPILER_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion", "debug")


class Driver:
    utils = SimpleNamespace(
        get_device_properties=lambda device: {
            "multiprocessor_count": PROPERTIES.multi_processor_count,
            "max_shared_mem": PROPERTIES.shared_memory_per_block_optin,
        }
    )

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: Any = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return memory.DEVICE

    def get_benchmarker(self) -> Any:
        """All of an autotuner's configs tie, so it takes the first."""
        return lambda kernel, quantiles, **options: [0.0] * len(quantiles)


def _specialize(function: JITFunction, arguments: dict[str, Any], options: dict[str, Any]) -> Specialization:
    signature, constants, hints = {}, {}, {}
    for parameter in function.params:
        value = arguments[parameter.name]
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        signature[parameter.name] = parameter.annotation_type or mangle_type(value)
        number = value.data_ptr() if torch.is_tensor(value) else value
        if type(number) is int and number % 16 == 0 and not parameter.do_not_specialize:
            hints[parameter.num,] = [["tt.divisibility", 16]]
    return Specialization(function, signature, constants, hints, options)


def _run(function: JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    options = {name: kwargs[name] for name in COMPILER_OPTIONS if kwargs.get(name) is not None}
    kwargs = {
        name: value
        for name, value in kwargs.items()
        if name in function.arg_names or name not in COMPILER_OPTIONS
    }
    bound = inspect.signature(function.fn).bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = dict(bound.arguments)
    specialization = _specialize(function, arguments, options)
    triton_compiler.remember(specialization)
    if warmup:
        return
    sizes = tuple(grid(arguments) if callable(grid) else grid)
    launch = triton_interpreter.Launch(function, arguments, specialization.signature, (*sizes, 1, 1)[:3])
    capture.launch_or_record(_launch, function, arguments, launch.signature, launch.grid)


def _launch(
    function: JITFunction, arguments: dict[str, Any], signature: dict[str, str], grid: tuple[int, int, int]
) -> None:
    launch = triton_interpreter.Launch(function, arguments, signature, grid)
    with torch._C.DisableTorchFunction():
        if ledger.is_recording():
            triton_traffic.estimate(launch).note(function.__name__)
        if not any(memory.is_virtual(tensor) for tensor in launch.tensors.values()):
            is_paged = paged_traffic.is_paged_attention(launch)
            triton_interpreter.run(launch, paged_traffic.programs_to_run(launch) if is_paged else None)


def install() -> None:
    triton.runtime.driver.set_active(Driver())
    triton_interpreter.install()
    JITFunction.run = _run
