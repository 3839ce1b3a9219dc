"""Policy losses. Each gives a loss for every token, and which tokens it clipped."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from archspan.config.algorithm import AlgorithmConfig

MAX_LOG_RATIO = 20.0


@dataclass(frozen=True)
class Tokens:
    """The response tokens of whole episodes, in one row."""

    logprobs: Tensor
    old_logprobs: Tensor  # before the step's first update
    advantages: Tensor
    mask: Tensor
    sequence: Tensor  # which episode each token belongs to, numbered from 0
    selected: Tensor | None = None  # by `clip_cov` or `kl_cov`, among all tokens of the update

    @property
    def log_ratio(self) -> Tensor:
        return (self.logprobs - self.old_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)

    def sequence_sum(self, values: Tensor) -> Tensor:
        """For each token, the sum over its episode's unmasked tokens."""
        return torch.zeros_like(values).index_add(0, self.sequence, values * self.mask)[self.sequence]

    def sequence_mean(self, values: Tensor) -> Tensor:
        return self.sequence_sum(values) / self.sequence_sum(self.mask).clamp(min=1)

    def sequence_max(self, values: Tensor) -> Tensor:
        """Of values that are not negative."""
        return torch.zeros_like(values).scatter_reduce(0, self.sequence, values * self.mask, "amax")[
            self.sequence
        ]


PolicyLoss = Callable[[Tokens, AlgorithmConfig], tuple[Tensor, Tensor]]


def _clipped(ratio: Tensor, config: AlgorithmConfig) -> Tensor:
    return ratio.clamp(1 - config.clip_low, 1 + config.clip_high)


def pessimistic(ratio: Tensor, advantages: Tensor, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    plain, bounded = -advantages * ratio, -advantages * _clipped(ratio, config)
    return torch.where(bounded > plain, bounded, plain), bounded > plain


def ppo(tokens: Tokens, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """Schulman et al. 2017, with DAPO's separate bounds and the dual clip of Ye et al. 2020."""
    loss, clipped = pessimistic(tokens.log_ratio.exp(), tokens.advantages, config)
    if config.dual_clip:
        loss = torch.where(tokens.advantages < 0, loss.minimum(-tokens.advantages * config.dual_clip), loss)
    return loss, clipped


def gspo(tokens: Tokens, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """Zheng et al. 2025, in its token form: the sequence's ratio, with each token's own gradient."""
    log_ratio = tokens.sequence_mean(tokens.log_ratio).detach() + tokens.logprobs - tokens.logprobs.detach()
    return pessimistic(log_ratio.exp(), tokens.advantages, config)


def cispo(tokens: Tokens, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """MiniMax-M1, 2025: the weight is clipped, and every token keeps a gradient."""
    ratio = tokens.log_ratio.detach().exp()
    weight = _clipped(ratio, config)
    return -weight * tokens.advantages * tokens.logprobs, weight != ratio


def sapo(tokens: Tokens, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """Gao et al. 2025: a sigmoid gate in place of the clip."""
    tau = torch.where(tokens.advantages > 0, *config.sapo_tau)
    gate = torch.sigmoid(tau * (tokens.log_ratio.exp() - 1)) * 4 / tau
    return -gate * tokens.advantages, torch.zeros_like(tokens.mask)


def geo_mean(tokens: Tokens, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """Zhao et al. 2025, GMPO: the geometric mean of ratios, each clipped in log space."""
    log_ratio, sign = tokens.log_ratio, tokens.advantages.sign()
    bounded = log_ratio.clamp(-config.clip_low, config.clip_high)
    clipped = sign * bounded < sign * log_ratio
    ratio = tokens.sequence_mean(torch.where(clipped, bounded, log_ratio)).exp()
    return -tokens.sequence_mean(tokens.advantages) * ratio, clipped


def pg(tokens: Tokens, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """The plain policy gradient."""
    return -tokens.advantages * tokens.logprobs, torch.zeros_like(tokens.mask)


def _dppo(tokens: Tokens, divergence: Tensor, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """Qi et al. 2026: a token has no gradient once it has moved too far the way that its advantage points."""
    log_ratio = tokens.log_ratio.detach()
    too_high = (log_ratio > 0) & (divergence > config.clip_high)
    too_low = (log_ratio < 0) & (divergence > config.clip_low)
    clipped = torch.where(tokens.advantages > 0, too_high, too_low)
    weight = log_ratio.exp().clamp(max=config.dual_clip or torch.inf)
    return -weight * tokens.advantages * tokens.logprobs * ~clipped, clipped


def dppo_tv(tokens: Tokens, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """By the total variation between the old and the new policy, over this token and all others as one."""
    return _dppo(tokens, (tokens.logprobs.detach().exp() - tokens.old_logprobs.exp()).abs(), config)


def dppo_kl(tokens: Tokens, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """By their KL, likewise."""
    new, old = tokens.logprobs.detach(), tokens.old_logprobs
    new_rest, old_rest = -new.expm1(), -old.expm1()
    divergence = old.exp() * (old - new) + old_rest * ((old_rest + 1e-8) / (new_rest + 1e-8)).log()
    return _dppo(tokens, divergence, config)


def clip_cov(tokens: Tokens, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """Cui et al. 2025: the clipped loss, without the selected tokens."""
    assert tokens.selected is not None
    loss, _ = pessimistic(tokens.log_ratio.exp(), tokens.advantages, config)
    return loss * ~tokens.selected, tokens.selected


def kl_cov(tokens: Tokens, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """Cui et al. 2025: no clip, and a penalty that holds the selected tokens at the old policy."""
    assert tokens.selected is not None
    penalty = config.ppo_kl_coef * tokens.log_ratio.abs() * tokens.selected
    return penalty - tokens.advantages * tokens.log_ratio.exp(), tokens.selected


LOSSES: dict[str, PolicyLoss] = {
    loss.__name__: loss for loss in (ppo, gspo, cispo, sapo, geo_mean, pg, dppo_tv, dppo_kl, clip_cov, kl_cov)
}


def value_loss(values: Tensor, old_values: Tensor, targets: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    plain = (values - targets) ** 2
    bounded = (values.clamp(old_values - clip, old_values + clip) - targets) ** 2
    return 0.5 * torch.where(bounded > plain, bounded, plain), bounded > plain
