"""The file that a user can send us. It names no user, host or path."""

import getpass
import json
import platform
import re
import threading
import traceback
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Literal

import torch

from archspan.files import write_text
from archspan.types import JsonObject

PACKAGES = ("archspan", "megatron-core", "transformers", "triton")
PATH = re.compile(r"""(?<![\w.])(?:~|\.{1,2})?/[^\s'",:;()]+""")


@dataclass(frozen=True)
class Result:
    name: str
    status: Literal["ok", "gave way", "skipped", "FAILED"]
    summary: str
    figures: JsonObject = field(default_factory=dict)
    # The form of each operation, for sizes that were new to the process.
    chosen: dict[str, str] = field(default_factory=dict)
    gave_way: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        distinct_forms = dict.fromkeys(self.chosen.values())
        summary = self.summary or ", ".join(distinct_forms)
        return "\n          ".join([f"{self.name}: {summary}", *self.gave_way])


def failure(name: str, error: Exception) -> Result:
    frames = traceback.extract_tb(error.__traceback__)[-12:]
    places = [f"{Path(frame.filename).name}:{frame.lineno} in {frame.name}" for frame in frames]
    message = f"{type(error).__name__}: {error}"[:2000]
    return Result(name, "FAILED", message.splitlines()[0], {"error": message, "traceback": places})


def is_simulated() -> bool:
    return "simulated" in torch.cuda.get_device_name()


def _anonymous(value: object) -> object:
    """An error's message can hold anything."""
    if isinstance(value, dict):
        return {key: _anonymous(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_anonymous(item) for item in value]
    if not isinstance(value, str):
        return value
    names = [platform.node(), platform.node().partition(".")[0]]
    with suppress(KeyError, OSError):  # a container's user may have no name
        names.append(getpass.getuser())
    value = PATH.sub("<path>", value)
    for name in filter(None, names):
        value = re.sub(rf"\b{re.escape(name)}\b", "<name>", value)
    return value


def describe_machine() -> JsonObject:
    versions = {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
    }
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    with suppress(RuntimeError):  # cuDNN may be missing, or of the wrong version
        versions["cudnn"] = str(torch.backends.cudnn.version())
    properties = torch.cuda.get_device_properties(0)
    device = {
        "name": properties.name,
        "capability": f"{properties.major}.{properties.minor}",
        "memory_gib": round(properties.total_memory / 2**30, 1),
    }
    return {"versions": versions, "device": device, "times_are_real": not is_simulated()}


class Report:
    """The file is written again after each result, so an interrupted check leaves what it had."""

    def __init__(self, path: Path, header: JsonObject) -> None:
        self.path, self.header = path, header
        self.parts: dict[str, list[Result]] = {}
        self.is_finished = False
        self.lock = threading.Lock()
        path.parent.mkdir(parents=True, exist_ok=True)
        self._write()

    @property
    def passed(self) -> bool:
        results = [result for part in self.parts.values() for result in part]
        return self.is_finished and all(result.status != "FAILED" for result in results)

    def add(self, part: str, result: Result) -> None:
        with self.lock:
            self.parts.setdefault(part, []).append(result)
            self._write()
            print(f"{result.status:8}  {part}, {result}", flush=True)

    def finish(self, seconds: float) -> None:
        self.header["seconds"] = round(seconds)
        self.is_finished = True
        self._write()

    def _write(self) -> None:
        parts = {name: _anonymous([asdict(result) for result in part]) for name, part in self.parts.items()}
        content = {**self.header, "finished": self.is_finished, "passed": self.passed, "parts": parts}
        write_text(self.path, json.dumps(content, indent=2) + "\n")
