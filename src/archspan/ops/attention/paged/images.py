"""Image tokens that see all of their image, on top of a paged attention that is causal."""

from collections.abc import Callable

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from archspan.device import to_device
from archspan.ops.attention import Plan, Tree, attention
from archspan.ops.attention.paged.batch import PagedBatch
from archspan.ops.attention.paged.layer import PagedLayer
from archspan.ops.attention.trees import indices, runs_of


class WholeImages:
    """Computes their rows again, by packed attention. That is once for a prompt, and spares every kernel a mask."""

    def __init__(
        self,
        batch: PagedBatch,
        sequence: int,
        is_image: NDArray[numpy.bool_],
        sees_whole_images: Callable[[int | None], bool],
        device: torch.device,
    ) -> None:
        """All of this sequence's images are among its queries. `sees_whole_images` takes a layer's window."""
        self.batch, self.sequence, self.device = batch, sequence, device
        self.sees_whole_images = sees_whole_images
        self.images = runs_of(torch.from_numpy(is_image))
        self.plans: dict[int | None, Plan] = {}

    def correct_(self, out: Tensor, query: Tensor, cache: Tensor, layer: PagedLayer) -> None:
        if not self.sees_whole_images(layer.window):
            return
        if not self.plans:
            self._locate()
        if layer.window not in self.plans:
            trees = [Tree(len(self.slots))]
            self.plans[layer.window] = Plan(trees, layer.window, self.device, self.images, self.images)
        cached, widths = cache.flatten(0, 1).index_select(0, self.slots), layer.widths
        keys, values = cached[..., : widths.key], cached.narrow(-1, widths.value_start, widths.value)
        whole = attention(query[self.rows], keys, values, self.plans[layer.window], layer.scoring)
        out.index_copy_(0, self.rows, whole)

    def _locate(self) -> None:
        """The images' rows among the queries, and the sequence's slots up to its last image's end."""
        batch, sequence = self.batch, self.sequence
        offset = int(batch.query_starts[sequence + 1] - batch.lengths[sequence])
        self.rows = to_device(indices(self.images) + offset, self.device)
        slots = batch.slots(sequence, numpy.arange(self.images[-1].stop))
        self.slots = to_device(torch.from_numpy(slots), self.device)
