"""A step's speed, memory and timeline, and its profile if one was asked for."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from pathlib import Path

from archspan.batch.handles import Handle
from archspan.batch.summary import Summary
from archspan.trainer.job import Job
from archspan.trainer.metrics import Metrics
from archspan.trainer.prediction import Prediction
from archspan.trainer.recorder import Recorder
from archspan.trainer.run_files import step_name
from archspan.trainer.timeline import RolloutTimes, timeline
from archspan.trainer.timer import Timer
from archspan.workers.group import RankStep, Workers

NO_ROLLOUT = RolloutTimes()


class Performance:
    def __init__(self, job: Job, workers: Workers, timer: Timer, recorder: Recorder) -> None:
        self.config, self.workers, self.timer, self.recorder = job.config.trainer, workers, timer, recorder
        self.prediction = Prediction(job, workers)

    def start(self, step: int) -> None:
        self.timer.restart()
        self.workers.start_timing()
        self.flops_before = self.workers.flops
        if step in self.config.profile_steps:
            self.workers.start_profile()

    def stop(
        self,
        step: int,
        batch: Sequence[Summary] | Sequence[Handle],
        tokens: int,
        rollout: RolloutTimes = NO_ROLLOUT,
    ) -> Metrics:
        self.timer.stop()
        workers, seconds = self.workers, self.timer.elapsed()
        if step in self.config.profile_steps:
            workers.stop_profile(Path(self.config.output_dir) / "profiles" / step_name(step))
        peak_memory, ranks = workers.peak_memory(), workers.stop_timing()
        self._explain_waits(ranks, rollout)
        self.recorder.add_timeline(step, partial(timeline, seconds, self.timer.spans, ranks, rollout))
        flops = workers.flops - self.flops_before
        return {
            "perf/tokens_per_s": tokens / seconds,
            "perf/tflop": flops / 1e12,
            "perf/utilization": flops / seconds / sum(device.matrix_rate for device in workers.hardware),
            "perf/peak_memory_gib": peak_memory / 2**30,
            "timing_s/step": seconds,
            **{f"timing_s/{phase}": spent for phase, spent in self.timer.phases.items()},
            **self.prediction.of_step(step, batch),
        }

    def _explain_waits(self, ranks: Sequence[RankStep], rollout: RolloutTimes) -> None:
        """The controller hears late of what is going on, and puts every wait without news down to `reward`."""
        sampling = [span for rank in ranks for span in rank.times.busy.get("sample", ())]
        for worker in rollout.workers:
            sampling += chain.from_iterable(worker.servers.values())
        tools = [span for worker in rollout.workers for span in worker.own.get("tools", ())]
        self.timer.move("reward", "sample", sampling)
        self.timer.move("reward", "tools", tools)


def idle_shares(timer: Timer, sampler_idle: float | None) -> Metrics:
    """Of an RL step. Samplers that give no share of their own work only while the trainer waits for them."""
    seconds, sampling = timer.elapsed(), timer.phases.get("sample", 0.0)
    waiting = sum(timer.phases.get(phase, 0.0) for phase in ("sample", "tools", "reward"))
    return {
        "perf/trainer_idle": waiting / seconds,
        "perf/sampler_idle": 1 - sampling / seconds if sampler_idle is None else sampler_idle,
    }
