"""Advantage estimators. Each gives one advantage a token; only those under the mask are used."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from archspan.config.schema import AlgorithmConfig


@dataclass(frozen=True)
class Rollouts:
    """A step's episodes in float64, padded to [episodes, tokens]."""

    rewards: Tensor  # the score at an episode's last token, less any KL penalty at each token
    mask: Tensor  # 1 at sampled tokens; 0 at tool output and padding
    groups: Tensor  # [episodes], numbered from 0
    values: Tensor | None = None  # the critic's
    greedy_scores: Tensor | None = None  # [episodes]: the score of the prompt's greedy response

    @property
    def scores(self) -> Tensor:
        return self.rewards.sum(1)

    def group_sum(self, values: Tensor) -> Tensor:
        """For each episode, the sum over its group."""
        return torch.zeros_like(values).index_add_(0, self.groups, values)[self.groups]

    def group_max(self, values: Tensor) -> Tensor:
        peaks = torch.full_like(values, -torch.inf).scatter_reduce_(0, self.groups, values, "amax")
        return peaks[self.groups]

    @property
    def group_size(self) -> Tensor:
        return self.group_sum(torch.ones_like(self.scores))

    def centered(self, weights: Tensor | None = None) -> Tensor:
        """Scores less their group's mean. Shifting first makes equal scores give exactly 0."""
        shifted = self.scores - self.group_max(self.scores)
        weights = torch.ones_like(shifted) if weights is None else weights
        return shifted - self.group_sum(shifted * weights) / self.group_sum(weights)

    def deviation(self) -> Tensor:
        """The group's sample standard deviation, kept off zero."""
        return (self.group_sum(self.centered() ** 2) / (self.group_size - 1).clamp(min=1)).sqrt() + 1e-6

    def per_token(self, values: Tensor) -> Tensor:
        return values.unsqueeze(1) * self.mask


Estimator = Callable[[Rollouts, AlgorithmConfig], Tensor]


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    kept = values[mask > 0]
    variance = kept.var() if len(kept) > 1 else kept.new_zeros(())
    return (values - kept.mean()) * torch.rsqrt(variance + 1e-8) * mask


def discounted_sums(values: Tensor, mask: Tensor, discount: float) -> Tensor:
    """From each token to the end, stepping over masked tokens."""
    sums, running = torch.zeros_like(values), torch.zeros_like(values[:, 0])
    for token in reversed(range(values.shape[1])):
        running = torch.where(mask[:, token] > 0, values[:, token] + discount * running, running)
        sums[:, token] = running
    return sums * mask


def grpo(batch: Rollouts, config: AlgorithmConfig) -> Tensor:
    """Shao et al. 2024, DeepSeekMath. Without the deviation: Liu et al. 2025, Dr. GRPO."""
    return batch.per_token(batch.centered() / (batch.deviation() if config.normalize_by_std else 1))


def grpo_passk(batch: Rollouts, config: AlgorithmConfig) -> Tensor:
    """Tang et al. 2025: how much the group's best score would fall without this response."""
    scores, best = batch.scores, batch.group_max(batch.scores)
    is_best = scores == best
    is_alone = is_best & (batch.group_sum(is_best.double()) == 1) & (batch.group_size > 1)
    gain = torch.where(is_alone, best - batch.group_max(scores.masked_fill(is_best, -torch.inf)), 0)
    return batch.per_token(gain / (batch.deviation() if config.normalize_by_std else 1))


def rloo(batch: Rollouts, config: AlgorithmConfig) -> Tensor:
    """Ahmadian et al. 2024: the baseline is the mean of the group's other responses."""
    return batch.per_token(batch.centered() * batch.group_size / (batch.group_size - 1).clamp(min=1))


def reinforce_pp(batch: Rollouts, config: AlgorithmConfig) -> Tensor:
    """Hu 2025, REINFORCE++: returns, normalised over the whole batch."""
    return whiten(discounted_sums(batch.rewards, batch.mask, config.gamma), batch.mask)


def reinforce_pp_baseline(batch: Rollouts, config: AlgorithmConfig) -> Tensor:
    return whiten(batch.per_token(batch.centered()), batch.mask)


def remax(batch: Rollouts, config: AlgorithmConfig) -> Tensor:
    """Li et al. 2023: the baseline is the greedy response's score."""
    assert batch.greedy_scores is not None
    return discounted_sums(batch.rewards, batch.mask, 1.0) - batch.per_token(batch.greedy_scores)


def opo(batch: Rollouts, config: AlgorithmConfig) -> Tensor:
    """Hao et al. 2025: the baseline is the group's mean, weighted by length."""
    return batch.per_token(batch.centered(batch.mask.sum(1)))


def gpg(batch: Rollouts, config: AlgorithmConfig) -> Tensor:
    """Chu et al. 2025: centred scores, scaled up for the responses whose groups give no gradient."""
    centered = batch.centered()
    informative = batch.group_sum(centered.abs()) > 0
    return batch.per_token(centered * len(centered) / informative.sum().clamp(min=1))


def gae(batch: Rollouts, config: AlgorithmConfig) -> Tensor:
    """Schulman et al. 2015, normalised over the whole batch."""
    return whiten(_raw_gae(batch, config), batch.mask)


def value_targets(batch: Rollouts, config: AlgorithmConfig) -> Tensor:
    assert batch.values is not None
    return _raw_gae(batch, config) + batch.values


def _raw_gae(batch: Rollouts, config: AlgorithmConfig) -> Tensor:
    assert batch.values is not None
    following, value = torch.zeros_like(batch.values), torch.zeros_like(batch.values[:, 0])
    for token in reversed(range(batch.values.shape[1])):
        following[:, token] = value
        value = torch.where(batch.mask[:, token] > 0, batch.values[:, token], value)
    errors = batch.rewards + config.gamma * following - batch.values
    return discounted_sums(errors, batch.mask, config.gamma * config.lam)


ESTIMATORS: dict[str, Estimator] = {
    estimator.__name__: estimator
    for estimator in (grpo, grpo_passk, rloo, reinforce_pp, reinforce_pp_baseline, remax, opo, gpg, gae)
}
