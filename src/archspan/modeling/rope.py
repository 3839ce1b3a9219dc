"""Rotary positions. The angles come from transformers' own module, so every scaling type is right."""

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from archspan.device import to_device

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def _ropes(config: "PreTrainedConfig") -> list[dict[str, Any]]:
    """The parameters of the model's one RoPE, or of that of each type of layer."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return [value for value in parameters.values() if isinstance(value, dict)] or [parameters]


def fixed_up_to(config: "PreTrainedConfig") -> float:
    """Past this length, the scaling makes every angle depend on the length of the sequence."""
    limits = [torch.inf]
    for rope in _ropes(config):
        if rope.get("rope_type") == "dynamic":
            limits.append(config.max_position_embeddings)
        if rope.get("rope_type") == "longrope":
            limits.append(rope["original_max_position_embeddings"])
    return min(limits)


def max_positions(config: "PreTrainedConfig") -> float:
    """The longest sequence that the model was made for."""
    declared = getattr(config, "max_position_embeddings", None) or torch.inf
    lengths = [declared]
    for rope in _ropes(config):
        factor = rope.get("factor") or 1
        # These scalings are often added to a config whose max_position_embeddings stays as it was.
        if rope.get("rope_type") == "yarn":
            lengths.append(factor * (rope.get("original_max_position_embeddings") or declared))
        if rope.get("rope_type") in ("linear", "dynamic"):
            lengths.append(factor * declared)
    return max(lengths)


class Rope:
    """Wraps a family's rotary module. It is not a submodule, so no cast can round its frequencies."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.fixed_up_to = fixed_up_to(module.config)

    def angles(
        self, positions: Tensor, sequences: Sequence[int], device: torch.device, layer_type: str | None = None
    ) -> tuple[Tensor, Tensor]:
        """Cosines and sines in float32, as [tokens, rotary_dim], for consecutive independent sequences.

        `positions` is on the host, where asking for its largest makes no device wait.
        `layer_type` chooses among a model's several RoPEs.
        """
        if positions.max() < self.fixed_up_to:
            return self._angles(self.module, positions, device, layer_type)
        # The module remembers the longest sequence that it saw, so each gets a fresh copy.
        parts = [
            self._angles(copy.deepcopy(self.module), part, device, layer_type)
            for part in positions.split(sequences, dim=-1)
        ]
        return torch.cat([cos for cos, _ in parts]), torch.cat([sin for _, sin in parts])

    @staticmethod
    def _angles(
        module: nn.Module, positions: Tensor, device: torch.device, layer_type: str | None
    ) -> tuple[Tensor, Tensor]:
        like = torch.empty(0, device=device)
        options = {"layer_type": layer_type} if layer_type else {}
        cos, sin = module.to(device)(like, to_device(positions, device).unsqueeze(-2), **options)
        return cos[0], sin[0]
