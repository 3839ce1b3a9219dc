"""The supervised loop: the loss is on the assistant's turns."""

import time
from itertools import batched, islice
from pathlib import Path

from archspan.algorithms.measures import log_likelihood
from archspan.algorithms.objectives import likelihood_objective
from archspan.config.schema import SftConfig
from archspan.engine.protocol import Head
from archspan.trainer.attempt import Attempt
from archspan.trainer.job import Job
from archspan.trainer.metrics import Metrics
from archspan.trainer.performance import Performance
from archspan.trainer.row_order import RowOrder
from archspan.trainer.state import TrainState
from archspan.trainer.supervisor import Supervisor
from archspan.trainer.updates import Updates
from archspan.workers.group import Workers
from archspan.workers.passes import Pass
from archspan.workers.roles import ACTOR

VALIDATION_BATCH = 256


def fine_tune(config: SftConfig) -> Path:
    """Gives the folder of the final model."""
    with Job(config) as job, Supervisor(job) as supervisor:
        return supervisor.run(lambda attempt: _loop(job, attempt))


def _loop(job: Job, attempt: Attempt) -> None:
    workers, state, timer = attempt.workers, attempt.state, attempt.timer
    order, unconsumed = RowOrder(job, state.progress), state.progress.unconsumed()
    performance = Performance(job, workers, timer)
    if state.step == 0 and job.validates_at(0):
        attempt.report_start(_validate(0, job, workers, state))

    for step in attempt.remaining_steps():
        performance.start(step)
        places = list(islice(unconsumed, job.config.trainer.prompts_per_step))
        with timer("data"):
            chats = workers.store([job.train.chat(index) for index in order.rows(places, step)])
        order.finish(places)
        state.begin_update()
        updates = Updates(ACTOR, job.config.optim, job, workers, state.progress, step)
        with timer("update"):
            updates.apply(chats, chats, Pass(Head()), likelihood_objective)
        metrics = updates.metrics()
        with attempt.finishing(step, metrics):
            metrics |= performance.stop(step, sum(chat.size.longest_sequence for chat in chats))
            if job.validates_at(step):
                metrics |= _validate(step, job, workers, state)
        if attempt.saves_now():
            attempt.start_save()


def _validate(step: int, job: Job, workers: Workers, state: TrainState) -> Metrics:
    started, total, tokens = time.perf_counter(), 0.0, 0
    for indices in batched(range(len(job.val)), VALIDATION_BATCH):
        chats = workers.store([job.val.chat(index) for index in indices])
        measured = workers.forward(ACTOR, chats, Pass(Head(), measure=log_likelihood))
        total += sum(numbers["log_likelihood"] for numbers in measured)
        tokens += sum(chat.size.trained_tokens for chat in chats)
    state.note_score(step, total / tokens)
    return {
        "val/loss": -total / tokens,
        "val/count": len(job.val),
        "timing_s/validate": time.perf_counter() - started,
    }
