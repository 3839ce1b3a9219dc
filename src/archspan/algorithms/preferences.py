"""The losses on preference pairs. An episode is a pair, and its column `is_rejected` tells the sides apart."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from archspan.algorithms.measures import Numbers
from archspan.batch.episode import Episode
from archspan.config.preferences import DpoLossConfig

Tensors = dict[str, Tensor]
Batch = Mapping[str, Tensor]


def _sums(batch: Batch, values: Tensor) -> Tensor:
    """[2, tokens]: at each token, the sums over its pair's chosen response and over its rejected one."""
    pairs = batch["sequence"]
    # There are fewer sides than tokens, and counting them would wait for the device.
    sums = values.new_zeros(len(values)).index_add(
        0, 2 * pairs + batch["is_rejected"], values * batch["mask"]
    )
    return torch.stack([sums[2 * pairs], sums[2 * pairs + 1]])


@dataclass(frozen=True)
class PairObjective:
    """Each token carries its pair's numbers. The loss weights of a pair's tokens add up to the pair's share."""

    output: ClassVar[str]  # of the head

    def loss_and_rewards(self, batch: Batch) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def _numbers(self, batch: Batch) -> Tensors:
        loss, (chosen, rejected) = self.loss_and_rewards(batch)
        return {
            "loss": loss,
            "accuracy": (chosen > rejected).float(),
            "margin": chosen - rejected,
            "chosen_reward": chosen,
            "rejected_reward": rejected,
        }

    def __call__(self, batch: Batch) -> tuple[Tensor, Tensors]:
        sums = {name: (value * batch["loss_weights"]).sum() for name, value in self._numbers(batch).items()}
        return sums["loss"], sums | {"tokens": batch["mask"].sum()}

    def measure(self, episode: Episode, outputs: numpy.ndarray) -> Numbers:
        columns = episode.per_token | {
            self.output: outputs,
            "mask": episode.response_mask.astype(numpy.float32),
        }
        batch = {name: torch.tensor(column) for name, column in columns.items()}
        batch["sequence"] = torch.zeros(len(outputs), dtype=torch.long)
        return {name: value[0].item() for name, value in self._numbers(batch).items()}


# Of the rewards of the chosen and the rejected response, which are beta times their log-ratios.
DPO_LOSSES: dict[str, Callable[[Tensor, Tensor, DpoLossConfig], Tensor]] = {
    "sigmoid": lambda chosen, rejected, _: -logsigmoid(chosen - rejected),
    "sigmoid_norm": lambda chosen, rejected, _: -logsigmoid(chosen - rejected),
    "hinge": lambda chosen, rejected, _: torch.relu(1 - (chosen - rejected)),
    "ipo": lambda chosen, rejected, config: ((chosen - rejected - 0.5) / config.beta) ** 2,
    "apo_zero": lambda chosen, rejected, _: 1 - chosen.sigmoid() + rejected.sigmoid(),
    "robust": lambda chosen, rejected, config: _robust(chosen - rejected, config.label_smoothing),
}
PER_TOKEN = ("sigmoid_norm", "ipo")  # these divide each reward by its response's length


def _robust(margin: Tensor, flipped: float) -> Tensor:
    return (flipped * logsigmoid(-margin) - (1 - flipped) * logsigmoid(margin)) / (1 - 2 * flipped)


@dataclass(frozen=True)
class DpoObjective(PairObjective):
    config: DpoLossConfig
    output = "logprobs"

    def loss_and_rewards(self, batch: Batch) -> tuple[Tensor, Tensor]:
        config = self.config
        rewards = config.beta * _sums(batch, batch["logprobs"] - batch["ref_logprobs"])
        chosen, rejected = rewards / _sums(batch, batch["mask"]) if config.loss_type in PER_TOKEN else rewards
        return DPO_LOSSES[config.loss_type](chosen, rejected, config), rewards


@dataclass(frozen=True)
class RewardModelObjective(PairObjective):
    """Bradley and Terry's."""

    center_coef: float
    output = "values"

    def loss_and_rewards(self, batch: Batch) -> tuple[Tensor, Tensor]:
        chosen, rejected = scores = _sums(batch, batch["values"].flatten())
        loss = -logsigmoid(chosen - rejected - batch["margin"])
        return loss + self.center_coef * (chosen + rejected) ** 2, scores
