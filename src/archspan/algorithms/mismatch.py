"""Corrections for a sampler whose probabilities are not the trainer's. None of them has a gradient."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import log

import torch
from torch import Tensor

from archspan.algorithms.losses import MAX_LOG_RATIO, Tokens
from archspan.config.algorithm import AlgorithmConfig


@dataclass(frozen=True)
class Mismatch:
    config: AlgorithmConfig
    sampled: Tokens  # before any is rejected
    log_ratio: Tensor  # the trainer's log-probs less the sampler's

    @classmethod
    def of(cls, batch: Mapping[str, Tensor], config: AlgorithmConfig) -> "Mismatch":
        logprobs = batch["logprobs"]
        if config.old_logprobs == "sampler":
            old, trainers = batch["rollout_logprobs"], logprobs.detach()
        else:  # in a step's first update, the policy being scored is the old policy
            old = trainers = batch.get("old_logprobs", logprobs.detach())
        tokens = Tokens(
            logprobs, old, batch["advantages"], batch["mask"], batch["sequence"], batch.get("selected")
        )
        return cls(config, tokens, trainers - batch.get("rollout_logprobs", trainers))

    def accepted(self) -> Tokens:
        """With a mask of 0 wherever any rule rejects."""
        mask = self.sampled.mask
        for rule, limit in self.config.rejection.items():
            statistic = self._statistic(rule)
            if isinstance(limit, tuple):
                mask = mask * ((statistic >= log(limit[0])) & (statistic <= log(limit[1])))
            else:
                mask = mask * (statistic <= limit)
        return replace(self.sampled, mask=mask)

    def _statistic(self, rule: str) -> Tensor:
        """An estimate of KL(sampler, trainer), for the token or its episode."""
        level, _, estimator = rule.rpartition("_")
        log_ratio = self.log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
        match estimator:
            case "k1":
                estimates = -log_ratio
            case "k2":
                estimates = 0.5 * log_ratio**2
            case _:
                estimates = log_ratio.expm1() - log_ratio
        match level:
            case "token":
                return estimates
            case "seq_sum":
                return self.sampled.sequence_sum(estimates)
            case "seq_mean":
                return self.sampled.sequence_mean(estimates)
            case _:
                return self.sampled.sequence_max(estimates)

    def weights(self, level: str) -> tuple[Tensor, Tensor]:
        """Importance weights from the sampler to the trainer, and which of them met a limit."""
        log_ratio = self.sampled.sequence_sum(self.log_ratio) if level == "sequence" else self.log_ratio
        ratio = log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
        if bounds := self.config.importance_bounds:
            weights = torch.where((ratio >= bounds[0]) & (ratio <= bounds[1]), ratio, 0)
        else:
            weights = ratio.clamp(max=self.config.importance_cap)
        return weights, weights != ratio


def start_weights(batch: Mapping[str, Tensor], config: AlgorithmConfig, level: str) -> Tensor:
    """The importance weights of a step's tokens, from their old log-probs and before any advantage."""
    old = batch["old_logprobs"]
    return Mismatch.of({**batch, "logprobs": old, "advantages": torch.zeros_like(old)}, config).weights(
        level
    )[0]


def mean_weight(batch: Mapping[str, Tensor], config: AlgorithmConfig, level: str) -> float:
    """Over a step's tokens, or its episodes. It is 1 if no weight is left to divide."""
    shares, sequence = batch["mask"].double(), batch["sequence"]
    if level == "sequence":
        shares = shares / sequence.bincount(shares).clamp(min=1)[sequence]
    mean = float((start_weights(batch, config, level) * shares).sum() / shares.sum())
    return mean if mean > 1e-8 else 1.0
