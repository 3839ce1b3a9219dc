"""One role's optimizer updates within one step."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from archspan.algorithms.aggregation import token_weights
from archspan.batch.episode import Episode
from archspan.config.schema import OptimConfig
from archspan.engine.protocol import Head, Loss, Tensors
from archspan.errors import RunError
from archspan.trainer.metrics import Metrics
from archspan.trainer.run import Run
from archspan.workers.group import Workers
from archspan.workers.roles import ACTOR


def learning_rate(config: OptimConfig, step: int, steps: int) -> float:
    """A function of the step alone, which counts from 1. No step has a rate of 0 by accident."""
    warmup = int(config.warmup_steps * (steps if config.warmup_steps < 1 else 1))
    if step <= warmup:
        return config.lr * step / warmup
    done = (step - 1 - warmup) / (steps - warmup)
    left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[
        config.schedule
    ]
    return config.lr * (1 - (1 - config.min_lr_ratio) * (1 - left))


class Updates:
    def __init__(
        self,
        role: str,
        optim: OptimConfig,
        workers: Workers,
        run: Run,
        step: int,
        aggregation: str = "token-mean",
        max_length: int = 1,
    ) -> None:
        self.role, self.workers, self.run = role, workers, run
        self.aggregation, self.max_length = aggregation, max_length
        self.lr = learning_rate(optim, step, run.job.steps)
        self.norms: list[float] = []
        self.sums: Counter[str] = Counter()

    def apply(
        self, batch: Sequence[Episode], active: Sequence[Episode], head: Head, loss: Loss
    ) -> list[Tensors]:
        """All of `batch` counts in the denominator. Only `active` is computed, and its outputs are given."""
        weights = token_weights(
            [int(e.response_mask.sum()) for e in batch], self.aggregation, self.max_length
        )
        for episode, weight in zip(batch, weights, strict=True):
            episode.per_token["loss_weights"] = episode.response_mask.astype("float32") * weight
        self.run.between_steps = False
        with self.run.timer("update" if self.role == ACTOR else f"update_{self.role}"):
            result = self.workers.update(self.role, active, head, loss, self.lr)
        self.norms.append(result.grad_norm)
        self.sums.update(result.sums)
        self._count_skips(math.isfinite(result.grad_norm))
        return result.outputs

    def _count_skips(self, applied: bool) -> None:
        in_a_row = self.run.progress.skipped_in_a_row
        in_a_row[self.role] = 0 if applied else in_a_row.get(self.role, 0) + 1
        if in_a_row[self.role] >= self.run.job.config.trainer.max_skipped_updates:
            raise RunError(
                f"The {self.role}'s gradient was not finite in {in_a_row[self.role]} updates in a row. None of them "
                "was applied. Check the scale of the rewards and any loss of your own, or lower the learning rate."
            )

    def metrics(self) -> Metrics:
        """Losses are averaged over the updates, and the rest over the tokens that were computed."""
        finite = list(filter(math.isfinite, self.norms))
        metrics = {
            "grad_norm": fmean(finite or [math.nan]),
            "lr": self.lr,
            "skipped_updates": len(self.norms) - len(finite),
        }
        metrics |= {"loss": 0.0, "tokens": self.sums["tokens"]}
        for name, total in self.sums.items():
            if name != "tokens":
                metrics[name.removeprefix("mean/")] = total / (
                    self.sums["tokens"] if name.startswith("mean/") else len(self.norms)
                )
        return {f"{self.role}/{name}": value for name, value in metrics.items()}
