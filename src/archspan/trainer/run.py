"""What surrounds either loop: resuming, recording, validating, saving, stopping and restarting."""

import copy
import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Self

from archspan.batch.episode import Episode
from archspan.bridge.lora import ADAPTER_FOLDER
from archspan.config.schema import Config
from archspan.errors import RunError, UserError
from archspan.files import new_folder, remove_folder
from archspan.trainer import console
from archspan.trainer.checkpoints import Checkpointer
from archspan.trainer.episode_records import whole_groups
from archspan.trainer.job import Job
from archspan.trainer.metrics import Metrics
from archspan.trainer.run_files import RUN_FILE, step_name
from archspan.trainer.run_folder import RunFolder
from archspan.trainer.settings_record import record_settings, report_unused_settings
from archspan.trainer.signals import Interrupted, Signals
from archspan.trainer.state import Progress
from archspan.trainer.timer import Timer
from archspan.trainer.trackers import Trackers
from archspan.workers.executor import RankLost
from archspan.workers.group import Workers
from archspan.workers.roles import ACTOR

MetricNames = Callable[[Metrics], Metrics]  # gives further metrics to log, from a step's own


class Run:
    def __init__(self, job: Job, more_metrics: MetricNames | None = None) -> None:
        self.job, self.config, self.more_metrics = job, job.config.trainer, more_metrics
        self.signals, self.timer = Signals(), Timer()
        with ExitStack() as stack:
            self.folder = RunFolder(Path(self.config.output_dir), job.encoder)
            stack.callback(self.folder.close)
            self.folder.claim(job.identity())
            self.checkpoints = Checkpointer(self.folder, self.config)
            self._go_back_to(self.checkpoints.newest())
            if self.progress.step > job.steps:
                raise UserError(
                    f"{self.folder.path} is at step {self.progress.step}, past trainer.steps ({job.steps})."
                )
            if self.folder.state["model_step"] and not any(self.folder.path.glob("checkpoints/step_*")):
                raise UserError(
                    f"{self.folder.path} is a finished run without its checkpoints, so it cannot go on. "
                    "Choose another trainer.output_dir; model.path can name its model."
                )
            if self.saved_step == job.steps:
                report_unused_settings(self.folder, job.config, self.saved_step)
            else:
                record_settings(self.folder, job.config, self.saved_step)
                self.trackers = Trackers(job.config, self.folder.state["id"], self._first_unsaved, stack)
            self.stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stack.close()

    def _go_back_to(self, progress: Progress) -> None:
        self.progress, self.recorded = progress, copy.deepcopy(progress)
        self.between_steps = True  # the weights are those of the last recorded step

    @property
    def saved_step(self) -> int:
        return self.checkpoints.saved_step

    @property
    def _first_unsaved(self) -> int:
        return self.saved_step + 1 if self.saved_step else 0

    def supervise(self, loop: Callable[[Workers], None]) -> Path:
        """Run the loop to its end, with new ranks from the last checkpoint whenever one is lost."""
        model, restarts, self.cluster = self.folder.path / "model", 0, self.job.config.cluster
        while not (self.saved_step == self.job.steps == self.folder.state["model_step"] and model.exists()):
            try:
                self._attempt(loop)
            except RankLost as error:
                if (restarts := restarts + 1) > self.config.max_restarts:
                    raise RunError(
                        f"{error}\nThat used up trainer.max_restarts. The same command resumes the run."
                    ) from None
                self.signals.raise_if_received()
                console.note(f"{error}\nRestarting the ranks ({restarts} of {self.config.max_restarts}).")
                self._go_back_to(self.checkpoints.newest())
        kind = "ImageTextToText" if self.job.encoder.processor else "CausalLM"
        console.note(
            f"All {self.job.steps} steps are done. To load the model:\n"
            f"  transformers.AutoModelFor{kind}.from_pretrained({str(model)!r})"
        )
        return model

    def _attempt(self, loop: Callable[[Workers], None]) -> None:
        job = self.job
        planner = job.memory_planner(self.folder.state.get("memory") if self.saved_step else None)
        with Workers(
            job.config,
            job.roles,
            job.bridges,
            self.folder.path / RUN_FILE,
            self.cluster,
            planner,
            on_choice=lambda choice: console.note(str(choice)),
        ) as self.workers:
            self.folder.remember(memory=planner.record(self.workers.choice, self.workers.dtype))
            hardware, size = self.workers.hardware[0], job.bridges[ACTOR].architecture.parameters
            console.note(
                f"{job.config.model.path} ({size / 1e6:,.1f}M parameters) on {hardware.device} in {hardware.dtype}, "
                f"{job.config.parallel}; {len(job.train):,} training and {len(job.val):,} validation rows; "
                f"writing to {self.folder.path}"
            )
            again = {"device": hardware.device, "wait_s": self.cluster.restart_wait_s}
            self.cluster = self.cluster.model_copy(update=again)
            if self.saved_step:
                console.note(f"Resuming from {self.checkpoints.path(self.saved_step)}.")
                self.workers.load(self.checkpoints.path(self.saved_step))
            self.folder.rewind(self._first_unsaved)
            with ExitStack() as self._training:
                self._show_progress = self._training.enter_context(
                    console.progress_bar(self.saved_step, job.steps)
                )
                try:
                    loop(self.workers)
                    self.checkpoints.wait(self.workers)
                except RankLost:
                    raise
                except (Interrupted, Exception):
                    self._save_before_stopping()
                    raise
                finally:
                    self.checkpoints.abandon()
            self._export()

    def _save_before_stopping(self) -> None:
        if self.between_steps and not self.workers.broken:
            try:
                self._save()
                self.checkpoints.wait(self.workers)
            except (RunError, OSError) as error:  # what stopped the run is the error to end with
                console.note(f"Step {self.recorded.step} was not saved. {error}")
        self.checkpoints.abandon()
        console.note(f"Stopped after step {self.saved_step}. The same command resumes the run.")

    def remaining_steps(
        self,
        validate: Callable[[int], Metrics],
        devices: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> Iterator[int]:
        """`devices` gives the context in which the trainer has its devices to itself."""
        self._validate, self._devices = validate, devices
        if self.progress.step == 0 and self.config.val_at_start and self._validates(0):
            self.timer = Timer()
            self._log({"step": 0} | self._validation(0))
        self._training.enter_context(self.signals.deferred())  # until now there was nothing to lose
        for step in range(self.progress.step + 1, self.job.steps + 1):
            self.signals.raise_if_received()
            self.checkpoints.check()
            self.timer, self.workers.flops = Timer(), 0.0
            if step in self.config.profile_steps:
                self.workers.start_profile()
            yield step

    def _validates(self, step: int) -> bool:
        every = self.config.val_every
        return bool(len(self.job.val) and every) and (step % every == 0 or step == self.job.steps)

    def _validation(self, step: int) -> Metrics:
        with self.timer("validate"):
            metrics = self._validate(step)
        score = metrics["val/reward/mean"] if "val/reward/mean" in metrics else -metrics["val/loss"]
        best = self.progress.best_score
        if step and math.isfinite(score) and (best is None or score > best):
            self.progress.best_step, self.progress.best_score = step, score
        return metrics | {"timing_s/validate": self.timer.phases["validate"]}

    def record(self, step: int, episodes: Sequence[Episode], metrics: Metrics) -> None:
        """Records are durable before the checkpoint that follows them, so a resumed run lacks none."""
        config = self.config
        metrics = {"step": step} | metrics
        try:
            self._write_episodes(step, episodes)
            metrics |= self._performance(episodes)
            if step in config.profile_steps:
                self.workers.stop_profile(self.folder.path / "profiles" / step_name(step))
            if self._validates(step):
                metrics |= self._validation(step)
        finally:  # the step itself is whole, and after an error it is saved on the way out
            self._finish(step, metrics)
        is_best = config.keep_best and self.progress.best_step == step
        if is_best or step == self.job.steps or (config.save_every and step % config.save_every == 0):
            with self._devices():
                self._save()

    @contextmanager
    def keeping(self, step: int, episodes: Sequence[Episode], metrics: Metrics) -> Iterator[None]:
        """For work between a step's last update and its record. If that fails, the step still counts."""
        try:
            yield
        except Exception:
            self._finish(step, {"step": step} | metrics)
            self._write_episodes(step, episodes)
            raise

    def _write_episodes(self, step: int, episodes: Sequence[Episode]) -> None:
        if self.config.saved_episodes and isinstance(self.job.config, Config):
            with self.timer("log"), self.folder.episode_file("rollouts", step) as write:
                write(whole_groups(episodes, self.config.saved_episodes))

    def _finish(self, step: int, metrics: Metrics) -> None:
        self.progress.step, self.between_steps = step, True
        self.recorded = copy.deepcopy(self.progress)
        self._log(metrics)

    def _performance(self, episodes: Sequence[Episode]) -> Metrics:
        workers, seconds = self.workers, self.timer.elapsed()
        prompts = {episode.prompt for episode in episodes}
        tokens = sum(len(p.ids) for p in prompts) + sum(len(e.response_ids) - e.overlap for e in episodes)
        return {
            "perf/tokens_per_s": tokens / seconds,
            "perf/tflop": workers.flops / 1e12,
            "perf/utilization": workers.flops / seconds / sum(rank.matrix_rate for rank in workers.hardware),
            "perf/peak_memory_gib": workers.peak_memory() / 2**30,
            "timing_s/step": seconds,
            **{f"timing_s/{phase}": spent for phase, spent in self.timer.phases.items()},
        }

    def _log(self, metrics: Metrics) -> None:
        metrics |= self.more_metrics(metrics) if self.more_metrics else {}
        self.folder.add_metrics(metrics)
        self.trackers.log(metrics)
        console.note(console.step_line(metrics, self.job.steps))
        self._show_progress(int(metrics["step"]))

    def _save(self) -> None:
        self.checkpoints.start(self.recorded, self.workers)

    def _export(self) -> None:
        """The last checkpoint is complete by now, so a kill in here loses nothing."""
        self.folder.remember(model_step=None)
        for stale in (self.folder.path / name for name in ("model", ADAPTER_FOLDER)):
            if stale.exists():
                remove_folder(stale)
        self.workers.export(self.folder.path / "model")
        if (adapter := self.checkpoints.path(self.saved_step) / ACTOR / ADAPTER_FOLDER).exists():
            with new_folder(self.folder.path / ADAPTER_FOLDER) as draft:
                shutil.copytree(adapter, draft, dirs_exist_ok=True)
        self.folder.remember(model_step=self.saved_step)
