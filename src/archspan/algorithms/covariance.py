"""Which tokens Clip-Cov and KL-Cov act on. It sees a whole update, so that no micro-batch or layout matters."""

from collections.abc import Mapping, Sequence

import numpy
import torch
from torch import Tensor

from archspan.algorithms.losses import pessimistic
from archspan.algorithms.mismatch import Mismatch
from archspan.config.algorithm import AlgorithmConfig

COVARIANCE_LOSSES = ("clip_cov", "kl_cov")


def select(batch: Mapping[str, Tensor], config: AlgorithmConfig, seed: Sequence[int]) -> Tensor:
    tokens = Mismatch.of(batch, config).accepted()
    is_trained = tokens.mask > 0
    advantages, logprobs = tokens.advantages, tokens.logprobs
    covariance = (advantages - advantages[is_trained].mean()) * (logprobs - logprobs[is_trained].mean())
    if config.loss == "kl_cov":
        share, is_candidate, priority = config.kl_cov_ratio, is_trained, covariance
    else:
        _, clipped = pessimistic(tokens.log_ratio.exp(), advantages, config)
        is_between = (covariance > config.clip_cov_lb) & (covariance < config.clip_cov_ub)
        share, is_candidate = config.clip_cov_ratio, is_trained & is_between & ~clipped
        # Each token has its own draw, so a candidate that rounding adds does not change the others'.
        priority = torch.from_numpy(numpy.random.default_rng(seed).random(len(covariance), numpy.float32))
    count = max(1, int(share * int(is_trained.sum())))
    best = priority.masked_fill(~is_candidate, -torch.inf).topk(count).indices
    return torch.zeros_like(is_candidate).index_fill(0, best, True) & is_candidate
