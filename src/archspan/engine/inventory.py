"""A model's weights, with those that differ only in their layer or expert taken together.

A large model has tens of thousands of weights, and a few dozen of these.
"""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import lru_cache
from math import prod

from archspan.bridge.architecture import Architecture
from archspan.bridge.mappings import Shape

INDEX = re.compile(r"\.(\d+)(?=\.)")


@dataclass(frozen=True)
class Alike:
    key: str  # the first one's. All are trained, or none.
    shape: Shape
    count: int
    layers: tuple[int, ...]  # those of the language model that have one; none if it is outside them
    experts: int  # how many each of these layers has, or 0 if it is no expert's

    @property
    def size(self) -> int:
        """Elements in one layer, or in all if it is in no layer."""
        return prod(self.shape) * self.count // max(1, len(self.layers))

    @property
    def projection(self) -> str:
        """Such as `linear_qkv` or `experts.linear_fc1`, for a weight and for its adapter."""
        name = self.key.split(".")[-2]
        return f"experts.{name}" if self.experts else name

    @property
    def is_adapter(self) -> bool:
        return ".lora_" in self.key


@lru_cache(maxsize=8)
def inventory(architecture: Architecture) -> list[Alike]:
    keys_of: dict[tuple[str, Shape], Counter[str]] = defaultdict(Counter)
    for (key, shape), count in Counter((own.key, own.shape) for own in architecture.weights).items():
        keys_of[INDEX.sub("", key), shape][key] = count
    found = []
    for (_, shape), keys in keys_of.items():
        first, count = next(iter(keys)), keys.total()
        layers: list[int] = []
        if not first.startswith("vision."):
            layers = sorted({int(index[1]) for key in keys if (index := INDEX.search(key))})
        experts = count // len(layers) if layers and ".experts." in first else 0
        found.append(Alike(first, shape, count, tuple(layers), experts))
    return found
