"""Adapts any state dict of a model to the families' names, by finding their tensors inside it.

Families name experts one by one, under today's prefixes. A file, or a model in memory, may stack the
experts, transpose or interleave the stack, use older names, or hold a tied head twice.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from archspan.bridge.mappings import Shape

STACK = re.compile(
    r"(?P<prefix>.*\.experts)\.(?P<projection>gate_up_proj|down_proj)(?:\.weight|(?P<bias>_bias))?$"
)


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
    # In a stack of experts: the expert, and a slice of its rows. A scalar gets an axis, and so is one row.
    index: tuple[int, slice] | tuple[None] | tuple[()] = ()
    transposed: bool = False

    def of(self, stored: Tensor) -> Tensor:
        if self.transposed:
            stored = stored.mT
        return stored[self.index]


def find_parts(
    shapes: dict[str, Shape], renames: dict[str, str], hidden_size: int, interleaved: bool = False
) -> dict[str, list[Part]]:
    """The parts of each stored tensor.

    `interleaved` stacks are [experts, inputs, outputs], and gate and up take turns among the outputs.
    """
    transposed = interleaved or _stacks_are_transposed(shapes, hidden_size)
    parts_of = {}
    for stored_name, shape in shapes.items():
        name = stored_name
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        if stack := _match_stack(name, shape):
            parts_of[stored_name] = list(
                _unstack(stack, shape, transposed and not stack["bias"], interleaved)
            )
        elif not shape:
            parts_of[stored_name] = [Part(name, (1,), (None,))]
        else:
            parts_of[stored_name] = [Part(name, shape)]
    return parts_of


def _match_stack(name: str, shape: Shape) -> re.Match[str] | None:
    stack = STACK.match(name)
    return stack if stack and len(shape) == (2 if stack["bias"] else 3) else None


def _stacks_are_transposed(shapes: dict[str, Shape], hidden_size: int) -> bool:
    """A square matrix cannot show which way it lies, but gate_up and down are never both square."""
    for name, shape in shapes.items():
        if (stack := _match_stack(name, shape)) and not stack["bias"]:
            hidden_dim = 2 if stack["projection"] == "gate_up_proj" else 1
            if shape[hidden_dim] != hidden_size:
                return True
    return False


def _unstack(stack: re.Match[str], shape: Shape, transposed: bool, interleaved: bool) -> Iterator[Part]:
    names = ("gate_proj", "up_proj") if stack["projection"] == "gate_up_proj" else ("down_proj",)
    suffix = "bias" if stack["bias"] else "weight"
    experts, all_rows, *columns = (shape[0], shape[2], shape[1]) if transposed else shape
    rows = all_rows // len(names)
    for expert in range(experts):
        for half, name in enumerate(names):
            own = slice(half, all_rows, len(names)) if interleaved else slice(half * rows, (half + 1) * rows)
            yield Part(
                f"{stack['prefix']}.{expert}.{name}.{suffix}", (rows, *columns), (expert, own), transposed
            )
