"""The RL loop."""

from pathlib import Path

from archspan.config.schema import Config
from archspan.trainer.algorithm import Algorithm
from archspan.trainer.job import RlJob
from archspan.trainer.rollout import Rollout
from archspan.trainer.run import MetricNames, Run
from archspan.workers.group import Workers


def train(config: Config, more_metrics: MetricNames | None = None) -> Path:
    """Gives the folder of the final model."""
    with RlJob(config) as job, Run(job, more_metrics) as run:
        return run.supervise(lambda workers: _loop(job, run, workers))


def _loop(job: RlJob, run: Run, workers: Workers) -> None:
    algorithm = Algorithm(job.config, workers, run)
    with Rollout(job, workers, run) as rollout:
        for step in run.remaining_steps(rollout.validate, rollout.paused):
            episodes, metrics = rollout.collect(step)
            metrics |= algorithm.prepare(episodes)
            metrics |= algorithm.update(episodes, step)
            with run.keeping(step, episodes, metrics):
                rollout.load_weights(version=step)
            run.record(step, episodes, metrics)
