"""The file that makes a folder one of our checkpoints: its format version, and a checksum of each file."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypedDict

from archspan.errors import UserError
from archspan.files import checksum

MANIFEST = "archspan.json"
FORMAT = 1


class DamagedCheckpoint(UserError):
    pass


class FileRecord(TypedDict):
    bytes: int
    crc32: int


def is_checkpoint(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def measure(path: Path) -> FileRecord:
    return {"bytes": path.stat().st_size, "crc32": checksum(path)}


def seal(folder: Path, measured: dict[str, FileRecord] | None = None, **contents: object) -> None:
    """Call this last: it records the files as they are now. It reads only those that are not `measured`."""
    files = dict(measured or {})
    names = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
    files |= _measure_all(folder, [name for name in names if name not in files])
    manifest = {"format": FORMAT, **contents, "files": dict(sorted(files.items()))}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise DamagedCheckpoint(f"{path} cannot be read: {error}") from error
    if not isinstance(manifest, dict):
        raise DamagedCheckpoint(f"{path} is not a JSON object.")
    if not isinstance(manifest.get("format"), int) or not isinstance(manifest.get("files"), dict):
        raise DamagedCheckpoint(f"{path} is incomplete.")
    if manifest["format"] > FORMAT:
        raise UserError(
            f"{folder} has checkpoint format {manifest['format']}, and this release reads up to {FORMAT}. "
            "Upgrade Archspan."
        )
    return manifest


def check(folder: Path) -> dict[str, Any]:
    """Read every file, and give the manifest if all are as they were written."""
    manifest = read_manifest(folder)
    files = manifest["files"]
    for name in files:
        if not (folder / name).is_file():
            raise DamagedCheckpoint(f"{folder} is damaged: {name} is missing.")
    for name, found in _measure_all(folder, list(files)).items():
        if found != files[name]:
            raise DamagedCheckpoint(f"{folder} is damaged: {name} is not as it was written.")
    return manifest


def _measure_all(folder: Path, names: list[str]) -> dict[str, FileRecord]:
    with ThreadPoolExecutor() as pool:
        records = pool.map(measure, [folder / name for name in names])
        return dict(zip(names, records, strict=True))
