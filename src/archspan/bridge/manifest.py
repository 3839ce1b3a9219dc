"""The file that makes a folder one of our checkpoints: its format version, and a checksum of each file."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from archspan.bridge.folder import read_json
from archspan.errors import UserError
from archspan.files import checksum

MANIFEST = "archspan.json"
FORMAT = 1


class DamagedCheckpoint(UserError):
    pass


def is_checkpoint(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def seal(folder: Path, **contents: Any) -> None:
    """Call this last: it records the files as they are now."""
    names = sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    manifest = {"format": FORMAT, **contents, "files": dict(zip(names, _measure(folder, names), strict=True))}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = read_json(folder / MANIFEST)
    except UserError as error:
        raise DamagedCheckpoint(str(error)) from error
    if not isinstance(manifest.get("format"), int) or not isinstance(manifest.get("files"), dict):
        raise DamagedCheckpoint(f"{folder / MANIFEST} is incomplete.")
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
    for name, found in zip(files, _measure(folder, list(files)), strict=True):
        if found != files[name]:
            state = "is missing" if found is None else "is not as it was written"
            raise DamagedCheckpoint(f"{folder} is damaged: {name} {state}.")
    return manifest


def _measure(folder: Path, names: list[str]) -> list[dict[str, int] | None]:
    def measure(name: str) -> dict[str, int] | None:
        path = folder / name
        return {"bytes": path.stat().st_size, "crc32": checksum(path)} if path.is_file() else None

    with ThreadPoolExecutor() as pool:
        return list(pool.map(measure, names))
