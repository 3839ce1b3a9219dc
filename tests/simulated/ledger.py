"""The log of what the device did, and where the program asked for it."""

import sys
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import torch

from simulated import cost
from simulated.cost import Kind, UnknownOperator

# A place is the innermost frame outside these.
LIBRARIES = (
    "/torch/",
    "/triton/",
    "/torchinductor_",
    "/typing_extensions.py",
    "/contextlib.py",
    "<eval_with_key>",
    f"{Path(__file__).parent}/",
)


class SyncError(RuntimeError):
    """The host waited for the device inside `forbid_syncs`."""


@dataclass(frozen=True)
class Entry:
    kind: Kind
    name: str
    place: str  # "folder/file.py:line", or the name of an autograd node
    nbytes: float = 0
    flops: float = 0
    is_replayed: bool = False  # by a CUDA graph, so the host did not launch it

    @property
    def seconds(self) -> float:
        if self.kind is Kind.UNKNOWN:
            raise UnknownOperator(f"{self.name} at {self.place} has no class in simulated/accounting.py.")
        return cost.seconds(self.kind, self.nbytes, self.flops)


@dataclass
class Ledger:
    """Entries, and their totals. Asking for the time of an unknown operator raises."""

    entries: list[Entry] = field(default_factory=list)

    @property
    def syncs(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.kind is Kind.SYNC]

    @property
    def launches(self) -> int:
        """By the host, for which a whole graph is one."""
        return sum(entry.kind is not Kind.SYNC and not entry.is_replayed for entry in self.entries)

    @property
    def nbytes(self) -> float:
        return sum(entry.nbytes for entry in self.entries)

    @property
    def flops(self) -> float:
        return sum(entry.flops for entry in self.entries)

    @property
    def seconds(self) -> float:
        """The device's modelled time, with nothing overlapped."""
        unknown = {entry.name: entry.place for entry in self.entries if entry.kind is Kind.UNKNOWN}
        if unknown:
            raise UnknownOperator(f"These have no class in simulated/accounting.py: {unknown}")
        return sum(entry.seconds for entry in self.entries)

    @property
    def host_seconds(self) -> float:
        """The modelled time that the host takes to launch it all."""
        return self.launches * cost.HOST_LAUNCH_SECONDS

    def where(self, condition: Callable[[Entry], bool]) -> "Ledger":
        return Ledger([entry for entry in self.entries if condition(entry)])

    def group_by(self, key: Callable[[Entry], str]) -> dict[str, "Ledger"]:
        """The slowest group comes first."""
        groups = defaultdict(Ledger)
        for entry in self.entries:
            groups[key(entry)].entries.append(entry)
        return dict(sorted(groups.items(), key=lambda item: item[1].seconds, reverse=True))

    def by_kind(self) -> dict[str, "Ledger"]:
        return self.group_by(lambda entry: entry.kind)

    def by_place(self) -> dict[str, "Ledger"]:
        return self.group_by(lambda entry: entry.place)

    def by_name(self) -> dict[str, "Ledger"]:
        return self.group_by(lambda entry: entry.name)


# Shared by all threads, since a backward pass runs on autograd's own.
_ledgers: dict[object, Ledger] = {}
_sync_bans: set[object] = set()
_pauses: set[object] = set()
sync_hooks: list[Callable[[str], None]] = []
SYNC_DEBUG_MODES = ("default", "warn", "error")
_sync_debug_mode = 0


class _Replay(threading.local):
    place: str | None = None


_replay = _Replay()


@contextmanager
def replaying(place: str) -> Iterator[None]:
    """Around a launch that a graph captured at this place."""
    _replay.place = place
    try:
        yield
    finally:
        _replay.place = None


def set_sync_debug_mode(mode: int | str) -> None:
    global _sync_debug_mode
    _sync_debug_mode = SYNC_DEBUG_MODES.index(mode) if isinstance(mode, str) else mode


def get_sync_debug_mode() -> int:
    return _sync_debug_mode


@contextmanager
def record() -> Iterator[Ledger]:
    key, ledger = object(), Ledger()
    _ledgers[key] = ledger
    try:
        yield ledger
    finally:
        _ledgers.pop(key, None)


@contextmanager
def forbid_syncs() -> Iterator[None]:
    """One hook may enter this through an ExitStack, and another close that, in any order and on any thread."""
    ban = object()
    _sync_bans.add(ban)
    try:
        yield
    finally:
        _sync_bans.discard(ban)


@contextmanager
def unobserved() -> Iterator[None]:
    """For work that happens once, such as a kernel's first check: it is not recorded, and it may sync."""
    pause = object()
    _pauses.add(pause)
    try:
        yield
    finally:
        _pauses.discard(pause)


def reset() -> None:
    """Forget what a failed test left open."""
    _ledgers.clear()
    _sync_bans.clear()
    set_sync_debug_mode("default")


def _is_observed() -> bool:
    """What the compiler does on the device happens once, and is not the program's work."""
    return not _pauses and torch._guards.CompileContext.try_get() is None


def is_recording() -> bool:
    return bool(_ledgers) and _is_observed()


def note(kind: Kind, name: str, nbytes: float = 0, flops: float = 0) -> None:
    if is_recording():
        entry = Entry(kind, name, _replay.place or current_place(), nbytes, flops, _replay.place is not None)
        for ledger in list(_ledgers.values()):
            ledger.entries.append(entry)


def note_sync(name: str) -> None:
    for hook in sync_hooks:
        hook(name)
    if _sync_debug_mode:
        message = f"called a synchronizing CUDA operation: {name}, at {current_place()}"
        if SYNC_DEBUG_MODES[_sync_debug_mode] == "error":
            raise RuntimeError(message)
        warnings.warn(message, stacklevel=2)
    if _sync_bans and _is_observed():
        raise SyncError(f"The host waits for the device in {name}, at {current_place()}.")
    note(Kind.SYNC, name)


@cache
def _short_name(filename: str) -> str | None:
    if any(library in filename for library in LIBRARIES):
        return None
    return "/".join(Path(filename).parts[-2:])


def current_place() -> str:
    frame = sys._getframe(1)
    while frame and not frame.f_code.co_filename.endswith("autograd/graph.py"):
        if name := _short_name(frame.f_code.co_filename):
            return f"{name}:{frame.f_lineno}"
        frame = frame.f_back
    node = torch._C._current_autograd_node()
    return node.name() if node else "?"
