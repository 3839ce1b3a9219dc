"""`torch.cuda` for one H100. Work is complete when its call returns, so streams only mark syncs."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch

from simulated import capture, dry_mode, ledger, pinned
from simulated.memory import DEVICE, usage

PROPERTIES = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3 (simulated)",
    uuid="simulated",
    major=9,
    minor=0,
    total_memory=85_000_000_000,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    memory_clock_rate=2619000,
    memory_bus_width=5120,
    L2_cache_size=50 << 20,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
    gcnArchName="",
)
FREE_HOST_BYTES = 1 << 30  # what is offered as free, unless dry: a cache that fills it takes real memory


class Event:
    def __init__(self, *arguments: Any, **options: Any) -> None:
        self.time = None

    def record(self, stream: Any = None) -> None:
        self.time = time.perf_counter()

    def wait(self, stream: Any = None) -> None:
        pass

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        ledger.note_sync("Event.synchronize")

    def elapsed_time(self, end: "Event") -> float:
        """In the host's milliseconds."""
        return (end.time - self.time) * 1000


class Stream:
    device, device_index, cuda_stream = DEVICE, 0, 0

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self.outer: list[Stream] = []

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        pass

    def wait_stream(self, stream: "Stream") -> None:
        pass

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        ledger.note_sync("Stream.synchronize")

    def __enter__(self) -> "Stream":
        self.outer.append(_current.stream)
        _current.stream = self
        return self

    def __exit__(self, *_: object) -> None:
        _current.stream = self.outer.pop()


class _Current(threading.local):
    stream = Stream()


_current = _Current()


@contextmanager
def _use_stream(stream: Stream | None) -> Iterator[None]:
    with stream or _current.stream:
        yield


def _set_stream(stream: Stream) -> None:
    _current.stream = stream


def _free_and_total(device: Any = None) -> tuple[int, int]:
    free = PROPERTIES.total_memory - usage.live
    return free if dry_mode.enabled else min(free, FREE_HOST_BYTES), PROPERTIES.total_memory


def _memory_stats(device: Any = None) -> dict[str, int]:
    sizes = {"current": usage.live, "peak": usage.peak}
    return {f"{name}_bytes.all.{when}": sizes[when] for name in ("allocated", "reserved") for when in sizes}


def _reset_peak(device: Any = None) -> None:
    usage.peak = usage.live


def _rng_state(device: Any = None) -> torch.Tensor:
    """Dynamo asks for it, so nothing can be compiled during a capture."""
    if active := capture.current():
        active.refuse("reading the generator's state")
    return torch.get_rng_state()


def _constant(value: Any) -> Callable[..., Any]:
    """A new function each time, because Dynamo keys its rules by function."""
    return lambda *arguments, **options: value


def install() -> None:
    constants = {
        "is_available": True,
        "is_initialized": True,
        "device_count": 1,
        "current_device": 0,
        "_exchange_device": 0,
        "_maybe_exchange_device": 0,
        "get_device_properties": PROPERTIES,
        "get_device_name": PROPERTIES.name,
        "get_device_capability": (PROPERTIES.major, PROPERTIES.minor),
        "is_bf16_supported": True,
        "default_stream": _Current.stream,
        "cudart": pinned.Runtime(),
    }
    # Random operators draw from the CPU's generator.
    seeding = ("manual_seed", "manual_seed_all", "set_rng_state")
    constants |= dict.fromkeys(("init", "_lazy_init", "_lazy_call", "set_device", "empty_cache", *seeding))
    replacements = {name: _constant(value) for name, value in constants.items()} | {
        "Stream": Stream,
        "Event": Event,
        "stream": _use_stream,
        "set_stream": _set_stream,
        "current_stream": lambda device=None: _current.stream,
        "synchronize": lambda device=None: ledger.note_sync("synchronize"),
        "get_rng_state": _rng_state,
        "set_sync_debug_mode": ledger.set_sync_debug_mode,
        "get_sync_debug_mode": ledger.get_sync_debug_mode,
        "mem_get_info": _free_and_total,
        "memory_allocated": lambda device=None: usage.live,
        "memory_reserved": lambda device=None: usage.live,
        "max_memory_allocated": lambda device=None: usage.peak,
        "max_memory_reserved": lambda device=None: usage.peak,
        "memory_stats": _memory_stats,
        "reset_peak_memory_stats": _reset_peak,
    }
    for module in (torch.cuda, torch.cuda.random, torch.cuda.memory):
        for name, replacement in replacements.items():
            if hasattr(module, name):
                setattr(module, name, replacement)
    torch.accelerator.synchronize = lambda device=None: ledger.note_sync("synchronize")
    torch.Tensor.record_stream = _constant(None)
