"""How many bytes of activations a rank holds at the peak of a backward pass, from a model's config alone."""

from itertools import chain

import torch

from archspan.bridge.architecture import Architecture
from archspan.bridge.layout import chunk_layers
from archspan.config.layout import Layout
from archspan.engine.recompute import Recompute
from archspan.modeling.kinds.layer import Layer
from archspan.modeling.kinds.mlp import MixtureOfExperts
from archspan.ops.head import CHUNK_LOGITS, KEPT_BYTES


class Activations:
    def __init__(self, architecture: Architecture, layout: Layout, backend: str, dtype: torch.dtype) -> None:
        self.architecture, self.layout, self.backend = architecture, layout, backend
        self.itemsize, blueprint = dtype.itemsize, architecture.blueprint
        self.hidden = architecture.text_config.hidden_size
        norms = [
            name for name in architecture.shapes if ".layers.0." in name and name.endswith("norm.weight")
        ]
        self.wide_norms = sum(architecture.shapes[name] == (self.hidden,) for name in norms)
        self.chunks = [
            blueprint.layers[layers.start : layers.stop] for layers in chunk_layers(blueprint, layout)
        ]

    def saved_by_layer(self, layer: Layer, recomputed: frozenset[str]) -> float:
        """Elements for each token of this context-parallel rank."""
        table = layer.saved(self.hidden, self.layout)
        if self.backend != "fsdp":
            return sum(size for size, part in table if part not in recomputed)
        # transformers' layers are not fused, and have no cheap parts. A norm keeps a float32 input and an
        # unscaled output, an MLP its activated gate, and an expert its unweighted output.
        unfused = self.wide_norms * self.hidden * (4 / self.itemsize + 1)
        unfused += sum(size for size, part in table if part == "activation")
        if isinstance(layer.mlp, MixtureOfExperts):
            unfused += layer.mlp.chosen * self.hidden
        return sum(size for size, _ in table) + unfused

    def peak(self, stage: int, tokens: int, recompute: Recompute, image_tokens: float = 0) -> float:
        """In micro-batches of `tokens`, of which `image_tokens` come from a vision tower that is trained."""
        layout, chunks = self.layout, self.chunks[stage :: self.layout.pp]
        token_bytes = tokens / layout.cp * self.itemsize
        saved = {kind: self.saved_by_layer(kind, recompute.parts) for kind in self._layer_kinds(stage)}

        def saved_by_chunk(chunk: list[Layer]) -> float:
            inputs = len(chunk[: recompute.layers]) * self.hidden / layout.tp
            return inputs + sum(saved[kind] for kind in chunk[recompute.layers :])

        held = self._in_flight(stage) * max(map(saved_by_chunk, chunks)) * token_bytes
        # Beside that, the largest of what the steps of a backward pass need for a moment.
        transients = [0.0]
        for kind in self._layer_kinds(stage):
            elements = self.saved_by_layer(kind, frozenset())  # about one gradient for each tensor
            if recompute.layers:
                elements += saved[kind]
            transients.append(elements * token_bytes)
        if stage == layout.pp - 1:
            transients.append(self._head(tokens / layout.cp))
        if stage == 0 and image_tokens:
            microbatches = layout.pp * (2 if layout.vpp > 1 else 1)
            held += microbatches * image_tokens * self._saved_by_tower() * self.itemsize
        return held + max(transients)

    def forward_peak(self, stage: int, tokens: int) -> float:
        """Of a pass that saves nothing."""
        kinds = self._layer_kinds(stage)
        layer = max((self.saved_by_layer(kind, frozenset()) for kind in kinds), default=0)
        local_tokens = tokens / self.layout.cp
        peak = layer * local_tokens * self.itemsize
        if stage == self.layout.pp - 1:
            peak = max(peak, self._head(local_tokens))
        return peak

    def _layer_kinds(self, stage: int) -> set[Layer]:
        return set(chain.from_iterable(self.chunks[stage :: self.layout.pp]))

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

    def _saved_by_tower(self) -> float:
        """Elements for each image token, roughly. Every rank of the first stage encodes whole images."""
        tower, vision = self.architecture.config.vision_config, self.architecture.blueprint.vision
        assert vision is not None
        layers = getattr(tower, "depth", None) or getattr(tower, "num_hidden_layers", None)
        width = getattr(tower, "hidden_size", None)
        if not (isinstance(layers, int) and isinstance(width, int)):  # a tower that is no plain transformer
            return 0
        inner = getattr(tower, "intermediate_size", None) or 4 * width
        return vision.patches_per_token * layers * (10 * width + 3 * inner)
