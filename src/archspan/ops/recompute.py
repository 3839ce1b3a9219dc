"""Drops the outputs of cheap operations after the forward pass, and computes them again for the backward."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

_parts: ContextVar[Collection[str]] = ContextVar("recomputed_parts", default=())


class _Recipe:
    """One recomputation serves all of an operation's outputs."""

    def __init__(self, function: Callable[..., Sequence[Tensor]], arguments: Sequence[object]) -> None:
        self.function = function
        self.arguments = [value.detach() if isinstance(value, Tensor) else value for value in arguments]
        self.outputs: dict[int, Tensor] = {}

    def take(self, index: int) -> Tensor:
        if index not in self.outputs:
            self.outputs = dict(enumerate(self.function(*self.arguments)))
        return self.outputs.pop(index)


@dataclass(frozen=True)
class _Origin:
    recipe: _Recipe
    index: int
    version: int  # of the output when it was made; a later change in place is not in the recipe


class _Dropped(NamedTuple):
    """What autograd saves in place of a view of a dropped output."""

    origin: _Origin
    shape: torch.Size
    stride: tuple[int, ...]
    storage_offset: int | torch.SymInt


@contextmanager
def recomputing(parts: Collection[str]) -> Iterator[None]:
    """Within this, whatever saves the output of one of these parts for its backward pass saves a recipe."""
    if not parts:
        yield
        return
    token = _parts.set(parts)
    try:
        with torch.autograd.graph.saved_tensors_hooks(_pack, _unpack):
            yield
    finally:
        _parts.reset(token)


def offer(
    part: str | None,
    outputs: Sequence[Tensor],
    function: Callable[..., Sequence[Tensor]],
    arguments: Sequence[object],
) -> None:
    """Say how `outputs` were made. The note is on their storage, so that it holds for their views too."""
    if part not in _parts.get():
        return
    recipe = _Recipe(function, arguments)
    inputs = [argument.untyped_storage() for argument in arguments if isinstance(argument, Tensor)]
    for index, output in enumerate(outputs):
        storage = output.untyped_storage()
        if not any(storage is other for other in inputs):
            vars(storage)["origin"] = _Origin(recipe, index, output._version)


def is_dropped(tensor: Tensor) -> bool:
    """Whether saving this tensor keeps no memory."""
    origin = vars(tensor.untyped_storage()).get("origin")
    return origin is not None and origin.version == tensor._version


def _pack(tensor: Tensor) -> Tensor | _Dropped:
    if not is_dropped(tensor):
        return tensor.detach()
    origin = vars(tensor.untyped_storage())["origin"]
    return _Dropped(origin, tensor.shape, tensor.stride(), tensor.storage_offset())


def _unpack(packed: Tensor | _Dropped) -> Tensor:
    if isinstance(packed, Tensor):
        return packed
    output = packed.origin.recipe.take(packed.origin.index)
    return output.as_strided(packed.shape, packed.stride, packed.storage_offset)
