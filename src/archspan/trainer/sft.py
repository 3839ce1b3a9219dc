"""The supervised loop: the loss is on the assistant's turns."""

from itertools import batched
from pathlib import Path

import torch

from archspan.algorithms.objectives import likelihood_objective
from archspan.config.schema import SftConfig
from archspan.engine.protocol import Head
from archspan.trainer.job import Job
from archspan.trainer.metrics import Metrics
from archspan.trainer.run import Run
from archspan.trainer.updates import Updates
from archspan.workers.group import Workers
from archspan.workers.roles import ACTOR

VALIDATION_BATCH = 256


def fine_tune(config: SftConfig) -> Path:
    """Gives the folder of the final model."""
    with Job(config) as job, Run(job) as run:
        return run.supervise(lambda workers: _loop(job, run, workers))


def _loop(job: Job, run: Run, workers: Workers) -> None:
    count = job.config.trainer.prompts_per_step
    for step in run.remaining_steps(lambda step: _validate(job, workers)):
        with run.timer("data"):
            episodes = [job.train.chat(index) for index in job.rows_at(run.progress.position)]
        run.progress.position += count
        updates = Updates(ACTOR, job.config.optim, workers, run, step)
        updates.apply(episodes, episodes, Head(), likelihood_objective)
        run.record(step, episodes, updates.metrics())


def _validate(job: Job, workers: Workers) -> Metrics:
    total = tokens = 0.0
    for indices in batched(range(len(job.val)), VALIDATION_BATCH):
        episodes = [job.val.chat(index) for index in indices]
        for episode, output in zip(episodes, workers.forward(ACTOR, episodes, Head()), strict=True):
            total -= float(output["logprobs"].double() @ torch.tensor(episode.response_mask).double())
            tokens += int(episode.response_mask.sum())
    return {"val/loss": total / tokens, "val/count": len(job.val)}
