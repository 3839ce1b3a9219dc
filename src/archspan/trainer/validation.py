"""Scores the validation set in the course of an RL run."""

import time

from archspan.trainer.collector import Collector
from archspan.trainer.metrics import Metrics, Scores, without_rewards
from archspan.trainer.recorder import Recorder
from archspan.trainer.state import TrainState
from archspan.trainer.teachers import HeldOutKl


def validate(step: int, collector: Collector, state: TrainState, recorder: Recorder) -> Metrics:
    started, job = time.perf_counter(), collector.job
    scores = Scores(job.config.rollout.val_samples, job.val.overlong_by_source, state.progress.floors)
    held_out_kl = HeldOutKl(job, collector.workers)
    with recorder.episode_file("validation", step, job.val) as write:
        for episodes in collector.validation():
            scores.add(episodes)
            write(episodes)
            if job.config.teacher.teachers:
                with collector.paused():
                    held_out_kl.add(episodes)
    metrics = scores.metrics() | held_out_kl.metrics()
    if job.config.is_teacher_alone:
        state.note_score(step, -metrics["val/teacher/kl"])
    else:
        state.move_floor(step, scores.floors["reward"], scores.unscored_share())
        state.note_score(step, metrics["val/reward/mean"])
    if not job.config.has_reward:
        metrics = without_rewards(metrics)
    return metrics | {"timing_s/validate": time.perf_counter() - started}
