"""A run's checkpoints: written in the background, whole or not at all, and pruned only after a new one."""

import json
import threading
import time
import uuid
from concurrent import futures
from concurrent.futures import Future
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from pathlib import Path

from archspan.checkpoint import manifest, reports
from archspan.config.schema import TrainerConfig
from archspan.errors import UserError, some
from archspan.files import new_folder, remove_folder, write_text
from archspan.trainer import console
from archspan.trainer.identity import differences
from archspan.trainer.run_files import step_name, step_of
from archspan.trainer.run_folder import RunFolder
from archspan.trainer.state import Progress
from archspan.workers.executor import RankLost
from archspan.workers.group import Workers

FIRST_POLL_S, LONGEST_POLL_S = 0.005, 0.5  # between looks at the ranks' reports
PING_S = 0.5  # between calls that show the ranks to be alive, during a wait
ABANDONED_S = 5.0  # an abandoned save is dropped once its files have not grown for this long


@dataclass
class _Save:
    """The save that is in flight."""

    progress: Progress
    draft: Path
    commit: ExitStack  # leaving it gives the draft its real name, or after an error removes it
    writers: list[str]  # one for each rank and role
    records: Future[None] | None
    patience_s: float  # for its files to grow
    outcome: Future[None] = field(default_factory=Future)


class Checkpointer:
    """Call it from one thread. Its own thread, which commits a save, never calls the ranks."""

    def __init__(self, folder: RunFolder, config: TrainerConfig) -> None:
        self.folder, self.config, self.root = folder, config, folder.path / "checkpoints"
        self.saved_step = 0  # of the newest checkpoint that is durable
        self._save: _Save | None = None

    def path(self, step: int) -> Path:
        return self.root / step_name(step)

    def newest(self) -> Progress:
        """That of the newest checkpoint that is whole, or of a new run. It sets `saved_step`."""
        self.abandon()
        progress = self._read_newest()
        self.saved_step = progress.step
        return progress

    def start(self, progress: Progress, workers: Workers, records: Future[None] | None = None) -> None:
        """Wait for an earlier save, and return once the ranks have a snapshot. A saved step is left alone.

        The checkpoint appears only after `records` has succeeded, so that a resumed run lacks none.
        """
        self.wait(workers)
        if progress.step <= self.saved_step:
            return
        try:
            with ExitStack() as stack:
                self._set_aside_damaged(progress.step)
                draft = stack.enter_context(new_folder(self.path(progress.step)))
                writers = workers.start_save(draft)
                commit = stack.pop_all()
        except OSError as error:
            raise reports.write_failure(self.folder.path, error) from error
        self._save = _Save(deepcopy(progress), draft, commit, writers, records, self.config.worker_timeout_s)
        threading.Thread(target=self._finish, args=(self._save,), name="commit", daemon=True).start()

    def amend(self, progress: Progress) -> None:
        """Replace the controller's state in that step's checkpoint, which is durable, in one step."""
        path = self.path(progress.step)
        contents = manifest.read_manifest(path) | {"progress": asdict(progress)}
        try:
            write_text(path / manifest.MANIFEST, json.dumps(contents, indent=1) + "\n")
        except OSError as error:
            raise reports.write_failure(self.folder.path, error) from error

    def check(self) -> None:
        """Raise a failed save's error, once. This never blocks."""
        save = self._save
        if save is not None and save.outcome.done():
            self._save = None
            save.outcome.result()

    def wait(self, workers: Workers) -> None:
        """Until the save in flight is durable. Raises its error, or RankLost if a rank dies meanwhile."""
        if self._save is not None:
            while futures.wait([self._save.outcome], PING_S).not_done:
                workers.ping()
        self.check()

    def abandon(self) -> None:
        """In place of `wait` when the ranks cannot be called. A save still ends if its writers are at work."""
        save = self._save
        if save is None:
            return
        save.patience_s = min(save.patience_s, ABANDONED_S)
        error = save.outcome.exception()
        self._save = None
        if error is not None:
            console.note(f"Step {save.progress.step} was not saved. {error}")

    def _steps(self) -> list[int]:
        return sorted(step for path in self.root.glob("step_*") if path.is_dir() and (step := step_of(path)))

    def _read_newest(self) -> Progress:
        for step in reversed(self._steps()):
            try:
                contents = manifest.check(self.path(step))
            except manifest.DamagedCheckpoint as error:
                console.note(f"Skipping a checkpoint, and leaving it in place. {error}")
                self.folder.remember(damaged=sorted({*self.folder.state["damaged"], step}))
                continue
            identity = self.folder.state["identity"]
            if "identity" not in contents or any(differences(contents["identity"], identity)):
                raise UserError(
                    f"{self.path(step)} belongs to a run with another model or data. Move it away."
                )
            return Progress(**contents["progress"])
        return Progress()

    def _set_aside_damaged(self, step: int) -> None:
        """A damaged checkpoint, from before the run went back, may have this step's name."""
        path, damaged = self.path(step), self.folder.state["damaged"]
        if path.exists():
            (self.root / "damaged").mkdir(exist_ok=True)
            path.rename(self.root / "damaged" / f"{path.name}_{uuid.uuid4().hex[:8]}")
        if step in damaged:
            self.folder.remember(damaged=[other for other in damaged if other != step])

    # In the background

    def _finish(self, save: _Save) -> None:
        try:
            self._commit(save)
            self.saved_step = save.progress.step
            self._prune(save.progress)
        except BaseException as error:
            save.outcome.set_exception(error)
        else:
            save.outcome.set_result(None)

    def _commit(self, save: _Save) -> None:
        try:
            with save.commit:
                _wait_for_writers(save)
                files = reports.merge(save.draft, save.writers)
                identity = self.folder.state["identity"]
                manifest.seal(save.draft, files, progress=asdict(save.progress), identity=identity)
                if save.records is not None:
                    save.records.result()
        except OSError as error:
            raise reports.write_failure(self.folder.path, error) from error

    def _prune(self, progress: Progress) -> None:
        damaged = self.folder.state["damaged"]
        whole = [step for step in self._steps() if step not in damaged and step <= progress.step]
        for step in whole[: -self.config.keep_last]:
            if not (self.config.keep_best and step == progress.best_step):
                remove_folder(self.path(step))


def _wait_for_writers(save: _Save) -> None:
    """For all of them, even after one has failed, so that none is still writing when the draft is removed."""
    pause_s, size, grew_at = FIRST_POLL_S, 0, time.monotonic()
    while unfinished := reports.unfinished(save.draft, save.writers):
        previous_size, size = size, reports.bytes_written(save.draft)
        if size != previous_size:
            grew_at = time.monotonic()
        elif time.monotonic() - grew_at > save.patience_s:
            raise RankLost(
                f"The checkpoint has not grown for {save.patience_s:g} s, and still lacks {some(unfinished)}."
            )
        time.sleep(pause_s)
        pause_s = min(1.2 * pause_s, LONGEST_POLL_S)
