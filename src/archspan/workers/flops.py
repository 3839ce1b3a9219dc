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
        self.per_token = 0.0
        for weight in architecture.weights:
            name = weight.rows[0].name
            in_layers = name.startswith(architecture.family.prefix) and name != architecture.embedding
            if len(weight.shape) == 2 and in_layers:
                used = getattr(config, "num_experts_per_tok", 0) / weight.experts if weight.experts else 1
                self.per_token += 2 * prod(weight.shape) * used
        heads = config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        key_dim, value_dim = (getattr(config, name, head_dim) for name in ("qk_head_dim", "v_head_dim"))
        self.per_pair = 2 * heads * (key_dim + value_dim)  # of a query and a key, in one layer
        self.layers_by_window = Counter(architecture.blueprint.windows)
        self.per_output = 2 * config.hidden_size * (architecture.blueprint.labels or config.vocab_size)
        vision = architecture.blueprint.vision
        self.placeholder = vision.placeholder if vision else None
        self.shared_up_to = architecture.fixed_up_to

    def _pairs(self, length: int) -> float:
        """In a sequence's first `length` tokens, over all layers."""
        pairs = 0.0
        for window, layers in self.layers_by_window.items():
            past_window = max(0, length - window) if window else 0
            pairs += layers * (length**2 - past_window**2) / 2
        return pairs

    def of_sampler(self, computed: Sequence[Computed]) -> float:
        return sum(
            (stop - start) * self.per_token
            + (self._pairs(stop) - self._pairs(start)) * self.per_pair
            + outputs * self.per_output
            for start, stop, outputs in computed
        )

    def __call__(self, episodes: Sequence[Episode]) -> float:
        """For one micro-batch, as it is packed."""
        merged = PrefixTrees(episodes, self.placeholder, self.shared_up_to)
        pairs = 0.0
        for node in nodes(merged.trees()):
            pairs += self._pairs(node.position + node.tree.length) - self._pairs(node.position)
        outputs = sum(int(numpy.count_nonzero(episode.response_mask)) for episode in episodes)
        return merged.tokens * self.per_token + pairs * self.per_pair + outputs * self.per_output
