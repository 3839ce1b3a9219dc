"""The memory that blocks lie in, and what a layer calls to use it."""

import math
import mmap
import sys
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy
import torch
from torch import Tensor

from archspan.bridge.state_dict_adapter import Stored
from archspan.ops.attention import Scoring
from archspan.ops.attention.paged import PagedAttention, PagedBatch, PagedLayer, Widths, paged_attention
from archspan.ops.attention.paged.contexts import Context, Contexts, PagedStore
from archspan.ops.attention.paged.images import WholeImages
from archspan.ops.delta_rule import Lengths

ROUTES = "routes"  # they lie in blocks as a layer's keys do, so whoever shares a prefix has its routes too


class StateSlots(NamedTuple):
    """Where a step's recurrent states lie. Decoding tokens come first, and then the chunks."""

    sources: Tensor  # for each decoding token, the slot that it reads
    targets: Tensor  # and the one that it writes. Slot 0 holds zeros, and must stay so.
    chunks: Tensor | None = None  # each chunk's slot
    lengths: Lengths | None = None  # of the chunks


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
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Keep `new`, which is [tokens, key heads, width], and attend to it and to all earlier tokens."""

    def keep(self, layer: Hashable, new: Tensor) -> Tensor:
        """Keep `new`, which is [tokens, width]. Gives all that the layer has kept, with a row for each slot."""

    def contexts(self) -> Iterable[Context]:
        """The slots that this pass's tokens see, in the tokens' order."""

    def recurrent(self, layer: Hashable, kept: Sequence[Stored]) -> tuple[list[Tensor], StateSlots]:
        """For each thing that a layer keeps for a sequence, a tensor of all slots, which the layer updates."""


class Survey:
    """Stands in for the cache in one forward pass, to learn what each layer keeps."""

    def __init__(self, block_size: int, slots: StateSlots) -> None:
        self.block_size, self.state_slots = block_size, slots
        self.layers: dict[Hashable, PagedLayer] = {}
        self.kept: dict[Hashable, Sequence[Stored]] = {}
        self.routes: Stored | None = None  # of one token, if they are kept

    def attend(
        self,
        layer: Hashable,
        query: Tensor,
        new: Tensor,
        widths: Widths,
        scoring: Scoring,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        key_heads = new.shape[1]
        sharing = query.shape[1] // key_heads
        self.layers[layer] = PagedLayer(
            key_heads,
            sharing,
            widths,
            scoring,
            window,
            new.dtype,
            self.block_size,
            has_sinks=sinks is not None,
        )
        return query.new_zeros(*query.shape[:2], widths.value)

    def keep(self, layer: Hashable, new: Tensor) -> Tensor:
        self.layers[layer] = PagedStore.of(new, self.block_size)
        return new

    def contexts(self) -> Iterable[Context]:
        tokens = self.state_slots.sources
        return [Context.of_sequence(torch.arange(len(tokens), device=tokens.device), len(tokens))]

    def recurrent(self, layer: Hashable, kept: Sequence[Stored]) -> tuple[list[Tensor], StateSlots]:
        self.kept[layer] = kept
        device = self.state_slots.sources.device
        return [_zeros((1, *one.shape), one.dtype, device) for one in kept], self.state_slots


class PagedCache:
    def __init__(self, survey: Survey, device: torch.device) -> None:
        self.layers, self.kept, self.device = survey.layers, survey.kept, device
        self.routes, self.block_size = survey.routes, survey.block_size
        attending = {name: kind for name, kind in self.layers.items() if not isinstance(kind, PagedStore)}
        forms = {kind: paged_attention(kind, device) for kind in dict.fromkeys(attending.values())}
        self.attention = {name: forms[kind] for name, kind in attending.items()}
        self.tables = Contexts(device)
        # All that must be told of each batch.
        self.planned: list[PagedAttention | Contexts] = list(forms.values())
        if len(attending) < len(self.layers):
            self.planned.append(self.tables)
        self.images: WholeImages | None = None  # of this step
        self.tensors: dict[Hashable, Tensor] = {}
        self.states: dict[Hashable, list[Tensor]] = {}
        self.blocks = self.state_count = 0

    @staticmethod
    def _block_shape(layer: PagedLayer) -> tuple[int, int, int]:
        return layer.block_size, layer.key_heads, layer.widths.total

    @property
    def block_bytes(self) -> int:
        routes = self.block_size * self.routes.nbytes if self.routes else 0
        return routes + sum(
            math.prod(self._block_shape(layer)) * layer.dtype.itemsize for layer in self.layers.values()
        )

    @property
    def state_bytes(self) -> int:
        """Of one slot."""
        return sum(one.nbytes for kept in self.kept.values() for one in kept)

    def allocate(self, blocks: int, states: int) -> None:
        """As zeros, since the kernels read whole blocks, and 0 times an unset NaN is not 0."""
        if self.blocks:
            return
        self.blocks, self.state_count = blocks, states
        for name, kept in self.kept.items():
            self.states[name] = [_zeros((states, *one.shape), one.dtype, self.device) for one in kept]
        for name, layer in self.layers.items():
            self.tensors[name] = _zeros((blocks, *self._block_shape(layer)), layer.dtype, self.device)
        if self.routes:
            shape = (blocks, self.block_size, *self.routes.shape)
            self.tensors[ROUTES] = _zeros(shape, self.routes.dtype, self.device)

    def release(self) -> None:
        """A CPU keeps its pages, since touching new ones would cost it a tenth of a short step."""
        if self.device.type != "cpu":
            self.tensors, self.states, self.blocks, self.state_count = {}, {}, 0, 0

    def addresses(self) -> tuple[int, ...]:
        """Of all that a recorded step uses here."""
        own = (tensor.data_ptr() for tensor in (*self.tensors.values(), *self._state_tensors()))
        return (*own, *(address for form in self.planned for address in form.addresses()))

    def copy_blocks(self, sources: Tensor, targets: Tensor) -> None:
        for tensor in self.tensors.values():
            tensor.index_copy_(0, targets, tensor.index_select(0, sources))

    def _state_tensors(self) -> list[Tensor]:
        return [tensor for tensors in self.states.values() for tensor in tensors]

    def copy_states(self, sources: Tensor, targets: Tensor) -> None:
        for tensor in self._state_tensors():
            tensor.index_copy_(0, targets, tensor.index_select(0, sources))

    def plan(self, batch: PagedBatch, tokens: int) -> None:
        self.images = None
        for form in self.planned:
            form.plan(batch, tokens)

    def place(self, slots: Tensor, indices: Tensor, state_slots: StateSlots) -> None:
        """Where the next forward pass's tokens go, and each one's index in its sequence."""
        self.slots, self.indices, self.state_slots = slots, indices, state_slots

    def attend(
        self,
        layer: Hashable,
        query: Tensor,
        new: Tensor,
        widths: Widths,
        scoring: Scoring,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        tensor = self.tensors[layer]
        tensor.flatten(0, 1).index_copy_(0, self.slots, new)
        out = self.attention[layer](query, tensor, self.indices, sinks)
        if self.images:
            self.images.correct_(out, query, tensor, self.layers[layer])
        return out

    def keep(self, layer: Hashable, new: Tensor) -> Tensor:
        return self.tensors[layer].flatten(0, 2).index_copy_(0, self.slots, new)

    def contexts(self) -> Iterable[Context]:
        return self.tables.contexts(self.indices)

    def recurrent(self, layer: Hashable, kept: Sequence[Stored]) -> tuple[list[Tensor], StateSlots]:
        return self.states[layer], self.state_slots

    def keep_routes(self, choices: Tensor) -> None:
        """`choices` is [tokens, expert layers, chosen]."""
        routes = self.tensors[ROUTES].flatten(0, 1)
        routes.index_copy_(0, self.slots, choices.to(routes.dtype))

    def routes_at(self, slots: Tensor) -> numpy.ndarray:
        choices = self.tensors[ROUTES].flatten(0, 1).index_select(0, slots).cpu().numpy()
        return choices.view(f"uint{8 * choices.itemsize}")


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    # A new mapping reads as zeros, and takes memory only as its pages are written.
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)
