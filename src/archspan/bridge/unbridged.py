"""A model with no family, for the FSDP engine. Its tensors keep their names, and transformers runs it."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import transformers
from torch import nn

from archspan.bridge.conversions import Conversions
from archspan.bridge.family import CLASSIFIER, Family
from archspan.bridge.mappings import Rows, Shape, Weight
from archspan.bridge.source import Source
from archspan.errors import UserError
from archspan.modeling.kinds.attention import Attention
from archspan.modeling.kinds.layer import Layer
from archspan.modeling.kinds.mlp import Mlp
from archspan.modeling.vision import Vision

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

# What estimates and checks read of a config, where it has them.
SIZES = (
    "num_key_value_heads",
    "head_dim",
    "intermediate_size",
    "moe_intermediate_size",
    "num_experts_per_tok",
    "max_position_embeddings",
    "num_nextn_predict_layers",
)
# Their outputs feed a choice, which has no gradient, or their layers read the weight itself.
WITHOUT_ADAPTERS = re.compile(r"(gate|router)$|\.(router|indexer)\.|\.(mamba|mixer)\.(out|dt|x)_proj$")


class Unbridged(Family):
    reads_config = False

    def __init__(self, skeleton: PreTrainedModel) -> None:
        name, self.skeleton = type(skeleton).__name__, skeleton
        if "decoder_input_ids" in inspect.signature(skeleton.forward).parameters:
            raise UserError(f"{name} is an encoder-decoder. Only decoders can be trained here.")
        paths = {module: path for path, module in skeleton.named_modules()}
        is_classifier = CLASSIFIER.search(name)
        head = getattr(skeleton, "score", None) if is_classifier else skeleton.get_output_embeddings()
        head = getattr(skeleton, "lm_head", None) if head is None else head
        if head is None or not hasattr(head, "weight") or not hasattr(_embedding(skeleton), "weight"):
            raise UserError(f"{name} lacks one embedding and one head, so it cannot be trained here.")
        self.head = paths[head]
        self.config = _sizes(skeleton)
        self.language_model = _language_model(skeleton)
        self.prefix = f"{paths[self.language_model]}."
        self.vision = Vision if _takes_images(skeleton) else None
        self.conversions = Conversions(skeleton, self.config.hidden_size)
        self.projections = {
            f"{paths[module]}.weight"
            for module in self.language_model.modules()
            if type(module) is nn.Linear and module is not head and not WITHOUT_ADAPTERS.search(paths[module])
        }

    def describe(self, layer: int) -> Layer:
        """For estimates alone, from the names that most configs use. Experts count as one MLP of their joint width."""
        config, hidden = self.config, self.config.hidden_size
        heads = config.num_attention_heads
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
        """Under the model's own names. Those of a vision tower start as a family's do, so that it can be frozen."""
        for name, shape in shapes.items():
            in_tower = self.vision and not name.startswith((self.prefix, f"{self.head}.", "score."))
            yield Weight(f"vision.{name}" if in_tower else name, shape, (Rows(name, 0, shape[0]),))

    def todays(self, name: str, shape: Shape) -> tuple[str, Shape]:
        return self.conversions.todays_name(name), shape

    def served_name(self, name: str) -> str:
        return self.conversions.saved_name(name)

    def carries(self, name: str) -> bool:
        ignored = self.skeleton._keys_to_ignore_on_load_unexpected or ()
        is_unknown = self.conversions.todays_name(name) not in self.conversions.in_memory
        return is_unknown and any(re.search(pattern, name) for pattern in (*ignored, r"\.position_ids$"))

    def convert_source(self, source: Source) -> None:
        if source.checkpoint is None:
            source.tensors = self.conversions.loaded(source.tensors)
            source.stored = dict(source.tensors.stored)

    def revert_export(self, folder: Path) -> None:
        self.conversions.revert(folder)


def _embedding(model: PreTrainedModel) -> nn.Module | None:
    try:
        return model.get_input_embeddings()
    except (NotImplementedError, AttributeError):
        return None


def _language_model(skeleton: PreTrainedModel) -> PreTrainedModel:
    """The innermost model that holds the embedding and some layers."""
    embedding, found = _embedding(skeleton), skeleton
    for module in skeleton.modules():
        if isinstance(module, transformers.PreTrainedModel) and embedding in set(module.modules()):
            found = module
    return found


def _takes_images(skeleton: PreTrainedModel) -> bool:
    """With a token that marks their places. Rows with images are refused for any other model."""
    has_tower = getattr(skeleton.config, "vision_config", None) is not None
    has_mark = _size(skeleton.config, "image_token_id") is not None
    return has_tower and has_mark and "pixel_values" in inspect.signature(skeleton.forward).parameters


def _size(config: PreTrainedConfig, name: str) -> int | None:
    try:
        size = getattr(config, name, None)
    except Exception:  # transformers has no one value for a field that differs between layers
        return None
    return size if isinstance(size, int) else None


def _sizes(skeleton: PreTrainedModel) -> PreTrainedConfig:
    """A config with the usual names, which some models lack, and some give a value for each layer."""
    config = skeleton.config.get_text_config()
    vocabulary, width = skeleton.get_input_embeddings().weight.shape
    sizes = transformers.PreTrainedConfig()
    values = {name: _size(config, name) for name in SIZES} | {
        "vocab_size": _size(config, "vocab_size") or vocabulary,
        "hidden_size": _size(config, "hidden_size") or width,
        "num_hidden_layers": _size(config, "num_hidden_layers") or 1,
        "num_attention_heads": _size(config, "num_attention_heads") or 1,
        "rope_parameters": getattr(config, "rope_parameters", None),
    }
    if (values["max_position_embeddings"] or 0) < 0:  # it has no limit
        values["max_position_embeddings"] = None
    vars(sizes).update(values)
    return sizes
