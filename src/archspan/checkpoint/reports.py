"""How the ranks' background writers tell the controller that they are done: by files in the draft folder.

A writer's report is made empty as NAME.writing, and renamed to NAME.done or NAME.failed. A rename still
works on a full disk.
"""

import json
import os
import shutil
import threading
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from archspan.checkpoint import torch_dist
from archspan.checkpoint.manifest import FileRecord
from archspan.errors import RunError
from archspan.files import exists_now, make_shared_folder, wait_until_visible

FOLDER = ".reports"


class Report(NamedTuple):
    """What one rank wrote for one role. Files are named from the role's folder."""

    role: str
    entries: list[torch_dist.Entry]
    files: dict[str, FileRecord]


def write_failure(folder: Path, reason: object) -> RunError:
    free = shutil.disk_usage(folder).free / 2**30
    return RunError(f"The checkpoint could not be written, with {free:.1f} GiB free on its disk: {reason}")


# On a rank


def start_writer(draft: Path, name: str, write: Callable[[], Report]) -> threading.Thread:
    path = draft / FOLDER / f"{name}.writing"
    make_shared_folder(path.parent)
    path.touch()
    thread = threading.Thread(target=_write_and_report, args=(path, write), name="save", daemon=True)
    thread.start()
    return thread


def _write_and_report(path: Path, write: Callable[[], Report]) -> None:
    try:
        path.write_text(json.dumps(write()))
        path.rename(path.with_suffix(".done"))
    except Exception as error:
        with suppress(OSError):  # there may be no room for the reason
            path.write_text(reason_of(error))
        with suppress(OSError):  # the controller may have dropped the draft
            path.rename(path.with_suffix(".failed"))


def reason_of(error: BaseException) -> str:
    """torch.save hides the system's own reason behind an error of its own."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OSError):
            return str(cause)
        cause = cause.__context__
    return f"{type(error).__name__}: {error}"


# On the controller


def _listed(draft: Path) -> set[str]:
    """A listing is fresh, where a look-up of one name may not be."""
    folder = draft / FOLDER
    return {path.name for path in folder.glob("*")} if exists_now(folder) else set()


def unfinished(draft: Path, writers: Collection[str]) -> list[str]:
    found = _listed(draft)
    return [name for name in writers if f"{name}.done" not in found and f"{name}.failed" not in found]


def bytes_written(draft: Path) -> int:
    total = 0
    for folder, _, names in os.walk(draft):
        for name in names:
            with suppress(FileNotFoundError):  # renamed just now
                total += Path(folder, name).stat().st_size
    return total


def merge(draft: Path, writers: Collection[str]) -> dict[str, FileRecord]:
    """Once all have finished: write each role's metadata, and give the checksums that the writers took."""
    found = _listed(draft)
    for name in writers:
        failed = draft / FOLDER / f"{name}.failed"
        if failed.name in found:
            reason = wait_until_visible(failed).read_text(errors="replace") or "it had no room to say why"
            raise write_failure(draft, f"{reason} (writer {name})")
    files: dict[str, FileRecord] = {}
    entries_by_role: dict[str, list[torch_dist.Entry]] = defaultdict(list)
    for name in writers:
        report = wait_until_visible(draft / FOLDER / f"{name}.done")
        role, entries, records = json.loads(report.read_bytes())
        entries_by_role[role] += [torch_dist.Entry(*entry) for entry in entries]
        files |= {f"{role}/{file}": record for file, record in records.items()}
    for role, entries in entries_by_role.items():
        torch_dist.write_metadata(wait_until_visible(draft / role), entries)
    shutil.rmtree(draft / FOLDER)
    return files
