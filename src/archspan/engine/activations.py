"""How many bytes of activations a rank holds at the peak of a backward pass, from a model's config alone."""

from collections.abc import Callable
from functools import cache

import torch

from archspan.bridge.architecture import Architecture
from archspan.bridge.layout import chunk_layers
from archspan.config.layout import Layout
from archspan.engine.fsdp_memory import FsdpMemory
from archspan.engine.inventory import inventory
from archspan.engine.recompute import Recompute
from archspan.modeling.kinds.layer import Saved
from archspan.modeling.kinds.tower import Tower
from archspan.ops.head import CHUNK_LOGITS, KEPT_BYTES


class Activations:
    """Under FSDP they include the weights and gradients that are gathered for a moment."""

    def __init__(
        self,
        architecture: Architecture,
        layout: Layout,
        backend: str,
        dtype: torch.dtype,
        is_frozen: Callable[[str], bool],
        longest_episode: int,
    ) -> None:
        self.architecture, self.layout = architecture, layout
        self.itemsize, blueprint = dtype.itemsize, architecture.blueprint
        self.hidden = architecture.text_config.hidden_size
        self.tower = Tower.of(blueprint.vision)
        in_layers = [own for own in inventory(architecture) if own.layers]
        self.frozen = {own.projection for own in in_layers if is_frozen(own.key)}
        self.adapted = {own.projection for own in in_layers if own.is_adapter and not is_frozen(own.key)}
        self.fsdp = FsdpMemory(architecture, dtype, is_frozen, longest_episode) if backend == "fsdp" else None

        # A layer is named by its place among the distinct kinds.
        places = {kind: place for place, kind in enumerate(dict.fromkeys(blueprint.layers))}
        self.tables = [
            self.fsdp.saved(kind) if self.fsdp else kind.saved(self.hidden, layout) for kind in places
        ]
        kinds = [places[kind] for kind in blueprint.layers]
        self.chunks = [kinds[layers.start : layers.stop] for layers in chunk_layers(blueprint, layout)]
        # Elements for each token of this context-parallel rank.
        self.whole = [sum(saved.elements for saved in table) for table in self.tables]
        self.lent = [sum(saved.elements for saved in table if saved.is_lent) for table in self.tables]
        self.saved = cache(self._saved)

    def _saved(self, recomputed: frozenset[str]) -> list[float]:
        return [
            sum(self._kept(saved) for saved in table if saved.part not in recomputed) for table in self.tables
        ]

    def _kept(self, saved: Saved) -> float:
        """A frozen projection keeps no input. Its adapter does, before that is gathered."""
        if saved.input_of not in self.frozen:
            return saved.elements
        if saved.input_of not in self.adapted:
            return 0
        return saved.elements / self.layout.tp if saved.part == "norm" else saved.elements

    def peak(self, stage: int, tokens: int, recompute: Recompute, tower_bytes: float = 0) -> float:
        """In micro-batches of `tokens`, for each of which a vision tower holds `tower_bytes`."""
        layout, chunks = self.layout, self.chunks[stage :: self.layout.pp]
        token_bytes = tokens / layout.cp * self.itemsize
        saved = self.saved(recompute.parts)

        def saved_by_chunk(chunk: list[int]) -> float:
            inputs = sum(self.hidden / layout.tp + self.lent[kind] for kind in chunk[: recompute.layers])
            return inputs + sum(saved[kind] for kind in chunk[recompute.layers :])

        held = self._in_flight(stage) * max(map(saved_by_chunk, chunks)) * token_bytes
        if stage == 0:
            held += layout.pp * (2 if layout.vpp > 1 else 1) * tower_bytes

        # Beside that, the larger of what a layer and the head need for a moment.
        layer = 0.0
        for kind in self._kinds(stage):
            elements = self.whole[kind]  # about one gradient for each tensor
            if recompute.layers:
                elements += saved[kind]
            layer = max(layer, elements * token_bytes)
        head = self._head(tokens / layout.cp) if stage == layout.pp - 1 else 0.0
        if self.fsdp:
            return max(
                held + layer + self.fsdp.in_a_layer, held + head + self.fsdp.in_the_head, self.fsdp.at_the_end
            )
        return held + max(layer, head)

    def saved_by_tower(self, image_tokens: float, is_recomputed: bool) -> float:
        """Bytes, if it is trained."""
        if self.tower is None:
            return 0.0
        by_layer = self.tower.input_of_layer if is_recomputed else self.tower.saved_by_layer
        return image_tokens * self.tower.layers * by_layer * self.itemsize

    def forward_peak(self, stage: int, tokens: int) -> float:
        """Of a pass that saves nothing."""
        local_tokens = tokens / self.layout.cp
        peak = (
            max((self.whole[kind] for kind in self._kinds(stage)), default=0) * local_tokens * self.itemsize
        )
        if stage == self.layout.pp - 1:
            peak = max(peak, self._head(local_tokens))
        return peak + (self.fsdp.gathered if self.fsdp else 0)

    def _kinds(self, stage: int) -> set[int]:
        return set().union(*self.chunks[stage :: self.layout.pp])

    def _in_flight(self, stage: int) -> int:
        """The forward passes of a chunk that Megatron's schedules run before the first backward pass."""
        pp, vpp = self.layout.pp, self.layout.vpp
        if vpp == 1:
            return pp - stage
        return 2 * (pp - stage - 1) + (vpp - 1) * pp + 1

    def _head(self, tokens: float) -> float:
        blueprint = self.architecture.blueprint
        hidden = 2 * tokens * self.hidden * self.itemsize  # gathered, and its gradient
        if blueprint.labels:
            return hidden
        logits = tokens * blueprint.vocab_size / self.layout.tp
        chunk = min(CHUNK_LOGITS, logits) * self.itemsize
        # A chunk's gradient is made beside the kept logits, and so is a chunk that was not kept.
        return hidden + min(logits * self.itemsize, KEPT_BYTES + chunk) + chunk
