"""Scores the validation set in the course of an RL run."""

import time

from archspan.trainer.collector import Collector
from archspan.trainer.metrics import Metrics, Scores
from archspan.trainer.recorder import Recorder
from archspan.trainer.state import TrainState


def validate(step: int, collector: Collector, state: TrainState, recorder: Recorder) -> Metrics:
    started, job = time.perf_counter(), collector.job
    scores = Scores(job.config.rollout.val_samples, job.val.overlong_by_source, state.progress.floors)
    with recorder.episode_file("validation", step, job.val) as write:
        for episodes in collector.validation():
            scores.add(episodes)
            write(episodes)
    metrics = scores.metrics()
    state.move_floor(step, scores.floors["reward"], scores.unscored_share())
    state.note_score(step, metrics["val/reward/mean"])
    return metrics | {"timing_s/validate": time.perf_counter() - started}
