"""The random episodes on which a model is verified."""

import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy

from archspan.batch.episode import Episode, Prompt
from archspan.bridge.architecture import Architecture


class Group(NamedTuple):
    images: int  # in the prompt, if the model sees them
    text_tokens: int  # after those
    response_lengths: tuple[int, ...]


# The second is longer than a chunk of linear attention.
GROUPS = (Group(2, 20, (1, 7, 12)), Group(0, 66, (5, 9)), Group(1, 4, (3,)))
TOKEN_FIELDS = ("token_id", "token_index")  # how a config's special tokens end


def random_episodes(architecture: Architecture) -> list[Episode]:
    """The same on every rank. Their column `weights` gives each token's share of a made-up loss."""
    rng = random.Random(0)
    vocabulary = _ordinary_tokens(architecture)
    vision = architecture.blueprint.vision
    episodes = []
    for group in GROUPS:
        image_ids, images = vision.example(group.images) if vision and group.images else ([], {})
        ids = rng.choices(vocabulary, k=3) + image_ids + rng.choices(vocabulary, k=group.text_tokens)
        prompt = Prompt(ids, images)
        for length in group.response_lengths:
            weights = numpy.array([rng.gauss() for _ in range(length)], dtype=numpy.float32)
            episodes.append(
                Episode(prompt, rng.choices(vocabulary, k=length), per_token={"weights": weights})
            )
    return episodes


def token_budget(episodes: Sequence[Episode]) -> int:
    """At which one micro-batch holds two groups, and another holds the third."""
    return max(len(episode.prompt.ids) for episode in episodes) + 35


def _ordinary_tokens(architecture: Architecture) -> list[int]:
    special = {
        value
        for name, value in vars(architecture.config).items()
        if name.endswith(TOKEN_FIELDS) and isinstance(value, int)
    }
    return [token for token in range(architecture.blueprint.vocab_size) if token not in special]
