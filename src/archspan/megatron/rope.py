"""Rotary positions. The angles come from transformers' own module, so every scaling type is right."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from archspan import native


def fixed_up_to(config: Any) -> float:
    """Past this length, the scaling makes every angle depend on the length of the sequence."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "dynamic":
        return config.max_position_embeddings
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else torch.inf


class Rope:
    """Wraps a family's rotary module. It is not a submodule, so no cast can round its frequencies."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.fixed_up_to = fixed_up_to(module.config)

    def angles(self, positions: Tensor, sequences: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Cosines and sines in float32, as [tokens, channels], for consecutive independent sequences."""
        if positions.max() < self.fixed_up_to:
            return self._angles(self.module, positions)
        # The module remembers the longest sequence that it saw, so each gets a fresh copy.
        parts = [self._angles(copy.deepcopy(self.module), own) for own in positions.split(sequences, dim=-1)]
        return torch.cat([cos for cos, _ in parts]), torch.cat([sin for _, sin in parts])

    @staticmethod
    def _angles(module: Any, positions: Tensor) -> tuple[Tensor, Tensor]:
        like = torch.empty(0, device=positions.device)
        cos, sin = module.to(positions.device)(like, positions.unsqueeze(-2))
        return cos[0], sin[0]


def rotate(tensor: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the leading channels of [tokens, heads, channels] by half-width `cos` and `sin`."""
    return _Rotate.apply(tensor, cos, sin)


def _rotated(tensor: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    half = cos.shape[-1]
    result = tensor.new_empty(tensor.shape)
    if native.applies(tensor) and tensor.stride(2) == 1 and cos.dtype == tensor.dtype:
        angles = (cos.contiguous(), sin.contiguous())
        native.run("rotate", tensor, *tensor.stride()[:2], *angles, result, *tensor.shape, half, float(sign))
        return result
    first, second = tensor[..., :half], tensor[..., half : 2 * half]
    torch.mul(first, cos, out=result[..., :half]).addcmul_(second, sin, value=-sign)
    torch.mul(second, cos, out=result[..., half : 2 * half]).addcmul_(first, sin, value=sign)
    if 2 * half < tensor.shape[-1]:
        result[..., 2 * half :] = tensor[..., 2 * half :]
    return result


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(tensor, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotated(grads[0], cos, sin, -1), None, None
