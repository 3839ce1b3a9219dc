"""How Hugging Face tensors make up a Megatron tensor. Each is declared once and serves both directions.

A mapping moves no data. It says which rows go where, and loading, export and checkpoints all follow
from that. It applies wherever transformers' model has the tensors it names, and also covers their biases.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

Shape = tuple[int, ...]

# Megatron's keys
EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT_LAYER = "output_layer.weight"
LAYER = re.compile(r"^decoder\.layers\.(\d+)\.")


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
    experts: int = 0  # the size of that stack


class Mapping:
    def __init__(self, megatron: str, *hugging_face: str) -> None:
        self.megatron, self.hugging_face = megatron, hugging_face

    def arrange(self, whole: list[Rows], config: PreTrainedConfig) -> list[Rows]:
        """The order of the Megatron tensor's rows, given all the rows of each Hugging Face tensor."""
        return whole

    def weights(
        self, key_prefix: str, prefix: str, shapes: dict[str, Shape], config: PreTrainedConfig
    ) -> Iterator[Weight]:
        """`key_prefix` goes before Megatron's name, and `prefix` before those of Hugging Face."""
        suffixes = [".weight"]
        if self.megatron.endswith(".weight"):
            suffixes.append(".bias")
        for suffix in suffixes:
            key = key_prefix + self.megatron.replace(".weight", suffix)
            names = [prefix + name.replace(".weight", suffix) for name in self.hugging_face]
            if all(name in shapes for name in names):
                whole = [Rows(name, 0, shapes[name][0]) for name in names]
                shape = (sum(rows.count for rows in whole), *shapes[names[0]][1:])
                yield Weight(key, shape, tuple(self.arrange(whole, config)))


class Same(Mapping):
    """One tensor under two names."""


class GateUp(Mapping):
    """The gate's rows, then the up projection's."""


class QKV(Mapping):
    """For each key head in turn: the query heads that share it, the key head, the value head."""

    def arrange(self, whole: list[Rows], config: PreTrainedConfig) -> list[Rows]:
        groups = config.num_key_value_heads
        return [
            Rows(rows.name, group * rows.count // groups, rows.count // groups)
            for group in range(groups)
            for rows in whole
        ]


class Experts(Mapping):
    """A stack with a matrix for each expert. `{}` in the Hugging Face names stands for its number."""

    def weights(
        self, key_prefix: str, prefix: str, shapes: dict[str, Shape], config: PreTrainedConfig
    ) -> Iterator[Weight]:
        stack: list[Weight] = []
        for expert in count():
            mapping = Mapping(self.megatron, *(name.format(expert) for name in self.hugging_face))
            weight = next(mapping.weights(key_prefix, prefix, shapes, config), None)
            if weight is None:
                break
            stack.append(weight)
        for expert, weight in enumerate(stack):
            yield replace(weight, expert=expert, experts=len(stack))
