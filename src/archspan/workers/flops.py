"""Counts the model's own matmuls: a shared prompt once, the head only where it is asked, and no masked key."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from math import prod

from archspan.batch.episode import Episode
from archspan.bridge.architecture import Architecture


class FlopCounter:
    """The language model's forward pass. Vision towers are not counted."""

    def __init__(self, architecture: Architecture) -> None:
        config = architecture.text_config
        chosen = getattr(config, "num_experts_per_tok", 0)
        self.per_token = sum(
            2 * prod(weight.shape) * (chosen / weight.experts if weight.experts else 1)
            for weight in architecture.weights
            if len(weight.shape) == 2
            and weight.rows[0].name.startswith(architecture.family.prefix)
            and weight.rows[0].name != architecture.embedding
        )
        heads = config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        key_dim, value_dim = (getattr(config, name, head_dim) for name in ("qk_head_dim", "v_head_dim"))
        self.per_pair = 2 * heads * (key_dim + value_dim)  # of a query and a key, in one layer
        self.layers_by_window = Counter(architecture.blueprint.windows)
        self.per_output = 2 * config.hidden_size * (architecture.blueprint.labels or config.vocab_size)

    def _pairs(self, length: int) -> float:
        """In a sequence's first `length` tokens, over all layers."""
        pairs = 0.0
        for window, layers in self.layers_by_window.items():
            past_window = max(0, length - window) if window else 0
            pairs += layers * (length**2 - past_window**2) / 2
        return pairs

    def __call__(self, episodes: Sequence[Episode]) -> float:
        tokens = pairs = outputs = 0.0
        for prompt, group in groupby(episodes, lambda episode: episode.prompt):
            shared = len(prompt.ids)
            tokens += shared
            pairs += self._pairs(shared)
            for episode in group:
                own = max(0, len(episode.response_ids) - 1 - episode.overlap)
                tokens += own
                pairs += self._pairs(shared + own) - self._pairs(shared)
                outputs += int(episode.response_mask.sum())
        return tokens * self.per_token + pairs * self.per_pair + outputs * self.per_output
