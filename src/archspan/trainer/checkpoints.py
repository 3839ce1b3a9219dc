"""A run's checkpoints: written whole or not at all, checked before use, and pruned only after a new one."""

import uuid
from dataclasses import asdict, dataclass, field
from pathlib import Path

from archspan.bridge import manifest
from archspan.config.schema import TrainerConfig
from archspan.errors import UserError
from archspan.files import new_folder, remove_folder
from archspan.trainer import console
from archspan.trainer.identity import differences
from archspan.trainer.run_files import step_name, step_of
from archspan.trainer.run_folder import RunFolder
from archspan.workers.group import Workers


@dataclass
class Progress:
    """All of the controller's state. The schedule and the order of rows follow from it."""

    step: int = 0
    position: int = 0  # rows consumed
    kl_scale: float = 1.0  # how far the KL coefficient has adapted
    skipped_in_a_row: dict[str, int] = field(default_factory=dict)
    best_step: int | None = None
    best_score: float | None = None
    floors: dict[str, float] = field(default_factory=dict)  # what validation counts an unscored sample as
    best_score_floor: float = 0.0  # the floor that best_score was worked out with
    unscored_shares: dict[str, float] = field(
        default_factory=dict
    )  # of the best and last validation, by step


class Checkpoints:
    def __init__(self, folder: RunFolder, config: TrainerConfig) -> None:
        self.folder, self.config, self.root = folder, config, folder.path / "checkpoints"

    def path(self, step: int) -> Path:
        return self.root / step_name(step)

    def _steps(self) -> list[int]:
        return sorted(step for path in self.root.glob("step_*") if path.is_dir() and (step := step_of(path)))

    def newest(self) -> Progress:
        """That of the newest checkpoint that is whole, or of a new run."""
        for step in reversed(self._steps()):
            try:
                contents = manifest.check(self.path(step))
            except manifest.DamagedCheckpoint as error:
                console.note(f"Skipping a checkpoint, and leaving it in place. {error}")
                self.folder.remember(damaged=sorted({*self.folder.state["damaged"], step}))
                continue
            if "identity" not in contents or any(
                differences(contents["identity"], self.folder.state["identity"])
            ):
                raise UserError(
                    f"{self.path(step)} belongs to a run with another model or data. Move it away."
                )
            return Progress(**contents["progress"])
        return Progress()

    def save(self, progress: Progress, workers: Workers) -> None:
        path, damaged = self.path(progress.step), set(self.folder.state["damaged"])
        if path.exists():  # a damaged one, from before the run went back
            (self.root / "damaged").mkdir(exist_ok=True)
            path.rename(self.root / "damaged" / f"{path.name}_{uuid.uuid4().hex[:8]}")
        if progress.step in damaged:
            damaged.remove(progress.step)
            self.folder.remember(damaged=sorted(damaged))
        with new_folder(path) as draft:
            workers.save(draft)
            manifest.seal(draft, progress=asdict(progress), identity=self.folder.state["identity"])
        whole = [step for step in self._steps() if step not in damaged and step <= progress.step]
        for step in whole[: -self.config.keep_last]:
            if not (self.config.keep_best and step == progress.best_step):
                remove_folder(self.path(step))
