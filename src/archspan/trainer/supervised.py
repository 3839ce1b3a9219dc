"""The loop of all that trains on recorded rows: SFT, DPO and reward models."""

import time
from collections import Counter
from collections.abc import Sequence
from itertools import batched, islice
from pathlib import Path
from typing import Protocol

from archspan.algorithms.measures import Numbers
from archspan.batch.handles import Handle
from archspan.batch.size import Size
from archspan.engine.protocol import Loss
from archspan.trainer.attempt import Attempt
from archspan.trainer.job import Job
from archspan.trainer.metrics import Metrics
from archspan.trainer.performance import Performance
from archspan.trainer.row_order import RowOrder
from archspan.trainer.supervisor import Supervisor
from archspan.trainer.timer import Timer
from archspan.trainer.updates import Updates
from archspan.workers.group import Workers
from archspan.workers.passes import Pass
from archspan.workers.roles import ACTOR

VALIDATION_BATCH = 256


class Method(Protocol):
    """What is learned from the rows."""

    aggregation: str
    loss: Loss
    request: Pass  # of the update

    def prepare(self, workers: Workers, rows: Sequence[Handle], timer: Timer) -> None:
        """Add the columns that the loss reads."""

    def measure(self, workers: Workers, rows: Sequence[Handle]) -> list[Numbers]:
        """For each row: `loss` and any other sums, and the `weight` that their totals are divided by."""

    def tokens(self, size: Size) -> int:
        """How many a row has."""


def run(job: Job, method: Method) -> Path:
    """Gives the folder of the final model."""
    with job, Supervisor(job) as supervisor:
        return supervisor.run(lambda attempt: _loop(job, method, attempt))


def _loop(job: Job, method: Method, attempt: Attempt) -> None:
    workers, state, timer = attempt.workers, attempt.state, attempt.timer
    order, unconsumed = RowOrder(job, state.progress), state.progress.unconsumed()
    performance = Performance(job, workers, timer, attempt.recorder)
    if state.step == 0 and job.validates_at(0):
        attempt.report_start(_validate(0, job, method, attempt))

    for step in attempt.remaining_steps():
        performance.start(step)
        places = list(islice(unconsumed, job.config.trainer.prompts_per_step))
        with timer("data"):
            rows = workers.store([job.train.chat(index) for index in order.rows(places, step)])
        method.prepare(workers, rows, timer)
        order.finish(places)
        state.begin_update()
        updates = Updates(ACTOR, job.config.optim, job, workers, state.progress, step, method.aggregation)
        with timer("update"):
            updates.apply(rows, rows, method.request, method.loss)
        metrics = updates.metrics()
        with attempt.finishing(step, metrics):
            metrics |= performance.stop(step, rows, sum(method.tokens(row.size) for row in rows))
            if job.validates_at(step):
                metrics |= _validate(step, job, method, attempt)
        if attempt.saves_now():
            attempt.start_save()


def _validate(step: int, job: Job, method: Method, attempt: Attempt) -> Metrics:
    started, workers = time.perf_counter(), attempt.workers
    totals: Counter[str] = Counter()
    for indices in batched(range(len(job.val)), VALIDATION_BATCH):
        rows = workers.store([job.val.chat(index) for index in indices])
        method.prepare(workers, rows, Timer())
        for numbers in method.measure(workers, rows):
            totals.update(numbers)
    weight = totals.pop("weight")
    metrics = {f"val/{name}": total / weight for name, total in totals.items()}
    attempt.state.note_score(step, -metrics["val/loss"])
    return metrics | {"val/count": len(job.val), "timing_s/validate": time.perf_counter() - started}
