"""Training on preference pairs: DPO, and reward models."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from archspan.algorithms.measures import Numbers
from archspan.algorithms.preferences import DpoObjective, PairObjective, RewardModelObjective
from archspan.batch.handles import Handle
from archspan.batch.size import Size
from archspan.config.preferences import DpoConfig, RewardModelConfig
from archspan.engine.protocol import Head, Loss
from archspan.trainer import supervised
from archspan.trainer.jobs import DpoJob, RewardModelJob
from archspan.trainer.timer import Timer
from archspan.workers.group import Workers
from archspan.workers.passes import Pass
from archspan.workers.roles import ACTOR, REFERENCE


def train_dpo(config: DpoConfig) -> Path:
    return supervised.run(DpoJob(config), Preference(DpoObjective(config.dpo), has_reference=True))


def train_reward_model(config: RewardModelConfig) -> Path:
    objective = RewardModelObjective(config.reward_model.center_coef)
    return supervised.run(RewardModelJob(config), Preference(objective, has_reference=False))


class Preference:
    aggregation = "seq-mean-token-mean"  # an episode is a pair, so all pairs weigh the same

    def __init__(self, objective: PairObjective, has_reference: bool) -> None:
        self.objective, self.has_reference = objective, has_reference
        self.loss: Loss = objective
        self.request = Pass(Head(objective.output), reads=("ref_logprobs",) if has_reference else ())

    def prepare(self, workers: Workers, rows: Sequence[Handle], timer: Timer) -> None:
        if not self.has_reference:
            return
        role = REFERENCE if REFERENCE in workers.roles else ACTOR
        with timer("reference"):
            workers.forward(role, rows, Pass(Head(adapters=role == REFERENCE), keep_as="ref_logprobs"))

    def measure(self, workers: Workers, rows: Sequence[Handle]) -> list[Numbers]:
        measured = workers.forward(ACTOR, rows, replace(self.request, measure=self.objective.measure))
        return [numbers | {"weight": 1} for numbers in measured]

    def tokens(self, size: Size) -> int:
        return size.prompt_tokens + size.response_tokens
