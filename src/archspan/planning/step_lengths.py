"""The lengths of one step's prompts and responses: assumed from a config, or taken from real episodes."""

import random
from collections.abc import Sequence
from functools import cached_property
from statistics import fmean

import numpy
from numpy.typing import NDArray

from archspan.config.preferences import PairConfig
from archspan.config.schema import Config, RunConfig
from archspan.planning.lengths import Batch, Group

SAMPLED_GROUPS = 32  # that stand for a whole step


class StepLengths:
    def __init__(self, groups: Sequence[Group], prompts: float, origin: str = "") -> None:
        """`groups` are a sample of the step's `prompts` groups. `origin` is a sentence on where they are from."""
        self.groups, self.prompts, self.origin = groups, prompts, origin
        self.longest_row: int | None = None  # of all the data, if that was read
        self._batches: dict[int, Batch] = {}

    @cached_property
    def responses(self) -> NDArray[numpy.float64]:
        """The shortest first."""
        lengths = [max(1, length) for group in self.groups for length in group.responses]
        return numpy.sort(numpy.array(lengths, dtype=float))

    @cached_property
    def mean_prompt(self) -> float:
        return fmean(group.prompt for group in self.groups)

    @property
    def group_size(self) -> float:
        return len(self.responses) / len(self.groups)

    @property
    def tokens(self) -> float:
        """With each prompt once."""
        return self.prompts * (self.mean_prompt + self.group_size * float(self.responses.mean()))

    def batch(self, parts: int = 1) -> Batch:
        """One of so many equal parts of the step."""
        if parts not in self._batches:
            prompts = self.prompts / parts
            count = max(1, min(len(self.groups), SAMPLED_GROUPS, round(prompts)))
            # From the middles of equal strata, so that the sample has about the step's mean.
            ordered = sorted(self.groups, key=lambda group: group.tokens)
            sample = [ordered[(2 * index + 1) * len(ordered) // (2 * count)] for index in range(count)]
            self._batches[parts] = Batch(sample, prompts / count)
        return self._batches[parts]


def assumed_lengths(config: RunConfig, longest_row: int, rows: Sequence[Group] = ()) -> StepLengths:
    """`rows` are some of the data's. Without any, a row has half the tokens that it may have."""
    prompts, half = config.trainer.prompts_per_step, max(2, longest_row // 2)
    if not isinstance(config, Config):
        if rows:
            return StepLengths(rows, prompts, "Rows are as long as the data's.")
        sides = 2 if isinstance(config, PairConfig) else 1
        group = Group(half // 2, (half - half // 2,) * sides)
        origin = f"Times assume rows of {half:,} tokens, half of their limit."
        return StepLengths([group] * min(prompts, SAMPLED_GROUPS), prompts, origin)

    rollout = config.rollout
    count, size = min(prompts, SAMPLED_GROUPS), rollout.samples_per_prompt
    shortest, longest = max(1, rollout.min_new_tokens), rollout.max_new_tokens
    shares = (numpy.arange(count * size) + 0.5) / (count * size)
    responses = [round(shortest + share * (longest - shortest)) for share in shares.tolist()]
    random.Random(0).shuffle(responses)
    prompt = round(fmean(row.prompt for row in rows)) if rows else half
    groups = [Group(prompt, tuple(responses[first::count])) for first in range(count)]
    origin = (
        f"Times assume prompts of {prompt:,} tokens, {'as in the data' if rows else 'half of their limit'}, and "
        f"responses spread evenly from {shortest:,} to {longest:,}."
    )
    return StepLengths(groups, prompts, origin)
