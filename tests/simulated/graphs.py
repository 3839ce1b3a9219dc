"""`torch.cuda.CUDAGraph`. A capture runs nothing, and a replay runs the same launches on the same memory."""

import itertools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from simulated import capture, dry_mode, ledger
from simulated.capture import Capture
from simulated.checks import require
from simulated.cost import Kind
from simulated.memory import Allocation, usage

Handle = tuple[int, int]
_handles = itertools.count(1)


class Pool:
    """Graphs that share one use the same memory for what they free during their captures."""

    def __init__(self) -> None:
        self.reserved = Allocation(None, 0)
        self.graphs: list[weakref.ref[CUDAGraph]] = []  # in the order of capture

    def reserve(self, nbytes: int) -> None:
        if nbytes > self.reserved.nbytes:
            del self.reserved
            self.reserved = Allocation(None, nbytes)


_pools: weakref.WeakValueDictionary[Handle, Pool] = weakref.WeakValueDictionary()


def graph_pool_handle() -> Handle:
    return 0, next(_handles)


class CUDAGraph:
    def __init__(self, keep_graph: bool = False) -> None:
        self.reset()

    def reset(self) -> None:
        self.captured: Capture | None = None
        self.memory: Pool | None = None

    def pool(self) -> Handle:
        require(self.captured is not None, "a graph has no pool without a preceding successful capture")
        return self.handle

    def capture_begin(self, pool: Handle | None = None, capture_error_mode: str = "global") -> None:
        require(capture_error_mode in ("global", "thread_local", "relaxed"), "unknown capture error mode")
        require(self.captured is None, "this CUDAGraph instance already owns a captured graph")
        require(capture.active is None, "only one capture may be underway at a time")
        is_default = torch.cuda.current_stream() is torch.cuda.default_stream()
        require(not is_default, "CUDA graphs must be captured on a non-default stream")
        self.handle = pool or graph_pool_handle()
        self.memory = _pools.setdefault(self.handle, Pool())
        self.earlier_peak, usage.peak = usage.peak, usage.live
        capture.active = Capture(is_global=capture_error_mode == "global")

    def capture_end(self) -> None:
        captured, capture.active = capture.active, None
        freed = usage.peak - usage.live
        usage.peak = max(usage.peak, self.earlier_peak)
        if captured.error:
            raise RuntimeError(
                f"CUDA error: operation failed due to a previous error during capture: {captured.error}."
            )
        self.captured = captured
        self.memory.reserve(freed)
        self.memory.graphs.append(weakref.ref(self))

    def replay(self) -> None:
        require(self.captured is not None, "a graph cannot replay without a preceding successful capture")
        capture.forbid("a replay")
        ledger.note(Kind.GRAPH_LAUNCH, "replay")
        self._overwrite_later_outputs()
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for node in self.captured.nodes:
                node.run()

    def _overwrite_later_outputs(self) -> None:
        """A graph that was captured later in this pool may keep its outputs where this one works."""
        graphs = [reference() for reference in self.memory.graphs]
        for later in graphs[graphs.index(self) + 1 :]:
            if later and later.captured and not dry_mode.enabled:
                for allocation in later.captured.originals:
                    allocation.host.fill_(255)


@contextmanager
def graph(
    cuda_graph: CUDAGraph, pool: Handle | None = None, stream: Any = None, capture_error_mode: str = "global"
) -> Iterator[None]:
    torch.cuda.synchronize()
    with torch.cuda.stream(stream or torch.cuda.Stream()):
        cuda_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        finally:
            cuda_graph.capture_end()


def install() -> None:
    replacements = {
        "CUDAGraph": CUDAGraph,
        "graph": graph,
        "graph_pool_handle": graph_pool_handle,
        "is_current_stream_capturing": lambda: capture.current() is not None,
    }
    for module in (torch.cuda, torch.cuda.graphs):
        for name, replacement in replacements.items():
            setattr(module, name, replacement)
    ledger.sync_hooks.append(lambda name: capture.forbid(f"the host waits for the device in {name}"))
