"""What the plan predicts for a step that has run, to be recorded beside what was measured."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import cast

from archspan.batch.handles import Handle
from archspan.batch.summary import Summary, scored, token_count
from archspan.config.schema import Config
from archspan.engine.memory import GIB
from archspan.planning.estimate import Estimator, step_seconds
from archspan.planning.gpus import H100, Gpu
from archspan.planning.machine import gpu_named
from archspan.planning.resident import largest_microbatch, resident_bytes, training_bytes
from archspan.planning.step_lengths import StepLengths
from archspan.trainer import real_lengths
from archspan.trainer.algorithm import with_gradient
from archspan.trainer.job import Job
from archspan.trainer.metrics import Metrics
from archspan.workers.group import Workers
from archspan.workers.roles import ACTOR

_logger = logging.getLogger(__name__)


class Prediction:
    """It keeps nothing that a checkpoint needs. Like the measured peak, its peak starts anew with the ranks."""

    def __init__(self, job: Job, workers: Workers) -> None:
        self.job, self.config, self.workers = job, job.config, workers
        self.peak = 0.0
        self.largest_microbatches: dict[str, int] = {}  # by set of roles
        self.has_saved = self.has_failed = False

    def of_step(self, step: int, batch: Sequence[Summary] | Sequence[Handle]) -> Metrics:
        """For an RL step's episodes, or a supervised step's rows."""
        if self.has_failed:
            return {}
        try:
            metrics = self._predict(batch) if batch else {}
            self.has_saved |= self.job.saves_at(step, best_step=None)
        except Exception as error:  # a forecast must never stop a run
            self.has_failed = True
            _logger.warning(f"The plan/ metrics are left out from here on: {error!r}")
            return {}
        return metrics

    @cached_property
    def known_gpu(self) -> Gpu | None:
        return gpu_named(self.workers.hardware[0].name)

    @cached_property
    def estimator(self) -> Estimator:
        """An unknown GPU is asked only about memory."""
        workers = self.workers
        gpu = replace(self.known_gpu or H100, memory=workers.choice.device.memory)
        return Estimator(workers.planner.models[ACTOR], workers.dtype, gpu)

    def _predict(self, batch: Sequence[Summary] | Sequence[Handle]) -> Metrics:
        planner, plan = self.workers.planner, self.workers.choice
        trained_share = 1.0
        if isinstance(self.config, Config):
            episodes = cast(Sequence[Summary], batch)
            lengths = real_lengths.of_episodes(episodes)
            trained_share = token_count(with_gradient(self.config, scored(episodes))) / token_count(episodes)
        else:
            lengths = StepLengths([real_lengths.of_row(row.size) for row in batch], len(batch))
        self.peak = max(self.peak, self._peak(lengths))
        metrics = {"plan/peak_memory_gib": self.peak / GIB}
        if self.known_gpu:
            phases = self.estimator.seconds(planner, plan, lengths, trained_share)
            metrics["plan/step_s"] = step_seconds(self.config, phases)
            metrics |= {f"plan/{phase}_s": seconds for phase, seconds in phases.items()}
        return metrics

    def _peak(self, lengths: StepLengths) -> float:
        planner, plan, dtype = self.workers.planner, self.workers.choice, self.workers.dtype
        if plan.device.kind == "cpu":
            return resident_bytes(planner, plan, dtype, lengths, self.has_saved)
        peaks = [0.0]
        for chosen in plan.choices:
            tokens = largest_microbatch(chosen, lengths, self.config.trainer.updates_per_step)
            if tokens > self.largest_microbatches.get(chosen.role_set.name, 0):
                self.largest_microbatches[chosen.role_set.name] = tokens
                peaks.append(training_bytes(planner, chosen, dtype, tokens))
        # A server's memory is not the ranks'.
        if isinstance(self.config, Config) and self.config.rollout.backend == "builtin":
            phases = self.estimator.device_bytes(planner, plan)
            peaks += [phases["sample"], phases["sync"]]
        return max(peaks)
