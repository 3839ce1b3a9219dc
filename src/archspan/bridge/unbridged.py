"""A model with no family, for the FSDP engine. Its tensors keep their names, and transformers runs it."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from archspan.bridge.family import Family
from archspan.bridge.mappings import Rows, Shape, Weight
from archspan.errors import UserError


class Unbridged(Family):
    def __init__(self, skeleton: Any) -> None:
        decoder = skeleton.base_model
        self.prefix = f"{skeleton.base_model_prefix}."
        super().__init__(skeleton)
        if reason := _why_not_packable(skeleton, self.config):
            raise UserError(f"{type(skeleton).__name__} cannot be trained here: {reason}.")
        self.projections = {
            f"{self.prefix}{name}.weight"
            for name, module in decoder.named_modules()
            if type(module) is nn.Linear and not name.endswith(("gate", "router"))
        }

    def takes_adapter(self, weight: Weight) -> bool:
        return weight.key in self.projections

    def weights(self, shapes: dict[str, Shape]) -> Iterator[Weight]:
        return (Weight(name, shape, (Rows(name, 0, shape[0]),)) for name, shape in shapes.items() if shape)


def _why_not_packable(skeleton: Any, config: Any) -> str | None:
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if (
        kinds
        or getattr(skeleton, "_is_stateful", False)
        or any(isinstance(module, nn.Conv1d) for module in skeleton.modules())
    ):
        named = f" ({', '.join(sorted(kinds))})" if kinds else ""
        return f"it has layers{named} whose state would leak from one packed sequence into the next"
    if not skeleton._supports_attention_backend:
        return "its attention cannot be replaced with ours, which packing needs"
    if any(name.endswith(".sinks") for name, _ in skeleton.named_parameters()):
        return "our attention has no sinks"
    return None
