"""A run's folder: who may write to it, which run it holds, and its records."""

import fcntl
import gzip
import json
import math
import os
import shutil
import threading
import uuid
from collections.abc import Mapping
from pathlib import Path

from archspan.bridge.folder import read_json
from archspan.errors import UserError, some
from archspan.files import PARTIAL, sync, write_text
from archspan.trainer import console
from archspan.trainer.identity import differences
from archspan.trainer.run_files import (
    CONFIG,
    DAMAGED_METRICS,
    METRICS,
    RUN_FILE,
    TIMELINE,
    TOKENIZER,
    read_metrics,
    step_of,
    step_of_line,
    timeline_path,
    timeline_steps,
)
from archspan.types import HfTokenizer, JsonObject, JsonValue
from archspan.workers.roles import HUB_COMMITS

FORMAT = 1
EPISODE_FOLDERS = ("rollouts", "validation")
THIN_EVERY = 2048  # steps, after which the timelines are thinned to fewer than that
LATEST_TIMELINES = 16  # which all stay, for the report's findings
OURS = (
    CONFIG,
    METRICS,
    TOKENIZER,
    "checkpoints",
    "model",
    "adapter",
    "images",
    "kept",
    TIMELINE,
    *EPISODE_FOLDERS,
)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._remembering = threading.Lock()
        try:
            path.mkdir(parents=True, exist_ok=True)
            self.lock = (path / ".lock").open("a")
            fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the kernel frees it however we end
        except BlockingIOError:
            raise UserError(
                f"Another run is writing to {path}. Stop it, or choose another trainer.output_dir."
            ) from None
        except OSError as error:
            raise UserError(f"trainer.output_dir: {path} cannot be written: {error.strerror}.") from None

    def claim(self, identity: JsonObject, tokenizer: HfTokenizer) -> None:
        """Refuse a folder that holds another run, or somebody else's files under our names."""
        path = self.path
        if not (path / RUN_FILE).exists():
            if foreign := [name for name in OURS if (path / name).exists()]:
                raise UserError(
                    f"{path} is not a run folder, and a run would overwrite its {some(foreign)}. "
                    "Choose another trainer.output_dir."
                )
            self.state: JsonObject = {
                "format": FORMAT,
                "id": uuid.uuid4().hex,
                "damaged": [],
                "model_step": None,
            }
        else:
            self.state = read_json(path / RUN_FILE)
            if self.state.get("format", math.inf) > FORMAT:
                raise UserError(f"{path} was written by a later release. Upgrade Archspan.")
            changed = list(differences(self.state["identity"], identity))
            has_trained = any(path.glob("checkpoints/step_*")) or any(
                row["step"] for row in read_metrics(path)
            )
            if changed and has_trained:
                raise UserError(
                    f"{path} holds a run with another {some(changed)}, and the two cannot be mixed. Choose another "
                    "trainer.output_dir; model.path can name one of its checkpoints to go on from."
                )
        self.remember(identity=identity)
        if tokenizer.is_fast:  # so that a report can show tokens wherever the model is
            write_text(path / TOKENIZER, tokenizer.backend_tokenizer.to_str())
        for leftover in (*path.glob(f".*{PARTIAL}"), *path.glob(f"*/.*{PARTIAL}")):
            if leftover.is_dir():
                shutil.rmtree(leftover)
            else:
                leftover.unlink()

    def remember(self, **values: JsonValue) -> None:
        """From any thread. `state` is replaced, never changed, so that a reader needs no lock."""
        with self._remembering:
            self.state = self.state | values
            write_text(self.path / RUN_FILE, json.dumps(self.state, indent=1) + "\n")

    def keep_hub_commits(self, commits: Mapping[str, str]) -> None:
        if commits:
            write_text(self.path / HUB_COMMITS, json.dumps(commits, indent=1) + "\n")

    def rewind(self, first: int) -> None:
        """Drop the records of the steps that will be trained again."""
        if (self.path / METRICS).exists() and any(step >= first for step in self.state["damaged"]):
            aside = self.path / "checkpoints" / "damaged"  # they may be all that is left of a long stretch
            aside.mkdir(exist_ok=True)
            shutil.copyfile(self.path / METRICS, aside / f"metrics_{uuid.uuid4().hex[:8]}.jsonl")
        self._rewind_metrics(first)
        for name in EPISODE_FOLDERS:
            for path in (self.path / name).glob("step_*.jsonl"):
                if (step := step_of(path)) is not None and step >= first:
                    path.unlink()
        for step in timeline_steps(self.path):
            if step >= first:
                timeline_path(self.path, step).unlink()

    def _rewind_metrics(self, first: int) -> None:
        path, kept, damaged, last_dropped = self.path / METRICS, [], [], None
        lines = path.read_bytes().split(b"\n") if path.exists() else []
        for line in filter(bytes.strip, lines):
            step = step_of_line(line)
            # The steps to drop count on from `first`. Any other has a damaged digit.
            next_dropped = (first, max(first, 1)) if last_dropped is None else (last_dropped + 1,)
            if step is not None and step < first:
                kept.append(line.decode("utf-8-sig") + "\n")
            elif step in next_dropped:
                last_dropped = step
            else:
                damaged.append(line + b"\n")
        if damaged:
            aside = self.path / DAMAGED_METRICS
            with aside.open("ab") as file:
                file.writelines(damaged)
            sync(aside)
            console.note(f"{path} is damaged in {len(damaged)} of its lines. They are kept in {aside}.")
        write_text(path, "".join(kept))

    def extend_metrics(self, metrics: Mapping[str, float]) -> None:
        """The last line gets them, so that each step still has one."""
        path = self.path / METRICS
        lines = path.read_text(encoding="utf-8").splitlines(keepends=True) if path.exists() else []
        has_line = lines and step_of_line(lines[-1].encode()) == metrics["step"]
        earlier = json.loads(lines.pop()) if has_line else {}
        write_text(path, "".join(lines) + json.dumps(earlier | _finite(metrics)) + "\n")

    def add_metrics(self, metrics: Mapping[str, float]) -> None:
        with (self.path / METRICS).open("a") as file:
            file.write(json.dumps(_finite(metrics)) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def add_timeline(self, step: int, timeline: JsonObject) -> None:
        path = timeline_path(self.path, step)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(gzip.compress(json.dumps(timeline, separators=(",", ":")).encode()))
        if step % THIN_EVERY == 0:
            self._thin_timelines(step)

    def _thin_timelines(self, last: int) -> None:
        """A cluster limits the number of files, and a supervised run can have a million steps."""
        stride = 2 ** (last // THIN_EVERY).bit_length()
        for step in timeline_steps(self.path):
            if step % stride and step <= last - LATEST_TIMELINES:
                timeline_path(self.path, step).unlink()

    def close(self) -> None:
        self.lock.close()


def _finite(metrics: Mapping[str, float]) -> JsonObject:
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}
