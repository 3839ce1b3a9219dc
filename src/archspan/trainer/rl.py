"""The RL loop."""

from pathlib import Path

from archspan.batch.summary import token_count
from archspan.config.schema import Config
from archspan.trainer.algorithm import Algorithm
from archspan.trainer.attempt import Attempt
from archspan.trainer.collector import Collector
from archspan.trainer.job import RlJob
from archspan.trainer.performance import Performance, idle_shares
from archspan.trainer.recorder import MetricNames
from archspan.trainer.rollout import Rollout
from archspan.trainer.supervisor import Supervisor
from archspan.trainer.teachers import add_teacher_columns, named_for_teacher
from archspan.trainer.validation import validate


def train(config: Config, more_metrics: MetricNames | None = None) -> Path:
    """Gives the folder of the final model."""
    with RlJob(config) as job, Supervisor(job, more_metrics) as supervisor:
        return supervisor.run(lambda attempt: _loop(job, attempt))


def _loop(job: RlJob, attempt: Attempt) -> None:
    workers, state, recorder, timer = attempt.workers, attempt.state, attempt.recorder, attempt.timer
    performance = Performance(job, workers, timer, recorder)
    with Collector(job, workers, version=state.step) as collector, recorder.using(collector.pool):
        rollout = Rollout(collector, state.progress, timer, on_idle=attempt.check)
        algorithm = Algorithm(job, workers, state.progress, timer)
        if state.step == 0 and job.validates_at(0):
            attempt.report_start(validate(0, collector, state, recorder))

        for step in attempt.remaining_steps():
            performance.start(step)
            collector.backend.take_idle_share()  # validation and saving are no part of a step
            episodes, metrics = rollout.collect(step)
            collector.backend.make_room()  # servers that share the GPUs sleep
            if episodes:
                if job.config.teacher.teachers:
                    with timer("teacher"):
                        add_teacher_columns(episodes, job, workers, for_training=True)
                metrics |= algorithm.prepare(episodes, step)
                state.begin_update()
                metrics |= named_for_teacher(algorithm.update(episodes, step))
                recorder.add_rollouts(step, episodes)
            with attempt.finishing(step, metrics, episodes):
                with timer("sync"):
                    collector.load_weights(version=step)  # and they wake
                sampler_idle = collector.backend.take_idle_share()
                metrics |= performance.stop(
                    step, episodes, token_count(episodes), collector.take_times(timer)
                )
                metrics |= idle_shares(timer, sampler_idle)
                if job.validates_at(step):
                    metrics |= validate(step, collector, state, recorder)
            if attempt.saves_now():
                with collector.paused():
                    attempt.start_save()
