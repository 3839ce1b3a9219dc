"""The same model is stored in several ways. This finds the families' tensors inside any of them.

Families name experts one by one, under today's prefixes. A file, or a model in memory, may stack the
experts, transpose the stack, use older names, or hold a tied head twice.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from archspan.bridge.mappings import Shape

STACK = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(?:\.weight)?$")


@dataclass(frozen=True)
class Stored:
    shape: Shape
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize


@dataclass(frozen=True)
class Part:
    """A family's tensor, as a view of a stored one."""

    name: str
    shape: Shape
    index: Any = ()
    transposed: bool = False

    def of(self, stored: Tensor) -> Tensor:
        return (stored.mT if self.transposed else stored)[self.index]


def find_parts(shapes: dict[str, Shape], renames: dict[str, str], hidden_size: int) -> dict[str, list[Part]]:
    """The parts of each stored tensor."""
    # A square matrix cannot show which way it lies, but gate_up and down are never both square.
    transposed = any(
        shape[2 if found[2] == "gate_up_proj" else 1] != hidden_size
        for name, shape in shapes.items()
        if (found := STACK.match(name)) and len(shape) == 3
    )
    parts_of = {}
    for stored_name, shape in shapes.items():
        name = stored_name
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        if (found := STACK.match(name)) and len(shape) == 3:
            parts_of[stored_name] = list(_unstack(found[1], found[2], shape, transposed))
        else:
            parts_of[stored_name] = [Part(name, shape)]
    return parts_of


def _unstack(prefix: str, stack: str, shape: Shape, transposed: bool) -> Iterator[Part]:
    names = ("gate_proj", "up_proj") if stack == "gate_up_proj" else ("down_proj",)
    rows, columns = shape[:0:-1] if transposed else shape[1:]
    rows //= len(names)
    for expert in range(shape[0]):
        for half, name in enumerate(names):
            index = (expert, slice(half * rows, (half + 1) * rows))
            yield Part(f"{prefix}.{expert}.{name}.weight", (rows, columns), index, transposed)
