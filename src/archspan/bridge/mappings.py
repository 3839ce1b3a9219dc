"""How Hugging Face tensors make up a Megatron tensor. Each is declared once and serves both directions.

A mapping moves no data. It says which rows go where, and loading, export and checkpoints all follow
from that. It applies wherever transformers' model has the tensors it names, and also covers their biases.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Rows:
    """`count` rows of a Hugging Face tensor, from row `start`."""

    name: str
    start: int
    count: int


@dataclass(frozen=True)
class Weight:
    """A whole Megatron tensor, before any sharding or padding: its `rows`, one run after another."""

    key: str
    shape: Shape
    rows: tuple[Rows, ...]
    expert: int | None = None  # its index, if the tensor is one of a stack
    experts: int = 0


class Mapping:
    def __init__(self, megatron: str, *hugging_face: str) -> None:
        self.megatron, self.hugging_face = megatron, hugging_face

    def arrange(self, whole: list[Rows], config: Any) -> list[Rows]:
        return whole

    def weights(
        self, key_prefix: str, prefix: str, shapes: dict[str, Shape], config: Any
    ) -> Iterator[Weight]:
        for suffix in (".weight", ".bias") if self.megatron.endswith(".weight") else (".weight",):
            key, *names = (name.replace(".weight", suffix) for name in (self.megatron, *self.hugging_face))
            if all(prefix + name in shapes for name in names):
                whole = [Rows(prefix + name, 0, shapes[prefix + name][0]) for name in names]
                shape = (sum(rows.count for rows in whole), *shapes[whole[0].name][1:])
                yield Weight(key_prefix + key, shape, tuple(self.arrange(whole, config)))


class Same(Mapping):
    """One tensor under two names."""


class GateUp(Mapping):
    """The gate's rows, then the up projection's."""


class QKV(Mapping):
    """For each key head in turn: the query heads that share it, the key head, the value head."""

    def arrange(self, whole: list[Rows], config: Any) -> list[Rows]:
        groups = config.num_key_value_heads
        return [
            Rows(rows.name, group * rows.count // groups, rows.count // groups)
            for group in range(groups)
            for rows in whole
        ]


class Experts(Mapping):
    """A stack with a matrix for each expert. `{}` in the Hugging Face names stands for its number."""

    def weights(
        self, key_prefix: str, prefix: str, shapes: dict[str, Shape], config: Any
    ) -> Iterator[Weight]:
        stack: list[Weight] = []
        while True:
            one = Mapping(self.megatron, *(name.format(len(stack)) for name in self.hugging_face))
            weight = next(one.weights(key_prefix, prefix, shapes, config), None)
            if weight is None:
                break
            stack.append(weight)
        for expert, weight in enumerate(stack):
            yield replace(weight, expert=expert, experts=len(stack))
