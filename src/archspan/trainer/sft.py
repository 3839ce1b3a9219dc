"""Supervised fine-tuning: the loss is on the assistant's turns."""

from collections.abc import Sequence
from pathlib import Path

from archspan.algorithms.measures import Numbers, log_likelihood
from archspan.algorithms.objectives import likelihood_objective
from archspan.batch.handles import Handle
from archspan.batch.size import Size
from archspan.config.schema import SftConfig
from archspan.engine.protocol import Head, Loss
from archspan.trainer import supervised
from archspan.trainer.job import Job
from archspan.trainer.timer import Timer
from archspan.workers.group import Workers
from archspan.workers.passes import Pass
from archspan.workers.roles import ACTOR


def fine_tune(config: SftConfig) -> Path:
    """Gives the folder of the final model."""
    return supervised.run(Job(config), Imitation())


class Imitation:
    aggregation = "token-mean"
    loss: Loss = staticmethod(likelihood_objective)
    request = Pass(Head())

    def prepare(self, workers: Workers, rows: Sequence[Handle], timer: Timer) -> None:
        """The loss reads only the model's own log-probs."""

    def measure(self, workers: Workers, rows: Sequence[Handle]) -> list[Numbers]:
        measured = workers.forward(ACTOR, rows, Pass(Head(), measure=log_likelihood))
        return [
            {"loss": -numbers["log_likelihood"], "weight": row.size.trained_tokens}
            for row, numbers in zip(rows, measured, strict=True)
        ]

    def tokens(self, size: Size) -> int:
        return size.longest_sequence
