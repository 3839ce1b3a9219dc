"""Counts the model's own matmuls: a shared prefix once, the head only where it is asked, and no masked key."""

from collections import Counter
from collections.abc import Sequence
from math import prod

import numpy

from archspan.batch.episode import Episode
from archspan.batch.prefix_tree import PrefixTrees
from archspan.bridge.architecture import Architecture
from archspan.ops.attention.trees import nodes
from archspan.rollout.sampler.engine import Computed


class FlopCounter:
    """The language model's forward pass. Vision towers are not counted."""

    def __init__(self, architecture: Architecture) -> None:
        config = architecture.text_config
        chosen = architecture.blueprint.settings.get("moe_router_topk") or 0
        self.per_token = 0.0
        for weight in architecture.weights:
            name = weight.rows[0].name
            in_layers = name.startswith(architecture.family.prefix) and name != architecture.embedding
            if len(weight.shape) == 2 and in_layers and not weight.key.endswith(".table"):
                used = chosen / weight.experts if weight.experts else 1
                self.per_token += 2 * prod(weight.shape) * used
        self.mixers = Counter(layer.mixer for layer in architecture.blueprint.layers)
        self.per_output = 2 * config.hidden_size * (architecture.blueprint.labels or config.vocab_size)
        vision = architecture.blueprint.vision
        self.placeholder = vision.placeholder if vision else None
        self.shared_up_to = architecture.fixed_up_to

    def _mixing(self, start: int, stop: int) -> float:
        """For these tokens of a sequence, over all layers."""
        return sum(layers * (mixer.flops(stop) - mixer.flops(start)) for mixer, layers in self.mixers.items())

    def of_sampler(self, computed: Sequence[Computed]) -> float:
        return sum(
            (stop - start) * self.per_token + self._mixing(start, stop) + outputs * self.per_output
            for start, stop, outputs in computed
        )

    def __call__(self, episodes: Sequence[Episode]) -> float:
        """For one micro-batch, as it is packed."""
        merged = PrefixTrees(episodes, self.placeholder, self.shared_up_to)
        mixing = sum(
            self._mixing(node.position, node.position + node.tree.length) for node in nodes(merged.trees())
        )
        outputs = sum(int(numpy.count_nonzero(episode.response_mask)) for episode in episodes)
        return merged.tokens * self.per_token + mixing + outputs * self.per_output
