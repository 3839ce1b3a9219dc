"""Estimates the bytes that a Triton kernel moves, from the addresses that a few of its programs touch.

So a slice or a gather counts for what it reads, and no tensor counts more than once in each direction.
Nothing is written, and floats are not read, so this works on virtual tensors too.
"""

import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from simulated import ledger, memory, paged_traffic, triton_interpreter
from simulated.cost import Kind
from simulated.triton_interpreter import Launch
from simulated.triton_memory import active_lanes

SAMPLED_PROGRAMS = 8
SPACING = 1 << 48  # between the made-up addresses of the tensors, so that a pointer names its tensor


@dataclass(frozen=True)
class Traffic:
    nbytes: float
    flops: float = 0

    def note(self, name: str) -> None:
        ledger.note(Kind.TRITON_MATMUL if self.flops else Kind.ELEMENTWISE, name, self.nbytes, self.flops)


def whole_tensors(launch: Launch) -> Traffic:
    return Traffic(sum(memory.touched_bytes(tensor) for tensor in launch.tensors.values()))


class _Tracer:
    """Stands in for the interpreter's memory operations."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self.tensors = tensors
        self.offsets: dict[tuple[int, str], list[np.ndarray]] = defaultdict(list)  # of the current program
        self.elements: Counter[tuple[int, str]] = Counter()  # by tensor and direction
        self.flops = 0

    def _touch(self, direction: str, pointers: TensorHandle, mask: np.ndarray) -> tuple[int, np.ndarray]:
        addresses = pointers.data[mask].astype(np.int64)
        if not addresses.size:
            return 0, addresses
        index = round(int(addresses[0]) / SPACING) - 1
        offsets = (addresses - (index + 1) * SPACING) // self.tensors[index].element_size()
        self.offsets[index, direction].append(offsets)
        return index, offsets

    def end_program(self) -> None:
        for key, offsets in self.offsets.items():
            ordered = np.sort(np.concatenate(offsets))
            self.elements[key] += 1 + int(np.count_nonzero(np.diff(ordered)))
        self.offsets.clear()

    def load(self, pointers: TensorHandle, mask: TensorHandle, other: Any, *_: Any) -> TensorHandle:
        dtype, active = pointers.get_element_ty(), active_lanes(pointers, mask)
        values = np.zeros(active.shape, interpreter._get_np_dtype(dtype))
        if other is not None:
            values[...] = other.data
        index, offsets = self._touch("read", pointers, active)
        tensor = self.tensors[index]
        if offsets.size and not tensor.is_floating_point() and not memory.is_virtual(tensor):
            host = memory.to_host(tensor)  # it may hold indices or lengths
            rest = host.untyped_storage().nbytes() // host.element_size() - host.storage_offset()
            values[active] = host.as_strided((rest,), (1,)).numpy().take(offsets, mode="clip")
        return TensorHandle(values, dtype)

    def store(self, pointers: TensorHandle, value: Any, mask: TensorHandle, *_: Any) -> None:
        self._touch("write", pointers, active_lanes(pointers, mask))

    def update(self, operation: Any, pointers: TensorHandle, value: Any, mask: TensorHandle, *_: Any) -> Any:
        self.store(pointers, value, mask)
        return self.load(pointers, mask, None)

    def dot(
        self, left: TensorHandle, right: TensorHandle, accumulator: TensorHandle, *_: Any
    ) -> TensorHandle:
        self.flops += 2 * left.data.size * right.data.shape[-1]
        return accumulator


_estimates: dict[Any, Traffic] = {}  # layers repeat their launches


def estimate(launch: Launch) -> Traffic:
    """For a hand-written kernel, whose integer tensors may say how much it does."""
    if paged_traffic.is_paged_attention(launch):
        return Traffic(*paged_traffic.bytes_and_flops(launch))
    key = (launch.function, launch.grid, *map(_what_is_traced, launch.arguments.values()))
    if key not in _estimates:
        _estimates[key] = sample(launch)
    return _estimates[key]


def _what_is_traced(value: Any) -> Any:
    if not torch.is_tensor(value):
        return value
    layout = (value.shape, value.stride(), value.dtype)
    if value.is_floating_point() or memory.is_virtual(value):
        return layout
    return layout, zlib.crc32(memory.to_host(value).contiguous().numpy())


def sample(launch: Launch, most_programs: int = SAMPLED_PROGRAMS) -> Traffic:
    total = math.prod(launch.grid)
    count = min(total, most_programs)
    if not count:
        return Traffic(0)
    tracer = _Tracer(list(launch.tensors.values()))

    def programs() -> Iterator[tuple[int, ...]]:
        for number in range(count):  # spread evenly over the grid
            yield tuple(map(int, np.unravel_index(int((number + 0.5) * total / count), launch.grid)))
            tracer.end_program()

    overrides = {
        "create_masked_load": tracer.load,
        "create_masked_store": tracer.store,
        "create_atomic_rmw": tracer.update,
        "create_atomic_cas": lambda pointers, expected, *_: expected,
        "create_dot": tracer.dot,
        "create_assert": lambda *_: None,
    }
    addresses = {name: (index + 1) * SPACING for index, name in enumerate(launch.tensors)}
    triton_interpreter.run_programs(launch, programs(), addresses, overrides)

    nbytes = 0.0
    for index, tensor in enumerate(tracer.tensors):
        whole = memory.touched_bytes(tensor)
        seen = [tracer.elements[index, direction] for direction in ("read", "write")]
        if any(seen) or count == total:
            nbytes += sum(min(whole, elements * tensor.element_size() * total / count) for elements in seen)
        else:
            nbytes += whole  # the other programs must use it
    return Traffic(nbytes, tracer.flops * total / count)
