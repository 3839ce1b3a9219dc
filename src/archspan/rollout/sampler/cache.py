"""The memory that blocks lie in, and what a layer calls to use it."""

import math
import mmap
import sys
from collections.abc import Hashable
from typing import Protocol

import torch
from torch import Tensor

from archspan.ops.attention import Scoring
from archspan.ops.attention.paged import PagedAttention, PagedBatch, PagedLayer, Widths, paged_attention


class LayerState(Protocol):
    """How layers reach what they keep from step to step. Another kind of state is another method here."""

    def attend(
        self,
        layer: Hashable,
        query: Tensor,
        new: Tensor,
        widths: Widths,
        scoring: Scoring,
        window: int | None,
    ) -> Tensor:
        """Keep `new`, which is [tokens, key heads, width], and attend to it and to all earlier tokens."""


class Survey:
    """Stands in for the cache in one forward pass, to learn what each layer keeps."""

    def __init__(self, block_size: int) -> None:
        self.block_size = block_size
        self.layers: dict[Hashable, PagedLayer] = {}

    def attend(
        self,
        layer: Hashable,
        query: Tensor,
        new: Tensor,
        widths: Widths,
        scoring: Scoring,
        window: int | None,
    ) -> Tensor:
        key_heads = new.shape[1]
        sharing = query.shape[1] // key_heads
        self.layers[layer] = PagedLayer(
            key_heads, sharing, widths, scoring, window, new.dtype, self.block_size
        )
        return query.new_zeros(*query.shape[:2], widths.value)


class PagedCache:
    def __init__(self, layers: dict[Hashable, PagedLayer], device: torch.device) -> None:
        self.layers, self.device = layers, device
        self.forms: dict[PagedLayer, PagedAttention] = {
            kind: paged_attention(kind, device) for kind in dict.fromkeys(layers.values())
        }
        self.attention = {name: self.forms[kind] for name, kind in layers.items()}
        self.tensors: dict[Hashable, Tensor] = {}
        self.blocks = 0

    @staticmethod
    def _block_shape(layer: PagedLayer) -> tuple[int, int, int]:
        return layer.block_size, layer.key_heads, layer.widths.total

    @property
    def block_bytes(self) -> int:
        return sum(
            math.prod(self._block_shape(layer)) * layer.dtype.itemsize for layer in self.layers.values()
        )

    def allocate(self, blocks: int) -> None:
        """As zeros, since the kernels read whole blocks, and 0 times an unset NaN is not 0."""
        if self.tensors:
            return
        self.blocks = blocks
        for name, layer in self.layers.items():
            self.tensors[name] = _zeros((blocks, *self._block_shape(layer)), layer.dtype, self.device)

    def release(self) -> None:
        """A CPU keeps its pages, since touching new ones would cost it a tenth of a short step."""
        if self.device.type != "cpu":
            self.tensors, self.blocks = {}, 0

    def addresses(self) -> tuple[int, ...]:
        """Of all that a recorded step uses here."""
        own = (tensor.data_ptr() for tensor in self.tensors.values())
        return (*own, *(address for form in self.forms.values() for address in form.addresses()))

    def copy_blocks(self, sources: Tensor, targets: Tensor) -> None:
        for tensor in self.tensors.values():
            tensor.index_copy_(0, targets, tensor.index_select(0, sources))

    def plan(self, batch: PagedBatch, tokens: int) -> None:
        for form in self.forms.values():
            form.plan(batch, tokens)

    def place(self, slots: Tensor, indices: Tensor) -> None:
        """Where the next forward pass's tokens go, and each one's index in its sequence."""
        self.slots, self.indices = slots, indices

    def attend(
        self,
        layer: Hashable,
        query: Tensor,
        new: Tensor,
        widths: Widths,
        scoring: Scoring,
        window: int | None,
    ) -> Tensor:
        tensor = self.tensors[layer]
        tensor.flatten(0, 1).index_copy_(0, self.slots, new)
        return self.attention[layer](query, tensor, self.indices)


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    # A new mapping reads as zeros, and takes memory only as its pages are written.
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)
