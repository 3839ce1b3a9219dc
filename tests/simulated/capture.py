"""What a CUDA graph keeps of a launch: its Python values, and the addresses of its tensors, which it does not own."""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from simulated import ledger, memory
from simulated.memory import Allocation


class Address:
    """Of a tensor on the device, or in pinned memory."""

    def __init__(self, tensor: Tensor, pooled: Allocation | None) -> None:
        storage = tensor.untyped_storage()
        self.is_cuda, self.start, self.nbytes = tensor.is_cuda, storage.data_ptr(), storage.nbytes()
        self.owner = weakref.ref(memory.allocation_of(tensor) if tensor.is_cuda else storage)
        self.layout, self.pooled = memory.layout_of(tensor), pooled

    def tensor(self) -> Tensor:
        """Whatever lies there now. Memory that was freed is valid again if it came back at the same address."""
        owner = self.owner()
        if self.is_cuda:
            allocation = owner or self.pooled or memory.by_address.get(self.start)
            if allocation is not None and allocation.nbytes == self.nbytes:
                return memory.tensor_in(allocation, self.layout)
        elif owner is not None and owner.data_ptr() == self.start:
            view = torch.empty(0, dtype=self.layout["dtype"], device="cpu")
            return view.set_(owner, self.layout["storage_offset"], self.layout["size"], self.layout["stride"])
        raise RuntimeError(
            f"CUDA error: an illegal memory access. A graph uses a tensor of shape {self.layout['size']} "
            "that has been freed or moved since its capture."
        )


def _resolve(value: Any) -> Any:
    if isinstance(value, Address):
        return value.tensor()
    if isinstance(value, list | tuple):
        return type(value)(map(_resolve, value))
    if isinstance(value, dict):
        return {name: _resolve(item) for name, item in value.items()}
    return value


@dataclass(frozen=True)
class Node:
    launch: Callable[..., object]
    arguments: tuple[Any, ...]
    place: str

    def run(self) -> None:
        with ledger.replaying(self.place):
            self.launch(*_resolve(self.arguments))


@dataclass
class Capture:
    is_global: bool  # whether other threads must not wait for the device either
    thread: int = field(default_factory=threading.get_ident)
    first_serial: int = field(default_factory=lambda: next(memory.serials))
    nodes: list[Node] = field(default_factory=list)
    # Memory that was allocated meanwhile stays the graph's when its tensors go. By serial number.
    pooled: dict[int, Allocation] = field(default_factory=dict)
    originals: weakref.WeakSet[Allocation] = field(default_factory=weakref.WeakSet)
    error: str | None = None

    def owns(self, tensor: Tensor) -> bool:
        return tensor.is_cuda and memory.allocation_of(tensor).serial > self.first_serial

    def add(self, launch: Callable[..., object], *arguments: Any) -> None:
        self.nodes.append(Node(launch, memory.map_tensors(self._keep, arguments), ledger.current_place()))

    def _keep(self, tensor: Tensor) -> Address | Tensor:
        if not tensor.is_cuda and not tensor.is_pinned():
            return tensor.clone()  # a scalar, which a kernel takes by value
        if not self.owns(tensor):
            return Address(tensor, None)
        allocation = memory.allocation_of(tensor)
        if allocation.serial not in self.pooled:
            self.pooled[allocation.serial] = allocation.uncounted_twin()
            self.originals.add(allocation)
        return Address(tensor, self.pooled[allocation.serial])

    def refuse(self, what: str) -> None:
        """As on a GPU, the capture is lost even if the error is caught."""
        self.error = f"{what} at {ledger.current_place()}"
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing: {self.error}.")


active: Capture | None = None


def current() -> Capture | None:
    """The capture that this thread's launches go to. A backward pass has a thread of its own."""
    if active and (active.thread == threading.get_ident() or torch._C._current_autograd_node()):
        return active
    return None


def forbid(what: str) -> None:
    if active and (active.is_global or current()):
        active.refuse(what)


def launch_or_record(launch: Callable[..., object], *arguments: Any) -> None:
    if capture := current():
        capture.add(launch, *arguments)
    else:
        launch(*arguments)
