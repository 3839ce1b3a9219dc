"""Counts the matrix products that we really do: a shared prompt once, and the head only where it is asked."""

from collections.abc import Sequence
from itertools import groupby
from math import prod

from archspan.bridge.architecture import Architecture
from archspan.episode import Episode


class FlopCounter:
    """The language model's forward pass. Vision towers and sliding windows are not counted."""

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
        widths = [
            shape[1]
            for name, shape in architecture.shapes.items()
            if name.endswith("self_attn.o_proj.weight")
        ]
        self.per_pair = 4 * sum(widths)
        self.per_output = 2 * config.hidden_size * (architecture.blueprint.labels or config.vocab_size)

    def __call__(self, episodes: Sequence[Episode]) -> float:
        tokens = pairs = outputs = 0.0
        for prompt, group in groupby(episodes, lambda episode: episode.prompt):
            shared = len(prompt.ids)
            tokens, pairs = tokens + shared, pairs + shared**2 / 2
            for episode in group:
                own = max(0, len(episode.response_ids) - 1 - episode.overlap)
                tokens, pairs = tokens + own, pairs + own * (shared + own / 2)
                outputs += sum(episode.response_mask)
        return tokens * self.per_token + pairs * self.per_pair + outputs * self.per_output
