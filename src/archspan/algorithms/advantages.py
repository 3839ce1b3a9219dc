"""Advantage estimators. Each gives one advantage a token; only those under the mask are used."""

from collections.abc import Callable
from functools import cache, partial

import torch
from numpy.typing import NDArray
from torch import Tensor

from archspan.algorithms.ragged import Ragged, Repeated, as_ragged, gather
from archspan.algorithms.scan import following, over_trained_tokens, suffix_sums
from archspan.algorithms.segments import Segments
from archspan.config.algorithm import AlgorithmConfig

Load = Callable[[], Tensor]  # gives all episodes' tokens in one row, in any dtype


class Rollouts:
    """A step's episodes.

    These act as float64 tensors of [episodes, tokens], padded with 0. Each is loaded when it is first used.
        rewards: a turn's reward at its last token and the rest at the episode's, less any KL penalty at each
        mask: 1 at sampled tokens; 0 at tool output and padding
        values: the critic's, or None
        gradient_norms: for a token baseline, the squared norm of each weighted log-prob's gradient in the logits

    These are [episodes].
        scores: the sum of an episode's rewards
        lengths, trained_tokens: how many tokens its response has, and how many of them are under the mask
        groups: numbered from 0
        greedy_scores: the score of the prompt's greedy response, or None
        reward_parts: the values of `gdpo_reward_keys`, by key
    """

    def __init__(
        self,
        scores: Tensor,
        lengths: Tensor,
        trained_tokens: Tensor,
        groups: Tensor,
        greedy_scores: Tensor | None = None,
        *,
        load_rewards: Load,
        load_mask: Load,
        load_values: Load | None = None,
        load_gradient_norms: Load | None = None,
        reward_parts: dict[str, Tensor] | None = None,
    ) -> None:
        self.segments = Segments(lengths)
        self.lengths, self.trained_tokens = lengths.clone(), trained_tokens
        self.groups: Tensor = groups.unique(return_inverse=True)[1]
        self.greedy_scores = None if greedy_scores is None else greedy_scores.double()
        self._scores, self._load_mask = scores.double(), cache(load_mask)
        self.rewards = self._column(load_rewards)
        self.mask = self._column(self._load_mask)
        self.values = None if load_values is None else self._column(load_values)
        self.gradient_norms = None if load_gradient_norms is None else self._column(load_gradient_norms)
        self.reward_parts = reward_parts or {}
        self.gae_cache: dict[tuple[float, float], Tensor] = {}  # by gamma and lambda

    def _column(self, load: Load) -> Ragged:
        return Ragged(self.segments, torch.zeros(len(self.lengths), 1, dtype=torch.float64), load)

    @property
    def scores(self) -> Tensor:
        if self.rewards.may_have_changed:  # a user's function may shape them in place
            return self.rewards.sum(1)
        return self._scores.clone()

    def group_sum(self, values: Tensor) -> Tensor:
        """For each episode, the sum over its group."""
        return torch.zeros_like(values).index_add_(0, self.groups, values)[self.groups]

    def group_max(self, values: Tensor) -> Tensor:
        peaks = torch.full_like(values, -torch.inf).scatter_reduce_(0, self.groups, values, "amax")
        return peaks[self.groups]

    @property
    def group_size(self) -> Tensor:
        return self.group_sum(torch.ones_like(self.scores))

    def centered(self, weights: Tensor | None = None, scores: Tensor | None = None) -> Tensor:
        """Scores less their group's mean. Shifting first makes equal scores give exactly 0."""
        scores = self.scores if scores is None else scores
        shifted = scores - self.group_max(scores)
        weights = torch.ones_like(shifted) if weights is None else weights
        return shifted - self.group_sum(shifted * weights) / self.group_sum(weights)

    def deviation(self, scores: Tensor | None = None) -> Tensor:
        """The group's sample standard deviation, kept off zero."""
        squares = self.centered(scores=scores) ** 2
        return (self.group_sum(squares) / (self.group_size - 1).clamp(min=1)).sqrt() + 1e-6

    def per_token(self, values: Tensor) -> Tensor:
        """An episode's value at each of its sampled tokens. Returned as it is, it costs nothing per token."""
        if values.shape != self.lengths.shape or self.mask.may_have_changed:
            return values.unsqueeze(1) * self.mask
        return Repeated(self.segments, values.detach().to(torch.float64, copy=True), self._load_mask)


Estimator = Callable[[Rollouts, AlgorithmConfig], Tensor]


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    mean, variance = _moments(values[mask > 0])
    whitened = values - mean
    whitened *= torch.rsqrt(variance + 1e-8)  # in place, since a copy can take a gigabyte
    whitened *= mask
    return whitened


def _moments(values: Tensor) -> tuple[Tensor, Tensor]:
    variance = values.var() if len(values) > 1 else values.new_zeros(())
    return values.mean(), variance


def discounted_sums(values: Tensor, mask: Tensor, discount: float) -> Tensor:
    """From each token to the end, stepping over masked tokens."""
    return over_trained_tokens(partial(suffix_sums, discount=discount), mask, values)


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
    """Centred scores, normalised over the whole batch's tokens."""
    return _whitened_by_token(batch, batch.centered())


def _whitened_by_token(batch: Rollouts, per_episode: Tensor) -> Tensor:
    tokens = batch.trained_tokens
    shifted = per_episode - (per_episode * tokens).sum() / tokens.sum()
    variance = (shifted**2 * tokens).sum() / (tokens.sum() - 1).clamp(min=1)
    return batch.per_token(shifted * torch.rsqrt(variance + 1e-8))


def gdpo(batch: Rollouts, config: AlgorithmConfig) -> Tensor:
    """Liu et al. 2026: GRPO on each part of the reward, summed, and normalised over the whole batch's tokens."""
    keys, total = config.gdpo_reward_keys, torch.zeros_like(batch.scores)
    for key, weight in zip(keys, config.gdpo_reward_weights or [1.0] * len(keys), strict=True):
        part = batch.reward_parts[key]
        total += (
            weight * batch.centered(scores=part) / (batch.deviation(part) if config.normalize_by_std else 1)
        )
    return _whitened_by_token(batch, total)


def optimal_token_baseline(batch: Rollouts, config: AlgorithmConfig) -> Tensor:
    """Li et al. 2026: at each position, the group's mean return, weighted by the gradient's norm so far."""
    return _token_baseline(batch, counts_tool_output=True)


def tir_optimal_token_baseline(batch: Rollouts, config: AlgorithmConfig) -> Tensor:
    """The same, where a position counts only sampled tokens."""
    return _token_baseline(batch, counts_tool_output=False)


def _token_baseline(batch: Rollouts, counts_tool_output: bool) -> Tensor:
    assert batch.gradient_norms is not None
    segments = batch.segments
    mask, norms, returns = (
        gather(segments, torch.float64, as_ragged(column, segments).read)
        for column in (batch.mask, batch.gradient_norms, discounted_sums(batch.rewards, batch.mask, 1.0))
    )
    # One group is padded at a time.
    by_group = batch.groups.argsort(stable=True).split(batch.groups.bincount().tolist())
    for members in by_group:
        offsets = torch.arange(int(batch.lengths[members].max()))
        index = (segments.starts[members, None] + offsets).clamp(max=segments.tokens - 1)
        is_trained = (offsets < batch.lengths[members, None]) & (mask[index] > 0)
        if not counts_tool_output:
            is_trained, order = is_trained.sort(dim=1, descending=True, stable=True)
            index = index.gather(1, order)
        weights = (norms[index] * is_trained).cumsum(1) * is_trained
        baseline = (weights * returns[index]).sum(0) / (weights.sum(0) + 1e-8)
        # Where the longest response goes on alone, it would be its own baseline.
        counts = is_trained.sum(1, keepdim=True)
        runner_up = counts.flatten().sort().values[-2] if len(members) > 1 else 0
        is_alone = (counts > runner_up) & (offsets >= runner_up)
        returns[index[is_trained]] -= (baseline * ~is_alone)[is_trained]
    return Ragged.holding(segments, torch.zeros(len(batch.lengths), 1, dtype=torch.float64), returns)


def remax(batch: Rollouts, config: AlgorithmConfig) -> Tensor:
    """Li et al. 2023: the baseline is the greedy response's score."""
    assert batch.greedy_scores is not None
    return discounted_sums(batch.rewards, batch.mask, 1.0) - batch.per_token(batch.greedy_scores)


def opo(batch: Rollouts, config: AlgorithmConfig) -> Tensor:
    """Hao et al. 2025: the baseline is the group's mean, weighted by length."""
    return batch.per_token(batch.centered(batch.trained_tokens.double()))


def gpg(batch: Rollouts, config: AlgorithmConfig) -> Tensor:
    """Chu et al. 2025: centred scores, scaled up for the responses whose groups give no gradient."""
    centered = batch.centered()
    informative = batch.group_sum(centered.abs()) > 0
    return batch.per_token(centered * len(centered) / informative.sum().clamp(min=1))


def gae(batch: Rollouts, config: AlgorithmConfig) -> Tensor:
    """Schulman et al. 2015, normalised over the whole batch."""
    return whiten(raw_gae(batch, config), batch.mask)


def raw_gae(batch: Rollouts, config: AlgorithmConfig) -> Tensor:
    """Before it is normalised. The critic's targets are this plus its values, so the batch keeps it."""
    assert batch.values is not None
    gamma, lam = config.gamma, config.lam

    def formula(lengths: NDArray, rewards: NDArray, values: NDArray) -> NDArray:
        errors = rewards + gamma * following(lengths, values) - values
        return suffix_sums(lengths, errors, gamma * lam)

    if (gamma, lam) not in batch.gae_cache:
        batch.gae_cache[gamma, lam] = over_trained_tokens(formula, batch.mask, batch.rewards, batch.values)
    return batch.gae_cache[gamma, lam]


ESTIMATORS: dict[str, Estimator] = {
    estimator.__name__: estimator
    for estimator in (
        grpo,
        grpo_passk,
        rloo,
        reinforce_pp,
        reinforce_pp_baseline,
        remax,
        opo,
        gpg,
        gae,
        gdpo,
        optimal_token_baseline,
        tir_optimal_token_baseline,
    )
}
