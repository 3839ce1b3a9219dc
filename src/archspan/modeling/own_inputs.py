"""What transformers' own forward takes beside the ids, for a sequence with images."""

import inspect
from collections.abc import Sequence

import torch
from torch import Tensor

from archspan.batch.episode import Prompt
from archspan.data.encoder import TOKEN_TYPES
from archspan.device import to_device
from archspan.types import HfModel


def own_inputs(model: HfModel, ids: Tensor, prompt: Prompt | None, device: torch.device) -> dict[str, Tensor]:
    """`ids` is [sequences, tokens], on the host. With a `prompt`, each of the sequences shows its images."""
    # Models with three-axis positions remember an offset from one call to the next.
    if hasattr(model.base_model, "rope_deltas"):
        model.base_model.rope_deltas = None
    inputs = {}
    if prompt is not None:
        parts = [prompt.images, *(image.content.images for image in prompt.later_images)]
        for name, tensor in joined_images([part for part in parts if part]).items():
            if name.endswith(("token_type_ids", "cross_attention_mask")):
                tensor = _fitted(tensor, ids.shape[1], repeats_last=name.endswith("mask"))
            inputs[name] = torch.cat([tensor] * len(ids))
    if (placeholder := getattr(model.config, "image_token_id", None)) is not None and inputs:
        for name in inspect.signature(model.forward).parameters.keys() & TOKEN_TYPES:
            inputs.setdefault(name, (ids == placeholder).long())
    inputs["input_ids"] = ids
    return {name: to_device(tensor, device) for name, tensor in inputs.items()}


def joined_images(parts: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Several outputs of a processor as one. Where their shapes differ they are padded with 0, as it would do."""
    if len(parts) <= 1:
        return dict(*parts)
    joined = {}
    for name in parts[0]:
        tensors = [part[name] for part in parts]
        shape = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
        joined[name] = torch.cat([_padded(tensor, shape) for tensor in tensors])
    return joined


def _padded(tensor: Tensor, shape: list[int]) -> Tensor:
    """To `shape` on all axes but the first."""
    padding: list[int] = []
    for size, wanted in zip(tensor.shape[1:], shape, strict=True):
        padding = [0, wanted - size, *padding]
    return torch.nn.functional.pad(tensor, padding) if any(padding) else tensor


def _fitted(per_token: Tensor, length: int, repeats_last: bool) -> Tensor:
    """Later tokens are text, and see the images that the prompt's last token sees."""
    last = per_token[:, -1:] if repeats_last else torch.zeros_like(per_token[:, -1:])
    later = last.repeat_interleave(max(0, length - per_token.shape[1]), dim=1)
    return torch.cat([per_token[:, :length], later], dim=1)
