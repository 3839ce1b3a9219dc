"""Keeps a step that was skipped, stopped the run or was chosen, so that its updates can be run again."""

import json
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Literal

from archspan.algorithms.measures import Divergences
from archspan.algorithms.objectives import PolicyObjective
from archspan.device import dtype_name
from archspan.errors import RunError
from archspan.files import new_folder, remove_folder
from archspan.trainer import console
from archspan.trainer.checkpoints import Checkpointer
from archspan.trainer.debugging import kept_step
from archspan.trainer.debugging.kept_step import STEP_FILE, WEIGHTS, KeptStep, KeptUpdate, Weights
from archspan.trainer.job import Job
from archspan.trainer.state import Progress
from archspan.workers.executor import RankLost
from archspan.workers.group import Workers
from archspan.workers.updates import Update

CHECKPOINT_BYTES = 12  # for each trained parameter: its float32 master and two moments
ROOM_IN_CHECKPOINTS = 3  # its own copy, and two for the run

Reason = Literal["chosen", "skipped", "stopped"]


class _WeightSaver(Checkpointer):
    """Writes one checkpoint that is none of the run's."""

    def path(self, step: int) -> Path:
        return self.root

    def _set_aside_damaged(self, step: int) -> None:
        pass

    def _prune(self, progress: Progress) -> None:
        pass


class Keeper:
    """It notes each update's handles, and writes nothing unless the step is to be kept."""

    def __init__(self, job: Job, workers: Workers, checkpointer: Checkpointer) -> None:
        self.job, self.workers, self.checkpointer = job, workers, checkpointer
        self.trainer, self.run = job.config.trainer, checkpointer.folder.path
        self.failed_save: Exception | None = None  # of one of the run's checkpoints, which `check` raises
        self.stack = ExitStack()  # leaving it gives the draft its real name
        self.begin(0)
        workers.watcher = self

    def begin(self, step: int) -> None:
        self.step = step
        self.updates: list[Update] = []
        self.first = 0  # the first update that is kept
        self.weights: Weights | None = None  # None until they are needed
        self.draft: Path | None = None

    def before_update(self, update: Update) -> None:
        self.updates.append(update)
        if self.step in self.trainer.keep_steps and self.weights is None:
            with self._while_running():
                self._keep_weights(is_before_last=True)

    def after_update(self, update: Update) -> None:
        # A skipped update has left the weights as it found them, and the next one may not.
        if _was_skipped(update) and self.trainer.keep_failed_steps and self.weights is None:
            with self._while_running():
                self._keep_weights(is_before_last=True)

    def finish(self) -> None:
        """After a step's updates."""
        if self.weights is not None:
            with self._while_running():
                self._write("skipped" if any(map(_was_skipped, self.updates)) else "chosen", None)
        self.close()

    def keep_stopped(self, error: Exception) -> None:
        """The step whose updates `error` has ended, if there is one. This raises no error of its own."""
        if self.updates and (self.trainer.keep_failed_steps or self.weights is not None):
            try:
                if self.weights is None:
                    self._keep_weights(is_before_last=self.updates[-1].result is None)
                self._write("stopped", error)
            except Exception as failure:
                console.note(f"Step {self.step} was not kept for `archspan replay`. {failure}")
        self.close()

    def check(self) -> None:
        if failure := self.failed_save:
            self.failed_save = None
            raise failure

    def close(self) -> None:
        """Drop the handles, and any draft."""
        self.stack.__exit__(RunError, RunError(), None)
        self.begin(self.step)

    @contextmanager
    def _while_running(self) -> Iterator[None]:
        """A failure is only reported, unless it has cost the ranks."""
        try:
            yield
        except RankLost:
            raise
        except Exception as error:
            if self.workers.broken:
                raise RankLost(f"The ranks failed while keeping step {self.step}. {error}") from error
            console.note(f"Step {self.step} was not kept for `archspan replay`. {error}")

    def _draft(self) -> Path:
        if self.draft is None:
            folder = kept_step.folder_of(self.run, self.step)
            if folder.exists():  # the run has gone back since
                remove_folder(folder)
            self.draft = self.stack.enter_context(new_folder(folder))
        return self.draft

    def _keep_weights(self, is_before_last: bool) -> None:
        """`is_before_last` is whether the ranks still have those that the last update started from."""
        self.weights = "none"
        if self.step == 1:
            self.weights = "initial"
            return
        if not self.workers.broken:
            self._wait_for_checkpoint()
        if self._link_checkpoint():
            self.weights = "before"
        elif not self.workers.broken and self._save_weights():
            self.weights = "before" if is_before_last else "after"
            self.first = len(self.updates) - 1 if is_before_last else 0

    def _wait_for_checkpoint(self) -> None:
        try:
            self.checkpointer.wait(self.workers)
        except RankLost:
            raise
        except (RunError, OSError) as error:
            self.failed_save = error

    def _link_checkpoint(self) -> bool:
        """That of the step before. Hard links take no room, and outlast its pruning."""
        if self.checkpointer.saved_step != self.step - 1:
            return False
        target = self._draft() / WEIGHTS
        try:
            shutil.copytree(self.checkpointer.path(self.step - 1), target, copy_function=os.link)
        except OSError:
            shutil.rmtree(target, ignore_errors=True)
            return False
        return True

    def _save_weights(self) -> bool:
        trained = [name for name, role in self.job.roles.items() if role.optim]
        size = CHECKPOINT_BYTES * sum(self.job.bridges[name].architecture.parameters for name in trained)
        if shutil.disk_usage(self.run).free < ROOM_IN_CHECKPOINTS * size:
            console.note(f"Step {self.step} is kept without its weights, to leave room for checkpoints.")
            return False
        saver = _WeightSaver(self.checkpointer.folder, self.trainer)
        saver.root = self._draft() / WEIGHTS
        try:
            saver.start(Progress(step=self.step - 1), self.workers)
            saver.wait(self.workers)
        except RunError as error:
            if self.workers.broken:
                raise
            console.note(f"Step {self.step} is kept without its weights. {error}")
            return False
        return True

    def _write(self, reason: Reason, error: Exception | None) -> None:
        updates = list(enumerate(self.updates, start=1))[self.first :]
        kept = KeptStep(
            format=kept_step.FORMAT,
            step=self.step,
            reason=reason,
            error=None if error is None else f"{type(error).__name__}: {error}",
            weights=self.weights or "none",
            dtype=dtype_name(self.workers.dtype),
            longest_episode=self.job.longest_episode,
            command=self.checkpointer.folder.state["identity"]["command"],
            config=self.job.config.model_dump(mode="json"),
            updates=[self._write_update(number, update) for number, update in updates],
        )
        (self._draft() / STEP_FILE).write_text(json.dumps(kept) + "\n", encoding="utf-8")
        self.stack.close()
        console.note(
            f"Step {self.step} is kept. To run it again: archspan replay {self.run} --step {self.step}"
        )
        self._prune()

    def _write_update(self, number: int, update: Update) -> KeptUpdate:
        files, rows = self.workers.write_batch(update.handles, self._draft() / f"update_{number}")
        loss, result, objective = update.loss, update.result, {}
        if isinstance(loss, PolicyObjective):
            objective = {name: getattr(loss, name) for name in ("kl_coef", "importance", "mean_weight")}
        return KeptUpdate(
            number=number,
            role=update.role,
            lr=update.lr,
            head=asdict(update.request.head),
            objective=objective,
            compares_sampler=isinstance(update.request.measure, Divergences),
            files=[path.name for path in files],
            episodes=[
                {"row": row, "sample": handle.index} for row, handle in zip(rows, update.handles, strict=True)
            ],
            loss=None if result is None else kept_step.json_number(result.sums.get("loss", 0.0)),
            grad_norm=None if result is None else kept_step.json_number(result.grad_norm),
        )

    def _prune(self) -> None:
        """Steps that the config chooses stay, and count for nothing."""
        failed = [step for step in kept_step.kept_steps(self.run) if step not in self.trainer.keep_steps]
        if self.step in failed:
            failed.sort(key=lambda step: (step == self.step, step), reverse=True)
            for step in failed[self.trainer.keep_failed_steps :]:
                if kept_step.read_kept(self.run, step)["reason"] != "chosen":
                    remove_folder(kept_step.folder_of(self.run, step))


def _was_skipped(update: Update) -> bool:
    return update.result is not None and not math.isfinite(update.result.grad_norm)
