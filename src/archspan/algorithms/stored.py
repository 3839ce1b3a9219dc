"""Advantages of stored episodes. It runs on a rank, which fetches tokens only if the estimator reads them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby

import numpy
import torch
from torch import Tensor

from archspan.algorithms.advantages import Rollouts
from archspan.algorithms.measures import token_kl
from archspan.algorithms.mismatch import start_weights
from archspan.batch.episode import Episode, Prompt
from archspan.batch.handles import Fetcher, Handle
from archspan.config.algorithm import AlgorithmConfig


def fetch_responses(handles: Iterable[Handle]) -> list[Episode]:
    """Without their prompts, so that only one group's pixels are here at a time."""
    fetch, episodes, no_prompt = Fetcher(), [], Prompt([])
    for _, group in groupby(handles, lambda handle: handle.stored):
        episodes += [
            replace(fetch(handle), prompt=no_prompt, branches=(), images=(), routes=None) for handle in group
        ]
        fetch.groups.clear()
    return episodes


def in_one_row(episodes: Sequence[Episode], columns: Iterable[str]) -> dict[str, Tensor]:
    """The columns, `mask` and `sequence`, as a loss gets them."""
    arrays = {name: numpy.concatenate([episode.per_token[name] for episode in episodes]) for name in columns}
    arrays["mask"] = numpy.concatenate([episode.response_mask for episode in episodes], dtype=numpy.float32)
    lengths = [len(episode.response_ids) for episode in episodes]
    arrays["sequence"] = numpy.repeat(numpy.arange(len(episodes)), lengths)
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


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
    reward_parts: dict[str, list[float]] = field(default_factory=dict)
    config: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    importance: str = "none"  # the weights that a token baseline takes into account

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
            load_gradient_norms=self._gradient_norms if "score_norms" in self.handles[0].spans else None,
            reward_parts={
                key: torch.tensor(part, dtype=torch.float64) for key, part in self.reward_parts.items()
            },
        )

    @cached_property
    def _episodes(self) -> list[Episode]:
        return fetch_responses(self.handles)

    def _joined(self, column: Callable[[Episode], numpy.ndarray]) -> Tensor:
        return torch.from_numpy(numpy.concatenate([column(episode) for episode in self._episodes]))

    def _values(self) -> Tensor:
        return self._joined(lambda episode: episode.per_token["old_values"])

    def _gradient_norms(self) -> Tensor:
        # Rounding can take the norm of a nearly certain token below 0.
        norms = self._joined(lambda episode: episode.per_token["score_norms"]).clamp(min=0)
        if self.importance == "none":
            return norms
        batch = in_one_row(self._episodes, ("old_logprobs", "rollout_logprobs"))
        return norms * start_weights(batch, self.config, self.importance) ** 2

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
            old = "rollout_logprobs" if self.config.old_logprobs == "sampler" else "old_logprobs"
            for part, episode in zip(rewards.split(lengths.tolist()), self._episodes, strict=True):
                part -= self.kl_coef * token_kl(episode, episode.per_token[old], self.kl_estimator)
        return rewards
