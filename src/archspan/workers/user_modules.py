"""Finds the Python modules and packages beside a user's file, however much else its folder holds."""

import ast
import os
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

# Limits on the search for modules that no import statement names.
MAX_ENTRIES = 5_000
MAX_BYTES = 4 * 2**20


def is_readable(path: Path) -> bool:
    """`is_file` alone raises in a folder that we may not enter."""
    return os.access(path, os.R_OK) and path.is_file()


def imported_modules(files: Iterable[Path], folder: Path) -> dict[Path, bytes]:
    """These files, and the modules in `folder` that they import, directly or not. No folder is listed."""
    found: dict[Path, bytes] = {}
    waiting = deque(files)
    while waiting:
        path = waiting.popleft()
        if path in found:
            continue
        found[path] = path.read_bytes()
        package = path.parent.relative_to(folder).parts
        for name in _imports(found[path], package):
            waiting.extend(_files_of(name, folder))
    return found


def _imports(source: bytes, package: tuple[str, ...]) -> Iterator[list[str]]:
    """The dotted names that may be modules, as their parts. `package` is the one that the source is in."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError):  # whoever imports it reports that
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield alias.name.split(".")
        elif isinstance(node, ast.ImportFrom):
            module = node.module.split(".") if node.module else []
            if node.level:
                module = [*package[: len(package) - node.level + 1], *module]
            for alias in node.names:
                yield [*module, alias.name]


def _files_of(name: list[str], folder: Path) -> Iterator[Path]:
    """Those that importing the name runs."""
    for part in name:
        for candidate in (folder / f"{part}.py", folder / part / "__init__.py"):
            if is_readable(candidate):
                yield candidate
        folder /= part


def nearby_modules(folder: Path) -> dict[Path, bytes]:
    """The modules and regular packages in a folder, for imports by a computed name. The shallowest come first."""
    found: dict[Path, bytes] = {}
    room = MAX_BYTES
    for path in islice(_package_entries(folder), MAX_ENTRIES):
        is_module = path.suffix == ".py" and path.stem.isidentifier()
        if is_module and is_readable(path) and path.stat().st_size <= room:
            found[path] = path.read_bytes()
            room -= len(found[path])
    return found


def _package_entries(folder: Path) -> Iterator[Path]:
    """A virtual environment, a run folder or a data set has no `__init__.py`, so none is entered."""
    waiting = deque([folder])
    while waiting:
        package = waiting.popleft()
        if not os.access(package, os.R_OK):
            continue
        with os.scandir(package) as entries:
            for entry in entries:
                path = Path(entry.path)
                yield path
                if entry.name.isidentifier() and is_readable(path / "__init__.py"):
                    waiting.append(path)
