"""One role's optimizer updates within one step."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from archspan.algorithms.aggregation import token_weights
from archspan.algorithms.measures import Numbers
from archspan.batch.handles import Handle
from archspan.config.schema import OptimConfig
from archspan.engine.protocol import Loss
from archspan.errors import RunError
from archspan.trainer.job import Job
from archspan.trainer.metrics import Metrics
from archspan.trainer.state import Progress
from archspan.workers.group import Workers
from archspan.workers.passes import Pass


def learning_rate(config: OptimConfig, step: int, steps: int) -> float:
    """A function of the step alone, which counts from 1. No step has a rate of 0 by accident."""
    is_share = config.warmup_steps < 1
    warmup = int(config.warmup_steps * steps if is_share else config.warmup_steps)
    if step <= warmup:
        return config.lr * step / warmup
    done = (step - 1 - warmup) / (steps - warmup)
    match config.schedule:
        case "constant":
            left = 1.0
        case "linear":
            left = 1 - done
        case "cosine":
            left = (1 + math.cos(math.pi * done)) / 2
    return config.lr * (1 - (1 - config.min_lr_ratio) * (1 - left))


class Updates:
    def __init__(
        self,
        role: str,
        optim: OptimConfig,
        job: Job,
        workers: Workers,
        progress: Progress,
        step: int,
        aggregation: str = "token-mean",
        max_length: int = 1,
    ) -> None:
        self.role, self.workers, self.progress = role, workers, progress
        self.aggregation, self.max_length = aggregation, max_length
        self.lr = learning_rate(optim, step, job.steps)
        self.max_skipped = job.config.trainer.max_skipped_updates
        self.norms: list[float] = []
        self.sums: Counter[str] = Counter()

    def apply(
        self, batch: Sequence[Handle], active: Sequence[Handle], request: Pass, loss: Loss
    ) -> list[Numbers]:
        """All of `batch` counts in the denominator. Only `active` is computed and measured."""
        lengths = [handle.size.trained_tokens for handle in batch]
        for handle, weight in zip(
            batch, token_weights(lengths, self.aggregation, self.max_length), strict=True
        ):
            handle.constants["loss_weights"] = weight
        request = replace(request, reads=(*request.reads, "loss_weights"))
        result = self.workers.update(self.role, active, request, loss, self.lr)
        self.norms.append(result.grad_norm)
        self.sums.update(result.sums)
        self._count_skips(math.isfinite(result.grad_norm))
        return result.numbers

    def _count_skips(self, was_applied: bool) -> None:
        in_a_row = self.progress.skipped_in_a_row
        in_a_row[self.role] = 0 if was_applied else in_a_row.get(self.role, 0) + 1
        if in_a_row[self.role] >= self.max_skipped:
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
            "loss": 0.0,
            "tokens": self.sums["tokens"],
        }
        for name, total in self.sums.items():
            if name.startswith("mean/"):
                metrics[name.removeprefix("mean/")] = total / self.sums["tokens"]
            elif name != "tokens":
                metrics[name] = total / len(self.norms)
        return {f"{self.role}/{name}": value for name, value in metrics.items()}
