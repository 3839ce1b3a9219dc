"""A model with no family, for the FSDP engine. Its tensors keep their names, and transformers runs it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torch import nn
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from archspan.bridge.family import Family
from archspan.bridge.mappings import Rows, Shape, Weight
from archspan.errors import UserError
from archspan.modeling.kinds.attention import Attention
from archspan.modeling.kinds.layer import Layer
from archspan.modeling.kinds.mlp import Mlp

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

EXPERT_RENAMES = {
    r"(\.experts\.\d+)\.w1\.": r"\1.gate_proj.",
    r"(\.experts\.\d+)\.w2\.": r"\1.down_proj.",
    r"(\.experts\.\d+)\.w3\.": r"\1.up_proj.",
}


class Unbridged(Family):
    reads_config = False

    def __init__(self, skeleton: PreTrainedModel) -> None:
        decoder = skeleton.base_model
        self.prefix = f"{skeleton.base_model_prefix}."
        super().__init__(skeleton)
        if reason := _why_not_packable(skeleton, self.config):
            raise UserError(f"{type(skeleton).__name__} cannot be trained here: {reason}.")
        self.renames = _older_names(skeleton)
        self.projections = {
            f"{self.prefix}{name}.weight"
            for name, module in decoder.named_modules()
            if type(module) is nn.Linear and not name.endswith(("gate", "router"))
        }

    def describe(self, layer: int) -> Layer:
        """For estimates alone, from the names that most configs use. Experts count as one MLP of their joint width."""
        config, hidden = self.config, self.config.hidden_size
        heads = _size(config, "num_attention_heads") or 1
        attention = Attention(
            heads=heads,
            key_heads=_size(config, "num_key_value_heads") or heads,
            head_dim=_size(config, "head_dim") or hidden // heads,
            scale=1.0,
        )
        width = _size(config, "intermediate_size") or 4 * hidden
        if chosen := _size(config, "num_experts_per_tok"):
            width = chosen * (_size(config, "moe_intermediate_size") or width)
        return Layer(mixer=attention, mlp=Mlp(width=width))

    def takes_adapter(self, weight: Weight) -> bool:
        return weight.key in self.projections

    def weights(self, shapes: dict[str, Shape]) -> Iterator[Weight]:
        return (Weight(name, shape, (Rows(name, 0, shape[0]),)) for name, shape in shapes.items() if shape)


def _size(config: PreTrainedConfig, name: str) -> int | None:
    size = getattr(config, name, None)
    return size if isinstance(size, int) else None


def _older_names(skeleton: PreTrainedModel) -> dict[str, str]:
    """What transformers renames as it loads. A pattern that also matches a name of today's is left out."""
    renames: dict[str, str] = {}
    for transform in get_checkpoint_conversion_mapping(skeleton.config.model_type) or ():
        if isinstance(transform, WeightRenaming):
            renames |= dict.fromkeys(transform.source_patterns, transform.target_patterns[0])
    renames |= EXPERT_RENAMES
    names = "\n".join(skeleton.state_dict())
    return {pattern: new for pattern, new in renames.items() if not re.search(pattern, names, re.MULTILINE)}


def _why_not_packable(skeleton: PreTrainedModel, config: PreTrainedConfig) -> str | None:
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    has_convolutions = any(isinstance(module, nn.Conv1d) for module in skeleton.modules())
    if kinds or has_convolutions or getattr(skeleton, "_is_stateful", False):
        named = f" ({', '.join(sorted(kinds))})" if kinds else ""
        return f"it has layers{named} whose state would leak from one packed sequence into the next"
    if not skeleton._supports_attention_backend:
        return "its attention cannot be replaced with ours, which packing needs"
    if any(name.endswith(".sinks") for name, _ in skeleton.named_parameters()):
        return "our attention has no sinks"
    return None
