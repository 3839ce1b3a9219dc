"""Files and folders that appear whole and durably, or not at all; and users' Python files."""

import errno
import importlib
import importlib.util
import os
import shutil
import sys
import time
import traceback
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from archspan.errors import UserError, suggest
from archspan.python_values import PREFIX, RELOCATED, LocalValue, not_kept

PARTIAL = ".partial"
USER_MODULE = "archspan_user_"
VISIBLE_S = 30.0  # for what one node has made to show on another


def write_text(path: Path, text: str) -> None:
    """Replace a file's content in one step."""
    draft = path.with_name(f".{path.name}{PARTIAL}")
    draft.write_text(text, encoding="utf-8")
    sync(draft)
    draft.replace(path)
    sync(path.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def exists_now(path: Path) -> bool:
    """NFS remembers that a name was missing until its folder is opened again, and so for each folder above."""
    if path.exists():
        return True
    for folder in reversed(path.absolute().parents):
        with suppress(OSError), os.scandir(folder) as entries:
            next(entries, None)
    return path.exists()


def appears(path: Path) -> bool:
    """Whether what another node has just made can be seen here, within a bounded wait."""
    deadline = time.monotonic() + VISIBLE_S
    while not exists_now(path):
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.1)
    return True


def wait_until_visible(path: Path) -> Path:
    if not appears(path):
        raise FileNotFoundError(errno.ENOENT, f"This node has not seen it in {VISIBLE_S:g} s", str(path))
    return path


def make_shared_folder(folder: Path) -> None:
    """One that other nodes make too, in a folder that one of them has just made."""
    wait_until_visible(folder.parent)
    with suppress(FileExistsError):  # `exist_ok` would trust a stale look-up, and raise
        folder.mkdir()
    wait_until_visible(folder)


def require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already has content. Name a new or empty folder.")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Give a hidden folder to fill, which becomes `folder` only if the block succeeds."""
    folder = folder.expanduser().resolve()
    require_empty(folder)
    draft = _hidden_sibling(folder)
    draft.mkdir(parents=True)
    try:
        yield draft
        for path in (*draft.rglob("*"), draft):
            sync(path)
        draft.rename(folder)
        sync(folder.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def remove_folder(folder: Path) -> None:
    """Rename first, so that a kill cannot leave half a folder under its real name."""
    shutil.rmtree(folder.rename(_hidden_sibling(folder)))


def _hidden_sibling(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")


def checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            value = zlib.crc32(block, value)
    return value


def _module_name(path: Path) -> str:
    return f"{USER_MODULE}{zlib.crc32(bytes(path)):08x}"


class _UserFileFinder:
    """A process that multiprocessing spawns imports a function's module by name, with its parent's sys.path."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.startswith(USER_MODULE):
            for folder in reversed(sys.path):
                for file in Path(folder).glob("*.py"):
                    if _module_name(file) == name:
                        return importlib.util.spec_from_file_location(name, file)
        return None


sys.meta_path.append(_UserFileFinder())


def import_file(path: Path) -> ModuleType:
    """Run a user's Python file once. It may import the files beside it."""
    path = path.expanduser().absolute()
    path = RELOCATED.get(path, path)
    name = _module_name(path)
    if name in sys.modules:
        return sys.modules[name]
    if not path.is_file():
        raise UserError(f"There is no Python file {path}.")
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    sys.path.append(str(path.parent))
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        where = f", line {lines[-1]}," if lines else ""
        raise UserError(f"{path}{where} failed to load: {type(error).__name__}: {error}") from error
    return module


def find_function(
    spec: str,
    builtins: Mapping[str, Callable[..., Any]],
    what: str,
    default_name: str,
    accepts: Callable[[object], bool] = callable,
) -> Callable[..., Any]:
    """Resolve a built-in's name, `file.py`, `file.py:function`, `package.module:function` or a Python value."""
    if isinstance(spec, LocalValue):
        return spec.load()
    if spec.startswith(PREFIX):
        raise not_kept(spec, what)
    if spec in builtins:
        return builtins[spec]
    path, name = split_function(spec)
    if path.endswith(".py"):
        module = import_file(Path(path))
    elif ":" in spec:
        path, _, name = spec.partition(":")
        try:
            module = importlib.import_module(path)
        except (ImportError, ValueError, TypeError) as error:
            raise UserError(f"{what}: {path} is neither a .py file nor a module ({error}).") from error
    else:
        raise UserError(
            f"{what}: there is no built-in named {spec!r}. {suggest(spec, builtins)}\n"
            "For your own, write file.py:function."
        )
    name = name or default_name
    if not hasattr(module, name) or not accepts(getattr(module, name)):
        defined = [
            key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
        ]
        raise UserError(f"{what}: {path} has no function {name}. {suggest(name, defined)}")
    return getattr(module, name)


def split_function(spec: str) -> tuple[str, str]:
    path, separator, name = spec.rpartition(".py:")
    return (f"{path}.py", name) if separator else (spec, "")
