"""What `engine.recompute` means for the layers of one pipeline stage."""

import sys
from dataclasses import dataclass
from typing import Self

from archspan.config.engine import CHEAP_PARTS, RecomputeSetting

ALL_LAYERS = sys.maxsize


@dataclass(frozen=True)
class Recompute:
    parts: frozenset[str] = frozenset()  # of every layer
    layers: int = 0  # how many of a stage's first layers are recomputed in full

    @classmethod
    def from_setting(cls, setting: RecomputeSetting) -> Self:
        """An `auto` that nothing has resolved recomputes nothing."""
        if setting is True:
            return cls(layers=ALL_LAYERS)
        if setting is False or setting == "auto":
            return cls()
        if isinstance(setting, int):
            return cls(frozenset(CHEAP_PARTS), setting)
        return cls(frozenset(setting))

    def megatron_settings(self) -> dict[str, str | int]:
        if not self.layers:
            return {}
        if self.layers == ALL_LAYERS:
            method, count = "uniform", 1
        else:
            method, count = "block", self.layers
        return {"recompute_granularity": "full", "recompute_method": method, "recompute_num_layers": count}
