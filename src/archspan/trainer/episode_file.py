"""A step's episodes in the run folder. The file appears whole, or not at all."""

from collections.abc import Iterable
from pathlib import Path

from archspan.files import PARTIAL, sync
from archspan.rollout.records import GroupRecords
from archspan.trainer.run_files import step_name


class EpisodeFile:
    def __init__(self, run_folder: Path, kind: str, step: int) -> None:
        self.run_folder = run_folder
        self.path = run_folder / kind / f"{step_name(step)}.jsonl"
        self.draft = self.path.with_name(f".{self.path.name}{PARTIAL}")
        self.is_whole = False  # it stays so once a write has failed

    def begin(self) -> None:
        self.path.parent.mkdir(exist_ok=True)
        self.draft.write_bytes(b"")
        self.is_whole = True

    def append(self, groups: Iterable[GroupRecords]) -> None:
        if not self.is_whole:
            return
        self.is_whole = False
        with self.draft.open("ab") as file:
            for group in groups:
                file.write(group.lines)
                for name, content in group.thumbnails.items():
                    _keep_thumbnail(self.run_folder / name, content)
        self.is_whole = True

    def commit(self) -> None:
        if self.is_whole:
            sync(self.draft)
            self.draft.replace(self.path)


def _keep_thumbnail(path: Path, content: bytes) -> None:
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        draft = path.with_name(f".thumbnail{PARTIAL}")
        draft.write_bytes(content)
        draft.replace(path)
