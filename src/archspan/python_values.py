"""Functions, classes and data that a caller gives as Python values, where a config has a name.

Each becomes a string such as `python:__main__:reward`, which is all that a run folder keeps of it.
The string holds the value too, and takes a function along wherever it is itself pickled.
"""

import io
import site
import sys
import sysconfig
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, Self

import cloudpickle

from archspan.errors import UserError

PREFIX = "python:"
RELOCATED: dict[Path, Path] = {}  # users' files and folders that this node lacks, and their copies here


class LocalValue(str):
    """One that only the controller uses. Other processes get its name."""

    value: Any

    @classmethod
    def of(cls, name: str, value: object) -> Self:
        named = cls(name)
        named.value = value
        return named

    def load(self) -> Any:
        return self.value

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)

    def __deepcopy__(self, memo: object) -> Self:
        return self


@dataclass(frozen=True)
class Pickled:
    content: bytes
    error: str | None  # why there is no content; it matters only to a process that needs the value
    modules: dict[Path, Path]  # the files of the user's own modules, each with the folder it is imported from
    search_path: list[str]


class PortableValue(LocalValue):
    """One that rewards' and tools' processes, rollout workers and ranks may need."""

    @cached_property
    def pickled(self) -> Pickled:
        search_path = [str(Path(folder).absolute()) for folder in sys.path]
        try:
            content, modules = _pickle(self.value)
        except Exception as error:  # a value's own __reduce__ can raise anything
            return Pickled(b"", f"{type(error).__name__}: {error}", {}, search_path)
        return Pickled(content, None, modules, search_path)

    def load(self) -> Any:
        if "value" not in vars(self):
            self.value = self._unpickle()
        return self.value

    def _unpickle(self) -> object:
        pickled = self._relocated()
        if pickled.error:
            raise UserError(
                f"{self} runs in another process, and cannot be sent there: {pickled.error}. Create clients, "
                "locks and open files inside it, or define it in a module that the script imports."
            )
        sys.path[:0] = sorted({str(folder) for folder in pickled.modules.values()} - set(sys.path))
        sys.path += [folder for folder in pickled.search_path if folder not in sys.path]
        try:
            return cloudpickle.loads(pickled.content)
        except (Exception, SystemExit) as error:  # it imports the user's modules
            raise UserError(f"{self} failed to load in another process: {error!r}") from error

    def _relocated(self) -> Pickled:
        modules = {file: RELOCATED.get(folder, folder) for file, folder in self.pickled.modules.items()}
        return replace(self.pickled, modules=modules)

    def __reduce__(self) -> tuple[Any, ...]:
        return PortableValue, (str(self),), {"pickled": self._relocated()}


def name_of(value: object) -> str:
    """That of a function or a class, or else of the value's class."""
    defined = _definition(value)
    return f"{PREFIX}{defined.__module__}:{defined.__name__.strip('<>')}"


def _definition(value: Any) -> Any:
    if isinstance(value, partial):
        return _definition(value.func)
    return value if hasattr(value, "__name__") and hasattr(value, "__module__") else type(value)


def not_kept(name: str, what: str) -> UserError:
    """For a config that was read back from a run folder."""
    return UserError(
        f"{what}: {name} was given as a Python value, and a run folder keeps only its name. "
        "Give it again from Python, or name a file in its place."
    )


class _Pickler(cloudpickle.Pickler):
    """Notes the modules that the value's parts come from."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.module_names: set[str] = set()

    def reducer_override(self, part: object) -> Any:
        if isinstance(part, ModuleType):
            self.module_names.add(part.__name__)
        elif isinstance(part, FunctionType | type):
            self.module_names.add(part.__module__)
        return super().reducer_override(part)


def _pickle(value: object) -> tuple[bytes, dict[Path, Path]]:
    # A module that starts a run as it is imported would start it again in the process that imported it.
    importing = [
        module
        for module in list(sys.modules.values())
        if type(module) is ModuleType and getattr(module.__spec__, "_initializing", False)
        if _source_of(module) and module.__name__ not in cloudpickle.list_registry_pickle_by_value()
    ]
    content = io.BytesIO()
    pickler = _Pickler(content)
    for module in importing:
        cloudpickle.register_pickle_by_value(module)
    try:
        pickler.dump(value)
    finally:
        for module in importing:
            cloudpickle.unregister_pickle_by_value(module)
    modules = {}
    for name in pickler.module_names & sys.modules.keys():
        module = sys.modules[name]
        if file := _source_of(module):
            # Under `python -m`, only the spec says which package `__main__` is in.
            depth = (module.__spec__.name if module.__spec__ else name).count(".")
            modules[file] = file.parents[depth + (file.name == "__init__.py")]
    return content.getvalue(), modules


def _source_of(module: ModuleType) -> Path | None:
    """Its file, unless it is installed, and so expected on every node."""
    file = Path(getattr(module, "__file__", None) or "").absolute()
    installed: tuple[str | Path, ...] = (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        Path(__file__).parent,
    )
    is_own = file.suffix == ".py" and file.is_file() and not any(map(file.is_relative_to, installed))
    return file if is_own else None
