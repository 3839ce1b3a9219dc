"""A padded batch of random episodes, and what Archspan makes of it."""

import torch

from archspan.algorithms.advantages import Rollouts
from archspan.algorithms.aggregation import token_weights
from archspan.algorithms.covariance import COVARIANCE_LOSSES, select
from archspan.algorithms.estimation import estimate
from archspan.algorithms.mismatch import mean_weight
from archspan.algorithms.objectives import PolicyObjective
from archspan.config.algorithm import AlgorithmConfig

# Each rejects some tokens of the batch, and keeps some.
REJECTIONS = {
    "token_k1": (0.7, 1.2),
    "token_k2": 0.05,
    "token_k3": 0.05,
    "seq_sum_k1": (0.5, 1.5),
    "seq_sum_k2": 0.3,
    "seq_sum_k3": 0.3,
    "seq_mean_k1": (0.9, 1.05),
    "seq_mean_k2": 0.04,
    "seq_mean_k3": 0.04,
    "seq_max_k2": 0.15,
    "seq_max_k3": 0.15,
}


class RandomBatch:
    """Three interleaved groups, with tool output in the responses."""

    def __init__(self, seed, episodes=12, longest=14):
        generator = torch.Generator().manual_seed(seed)
        noise = torch.randn(6, episodes, longest, generator=generator)
        uniform = torch.rand(3, episodes, longest, generator=generator)
        self.lengths = torch.randint(2, longest + 1, [episodes], generator=generator)
        self.groups = torch.arange(episodes) % 3
        self.is_token = torch.arange(longest) < self.lengths[:, None]
        is_last = torch.arange(longest) == self.lengths[:, None] - 1
        self.mask = (self.is_token & ((uniform[0] > 0.25) | is_last)).float()
        self.rewards = noise[0] * self.mask * (is_last | (uniform[1] > 0.8))
        self.parts = {"right": (noise[1, :, 0] > 0).float(), "style": 10 * noise[1, :, 1]}
        self.advantages = noise[2] * self.mask
        self.old = -noise[3].abs() * 1.5 - 0.01
        self.logprobs = (self.old + 0.7 * noise[4]).clamp(max=-0.01)
        self.sampler = (self.old + 0.3 * noise[5]).clamp(max=-0.01)
        self.squares = self.old.exp() ** 2 + uniform[2] * (1 - self.old.exp()) ** 2
        self.norms = 1 - 2 * self.old.exp() + self.squares

    def padded(self, flat):
        return torch.zeros(self.mask.shape).masked_scatter(self.is_token, flat.float())

    def estimated(self, **options):
        rollouts = Rollouts(
            self.rewards.sum(1),
            self.lengths,
            self.mask.sum(1),
            self.groups,
            load_rewards=lambda: self.rewards[self.is_token],
            load_mask=lambda: self.mask[self.is_token],
            load_gradient_norms=lambda: self.norms[self.is_token],
            reward_parts={key: part.double() for key, part in self.parts.items()},
        )
        found = estimate(rollouts, AlgorithmConfig(**options))
        return (
            found.per_episode[:, None] * self.mask
            if found.per_token is None
            else self.padded(found.per_token)
        )

    def row(self, config):
        weights = token_weights(self.mask.sum(1).tolist(), config.aggregation, self.mask.shape[1])
        columns = {
            "logprobs": self.logprobs,
            "old_logprobs": self.old,
            "rollout_logprobs": self.sampler,
            "advantages": self.advantages,
            "entropy": self.norms,
            "mask": self.mask,
            "sequence": torch.arange(len(self.mask))[:, None].expand_as(self.mask),
            "loss_weights": torch.tensor(weights)[:, None] * self.mask,
        }
        return {name: column[self.is_token] for name, column in columns.items()}

    def objective(self, **options):
        """The loss, its gradient in the log-probs, and the sums that are reported."""
        config = AlgorithmConfig(**{"importance": "none"} | options)
        row = self.row(config)
        if config.loss in COVARIANCE_LOSSES:
            row["selected"] = select(row, config, [0])
        mean = mean_weight(row, config, config.importance) if config.importance_normalize else 1.0
        row["logprobs"].requires_grad_()
        loss, sums = PolicyObjective(config, 0.0, config.importance, mean)(row)
        return loss.detach(), self.padded(torch.autograd.grad(loss, row["logprobs"])[0]), sums
