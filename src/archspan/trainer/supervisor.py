"""What surrounds either loop: it resumes the run, restarts lost ranks, saves before stopping, and exports."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Self

from archspan.bridge import hub
from archspan.bridge.lora import ADAPTER_FOLDER
from archspan.errors import RunError, UserError
from archspan.files import new_folder, remove_folder
from archspan.trainer import console
from archspan.trainer.attempt import Attempt
from archspan.trainer.checkpoints import Checkpointer
from archspan.trainer.job import Job
from archspan.trainer.recorder import MetricNames, Recorder
from archspan.trainer.run_files import RUN_FILE
from archspan.trainer.run_folder import RunFolder
from archspan.trainer.settings_record import record_settings, report_unused_settings
from archspan.trainer.signals import Interrupted, Signals
from archspan.trainer.state import TrainState
from archspan.trainer.trackers import Trackers
from archspan.workers.executor import RankLost
from archspan.workers.group import Workers
from archspan.workers.roles import ACTOR

Loop = Callable[[Attempt], None]


class Supervisor:
    def __init__(self, job: Job, more_metrics: MetricNames | None = None) -> None:
        self.job, self.more_metrics = job, more_metrics
        self.cluster, self.signals = job.config.cluster, Signals()
        with ExitStack() as stack:
            self.folder = stack.enter_context(closing(RunFolder(Path(job.config.trainer.output_dir))))
            self.folder.claim(job.identity(), job.encoder.tokenizer)
            self.checkpointer = Checkpointer(self.folder, job.config.trainer)
            self.state = self._newest_state()
            self._check_resumable()
            if not self._has_work:
                report_unused_settings(self.folder, job.config, self.state.step)
            else:
                record_settings(self.folder, job.config, self.state.step)
                self.trackers = Trackers(job.config, self.folder.state["id"], self._first_unsaved, stack)
            self.stack = stack.pop_all()

    def _newest_state(self) -> TrainState:
        progress = self.checkpointer.newest()
        stop = progress.stop
        if stop and (self.job.steps > stop["steps"] or stop["by"] not in self.job.hooks.named):
            progress.stop = None
        return TrainState(progress)

    def _check_resumable(self) -> None:
        path = self.folder.path
        if self.state.step > self.job.steps:
            raise UserError(f"{path} is at step {self.state.step}, past trainer.steps ({self.job.steps}).")
        if self.folder.state["model_step"] and not any(path.glob("checkpoints/step_*")):
            raise UserError(
                f"{path} is a finished run without its checkpoints, so it cannot go on. "
                "Choose another trainer.output_dir; model.path can name its model."
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stack.close()

    @property
    def _first_unsaved(self) -> int:
        saved_step = self.checkpointer.saved_step
        return saved_step + 1 if saved_step else 0

    @property
    def _has_work(self) -> bool:
        finished = self.state.finished
        return finished.due is not None or (finished.step < self.job.steps and finished.stop is None)

    @property
    def _is_finished(self) -> bool:
        step = self.state.step
        is_exported = self.folder.state["model_step"] == step and (self.folder.path / "model").exists()
        return not self._has_work and is_exported and self.checkpointer.saved_step == step

    def run(self, loop: Loop) -> Path:
        """Run the loop to its end, with new ranks from the last checkpoint whenever one is lost."""
        restarts, max_restarts = 0, self.job.config.trainer.max_restarts
        while not self._is_finished:
            try:
                with self._start_ranks() as workers:
                    self._resume(workers)
                    if self._has_work:
                        self._train(loop, workers)
                    self._export(workers)
            except RankLost as error:
                restarts += 1
                if restarts > max_restarts:
                    raise RunError(
                        f"{error}\nThat used up trainer.max_restarts. The same command resumes the run."
                    ) from None
                self.signals.raise_if_received()
                console.note(f"{error}\nRestarting the ranks ({restarts} of {max_restarts}).")
                self.state = self._newest_state()
        model = self.folder.path / "model"
        kind = "ImageTextToText" if self.job.encoder.processor else "CausalLM"
        if self.job.roles[ACTOR].as_classifier:
            kind = "SequenceClassification"
        ending = f"All {self.job.steps} steps are done."
        if stop := self.state.finished.stop:
            ending = (
                f"{stop['by']} stopped the run after step {self.state.step}. It goes on only without that "
                f"callback, or with trainer.steps above {stop['steps']}."
            )
        console.note(
            f"{ending} To load the model:\n  transformers.AutoModelFor{kind}.from_pretrained({str(model)!r})"
        )
        return model

    def _start_ranks(self) -> Workers:
        job = self.job
        planner = job.memory_planner(self.folder.state.get("memory") if self.state.step else None)
        return Workers(
            job.config,
            job.roles,
            job.bridges,
            self.folder.path / RUN_FILE,
            self.cluster,
            planner,
            on_choice=lambda choice: console.note(str(choice)),
        )

    def _resume(self, workers: Workers) -> None:
        job, hardware = self.job, workers.hardware[0]
        self.folder.remember(memory=workers.planner.record(workers.choice, workers.dtype))
        self.folder.keep_hub_commits(hub.commits())  # only now, so that a model that cannot load is not kept
        # After a loss, wait for the same kind of device, and for longer.
        self.cluster = self.cluster.model_copy(
            update={"device": hardware.device, "wait_s": self.cluster.restart_wait_s}
        )
        parameters = job.bridges[ACTOR].architecture.parameters
        console.note(
            f"{job.config.model.path} ({parameters / 1e6:,.1f}M parameters) on {hardware.device} in "
            f"{hardware.dtype}, {job.config.parallel}; {len(job.train):,} training and {len(job.val):,} "
            f"validation rows; writing to {self.folder.path}"
        )
        if self.state.step:
            checkpoint = self.checkpointer.path(self.state.step)
            console.note(f"Resuming from {checkpoint}.")
            workers.load(checkpoint)
        self.folder.rewind(self._first_unsaved)

    def _train(self, loop: Loop, workers: Workers) -> None:
        self.job.hooks.restore(self.state.finished.hook_states)
        with ExitStack() as stack:
            stack.callback(self.signals.restore)
            show_step = stack.enter_context(console.progress_bar(self.state.step, self.job.steps))
            recorder = Recorder(self.job, self.folder, self.trackers, show_step, self.more_metrics)
            stack.callback(recorder.close)
            stack.callback(self.checkpointer.abandon)
            attempt = Attempt(self.job, workers, self.state, recorder, self.checkpointer, self.signals)
            stack.callback(attempt.keeper.close)
            try:
                loop(attempt)
                self.checkpointer.wait(workers)
                recorder.check()
                attempt.keeper.check()
            except RankLost:
                raise
            except (Interrupted, Exception) as error:
                self._save_before_stopping(attempt)
                if isinstance(error, Exception):
                    attempt.keeper.keep_stopped(error)
                raise

    def _save_before_stopping(self, attempt: Attempt) -> None:
        if not attempt.workers.broken:
            try:
                if self.state.is_between_steps:
                    attempt.start_save()
                self.checkpointer.wait(attempt.workers)  # also for an earlier step's, however slow the disk
            except (RunError, OSError) as error:  # what stopped the run is the error to end with
                console.note(f"Step {self.state.step} was not saved. {error}")
        self.checkpointer.abandon()
        console.note(f"Stopped after step {self.checkpointer.saved_step}. The same command resumes the run.")

    def _export(self, workers: Workers) -> None:
        """The last checkpoint is complete by now, so a kill in here loses nothing."""
        path, step = self.folder.path, self.checkpointer.saved_step
        self.folder.remember(model_step=None)
        for stale in (path / "model", path / ADAPTER_FOLDER):
            if stale.exists():
                remove_folder(stale)
        workers.export(path / "model")
        adapter = self.checkpointer.path(step) / ACTOR / ADAPTER_FOLDER
        # A classifier's adapters would lack its trained head.
        if adapter.exists() and not self.job.roles[ACTOR].as_classifier:
            with new_folder(path / ADAPTER_FOLDER) as draft:
                shutil.copytree(adapter, draft, dirs_exist_ok=True)
        self.folder.remember(model_step=step)
