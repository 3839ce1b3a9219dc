"""Reads what a layer of transformers' asks of its attention function."""

from typing import Any

from torch import Tensor

from archspan.ops.attention.kernel import Scoring
from archspan.types import HfModule

WINDOW_IN_CONFIG = ("MistralAttention", "MixtralAttention")


def settings_of(module: HfModule, query: Tensor, options: dict[str, Any]) -> tuple[Scoring, int | None]:
    """The layer's scoring and its window."""
    window = options.get("sliding_window") or getattr(module, "sliding_window", None)
    is_declared = hasattr(type(module.config), "sliding_window")  # a stray key in config.json changes nothing
    if is_declared and "sliding_window" not in options and not getattr(module.config, "layer_types", None):
        window = window or getattr(module.config, "sliding_window", None)  # some put it only in their mask
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    return Scoring(scale, options.get("softcap")), window


def window_of(module: HfModule) -> int | None:
    """For an attention of a class that we know."""
    holder = module.config if type(module).__name__ in WINDOW_IN_CONFIG else module
    return getattr(holder, "sliding_window", None)
