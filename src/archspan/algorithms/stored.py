"""Advantages of stored episodes. It runs on a rank, which fetches tokens only if the estimator reads them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import numpy
import torch
from torch import Tensor

from archspan.algorithms.advantages import Rollouts
from archspan.algorithms.measures import token_kl
from archspan.batch.episode import Episode, Prompt
from archspan.batch.handles import Fetcher, Handle


@dataclass(frozen=True)
class ScoredBatch:
    handles: list[Handle]
    rewards: list[float]
    scores: list[float]  # the rewards, less the KL penalties of all tokens
    groups: list[int]
    greedy_rewards: list[float] | None
    kl_coef: float  # in the reward
    kl_estimator: str
    # The parts of the rewards that come before the end: an episode, an index in its response, and a value.
    turn_rewards: Sequence[tuple[int, int, float]] = ()

    def rollouts(self) -> Rollouts:
        sizes = [handle.size for handle in self.handles]
        has_values = "old_values" in self.handles[0].spans
        greedy_scores = None
        if self.greedy_rewards is not None:
            greedy_scores = torch.tensor(self.greedy_rewards, dtype=torch.float64)
        return Rollouts(
            scores=torch.tensor(self.scores, dtype=torch.float64),
            lengths=torch.tensor([size.response_tokens for size in sizes]),
            trained_tokens=torch.tensor([size.trained_tokens for size in sizes]),
            groups=torch.tensor(self.groups).unique(return_inverse=True)[1],
            greedy_scores=greedy_scores,
            load_rewards=self._token_rewards,
            load_mask=lambda: self._joined(lambda episode: episode.response_mask),
            load_values=self._values if has_values else None,
        )

    @cached_property
    def _episodes(self) -> list[Episode]:
        """Without their prompts, so that only one group's pixels are here at a time."""
        fetch, episodes, no_prompt = Fetcher(), [], Prompt([])
        for _, group in groupby(self.handles, lambda handle: handle.stored):
            episodes += [replace(fetch(handle), prompt=no_prompt, branches=(), images=()) for handle in group]
            fetch.groups.clear()
        return episodes

    def _joined(self, column: Callable[[Episode], numpy.ndarray]) -> Tensor:
        return torch.from_numpy(numpy.concatenate([column(episode) for episode in self._episodes]))

    def _values(self) -> Tensor:
        return self._joined(lambda episode: episode.per_token["old_values"])

    def _token_rewards(self) -> Tensor:
        lengths = torch.tensor([handle.size.response_tokens for handle in self.handles])
        rewards = torch.zeros(int(lengths.sum()), dtype=torch.float64)
        ends = lengths.cumsum(0)
        rewards[ends - 1] = torch.tensor(self.rewards, dtype=torch.float64)
        if self.turn_rewards:
            table = torch.tensor(self.turn_rewards, dtype=torch.float64)
            episodes, indices, values = table[:, 0].long(), table[:, 1].long(), table[:, 2]
            rewards.index_add_(0, ends[episodes] - 1, -values)
            rewards.index_add_(0, (ends - lengths)[episodes] + indices, values)
        if self.kl_coef:
            for part, episode in zip(rewards.split(lengths.tolist()), self._episodes, strict=True):
                part -= self.kl_coef * token_kl(episode, episode.per_token["old_logprobs"], self.kl_estimator)
        return rewards
