"""Lets Megatron-Core run on a CPU. Only Megatron's own modules see any of this."""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import ModuleType

import torch
from torch.distributed import ProcessGroup, Work
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")
FACTORIES = ("arange", "empty", "empty_like", "full", "ones", "tensor", "zeros", "zeros_like")


class _Overlay(ModuleType):
    """A module with some names replaced."""

    def __init__(self, base: ModuleType, **replaced: object) -> None:
        super().__init__(base.__name__)
        vars(self).update(replaced, _base=base)

    def __getattr__(self, name: str) -> object:
        return getattr(self._base, name)


class _Immediate:
    """A stream or an event. CPU work is complete when its call returns, so there is nothing to wait for."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def _nothing(self, *args: object) -> "_Immediate":
        return self

    wait = wait_stream = wait_event = record = record_event = synchronize = _nothing


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def create(*args: object, **kwargs: object) -> torch.Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = CPU
        return factory(*args, **kwargs)

    return create


def _unless_alone(collective: Callable[..., Work | None]) -> Callable[..., Work | None]:
    """Even for one rank, gloo copies the whole buffer, on a thread whose own workers then slow ours."""

    def call(
        output: torch.Tensor, given: torch.Tensor, *, group: ProcessGroup, **options: object
    ) -> Work | None:
        is_in_place = group.size() == 1 and output.data_ptr() == given.data_ptr()
        return None if is_in_place else collective(output, given, group=group, **options)

    return call


def install() -> None:
    """Give each imported Megatron module a `torch` whose `cuda` means the CPU."""
    cuda = _Overlay(
        torch.cuda,
        current_device=lambda: CPU,
        synchronize=lambda *args: None,
        Stream=_Immediate,
        Event=_Immediate,
        current_stream=_Immediate,
        stream=lambda stream: contextlib.nullcontext(),
        is_current_stream_capturing=lambda: False,
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=torch.get_rng_state,
    )
    factories = {name: _on_cpu(getattr(torch, name)) for name in FACTORIES}
    overlay = _Overlay(torch, cuda=cuda, **factories)
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and vars(module).get("torch") is torch:
            vars(module)["torch"] = overlay
    buffers = vars(sys.modules["megatron.core.distributed.param_and_grad_buffer"])
    for name in ("dist_all_gather_func", "dist_reduce_scatter_func"):
        buffers[name] = _unless_alone(buffers[name])
    vars(sys.modules["megatron.core.tensor_parallel.random"]).update(
        _get_cuda_rng_state=lambda *args, **kwargs: torch.get_rng_state(),
        _set_cuda_rng_state=lambda state, *args, **kwargs: torch.set_rng_state(state),
    )


class TensorMethods(TorchFunctionMode):
    """Megatron's constructors call `.cuda()` and compare `.type()` with CUDA names."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func is torch.Tensor.cuda:
            return args[0]
        result = func(*args, **(kwargs or {}))
        if func is torch.Tensor.type and isinstance(result, str):
            return result.replace("torch.", "torch.cuda.")
        return result
