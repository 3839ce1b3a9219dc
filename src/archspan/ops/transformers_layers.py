"""Puts our operations in the place of the layers of transformers' that are known to compute the same."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from archspan.ops.norm import rms_norm

# These scale by their weight as it is. Others, such as Gemma's, add 1 to it.
PLAIN_RMS_NORMS = frozenset(
    f"{family}RMSNorm"
    for family in (
        "DeepseekV3",
        "Glm4Moe",
        "Granite",
        "Llama",
        "Mistral",
        "Mixtral",
        "Olmo2",
        "Olmoe",
        "Qwen2",
        "Qwen2Moe",
        "Qwen2_5_VL",
        "Qwen3",
        "Qwen3Moe",
        "Qwen3VLMoeText",
        "Qwen3VLText",
    )
)


def fuse_layers(model: nn.Module) -> None:
    for module in model.modules():
        if type(module).__name__ in PLAIN_RMS_NORMS:
            module.forward = partial(_norm, module)


def _norm(module: Any, hidden: Tensor) -> Tensor:
    return rms_norm(hidden.flatten(0, -2), module.weight, module.variance_epsilon).view_as(hidden)
