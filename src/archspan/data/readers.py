"""From an entry of `data.train` or `data.val` to its rows. All local data goes through the same readers."""

import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from archspan.data.folders import DataFile, folder_files, glob_files
from archspan.data.formats import Rows, is_readable, numbered, read_file
from archspan.data.tasks import TASKS
from archspan.errors import UserError, suggest
from archspan.python_values import PREFIX, LocalValue, not_kept
from archspan.types import JsonObject, JsonValue

HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(:[^:]+){0,2}")
IN_MEMORY = "data"  # the data source of rows that are given from Python, and name none
IMAGE_FOLDER_COLUMNS = {"file_name": "image", "file_names": "images"}


@dataclass
class Part:
    """A file, a hub data set or a built-in one."""

    name: str  # for messages
    data_source: str  # for rows that name none
    folder: Path  # where its relative paths start
    rows: Rows


def read_rows(source: str, key: str, default_split: str) -> Rows:
    for part in read_parts(source, key, default_split):
        yield from part.rows


def read_parts(source: str, key: str, default_split: str) -> list[Part]:
    """`key` is a column that the rows must have."""
    if isinstance(source, LocalValue):
        return [Part(str(source), IN_MEMORY, Path.cwd(), numbered(_given_rows(source.value, key)))]
    if source.startswith(PREFIX):
        raise not_kept(source, "data.train" if default_split == "train" else "data.val")
    path = Path(source)
    if source.startswith("builtin:"):
        name = source.removeprefix("builtin:")
        if name not in TASKS:
            raise UserError(f"There is no built-in data set {name}. {suggest(name, TASKS)}")
        return [Part(source, path.stem, path.absolute().parent, numbered(TASKS[name]()))]
    try:
        files = _local_files(source, default_split)
    except OSError as error:
        raise UserError(f"{source} cannot be read: {error}") from None
    if files is not None:
        return [_file_part(file, key) for file in files]
    if not is_readable(path) and HUB_NAME.fullmatch(source):
        return [Part(source, path.stem, path.absolute().parent, numbered(_hub(source, key, default_split)))]
    raise UserError(f"There is no data file {path.absolute()}. Relative paths start at the current folder.")


def _split_source(source: str) -> tuple[str, str | None, str | None]:
    """The parts of `name[[:config]:split]`."""
    name, *rest = source.split(":")
    if not rest:
        return name, None, None
    *config, split = rest
    return name, ":".join(config) or None, split


def _local_files(source: str, default_split: str) -> list[DataFile] | None:
    path = Path(source)
    if path.is_file():
        return [DataFile(path)]
    if path.is_dir():
        return folder_files(path, None, None, default_split)
    name, config, split = _split_source(source)
    if Path(name).is_dir():
        return folder_files(Path(name), config, split, default_split)
    if re.search(r"[*?[]", name):
        if not (files := glob_files(source, default_split)):
            raise UserError(f"No data file matches {path.absolute()}.")
        return files
    return None


def _file_part(file: DataFile, key: str) -> Part:
    origin = file.origin.absolute()
    rows = read_file(file.path, key)
    if origin.stem == "metadata":
        rows = _with_image_columns(rows)
    data_source = origin.name if file.saved_in else origin.stem
    return Part(str(file.path), data_source, origin.parent, rows)


def _with_image_columns(rows: Rows) -> Rows:
    """In the hub's layout for a folder of images, a metadata file names each row's."""
    for place, row in rows:
        for given, column in IMAGE_FOLDER_COLUMNS.items():
            if isinstance(row, dict) and column not in row and _names_images(row.get(given)):
                row[column] = row.pop(given)
        yield place, row


def _names_images(value: object) -> bool:
    names = value if isinstance(value, list) else [value]
    return all(re.search(r"(?i)\.(png|jpe?g|webp|gif|bmp|tiff?|avif)$", str(name)) for name in names)


def _hub(source: str, key: str, default_split: str) -> Iterator[JsonObject]:
    import datasets

    name, config, split = _split_source(source)
    try:
        data = datasets.load_dataset(name, config, split=split or default_split)
    except Exception as error:  # datasets raises many kinds
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{source} is not a file here, and did not load as a data set: {reason}") from None
    yield from _given_rows(data, key)


def _given_rows(data: Iterable[JsonValue], key: str) -> Iterator[JsonValue]:
    datasets = sys.modules.get("datasets")  # whoever has a Dataset has imported it
    # Another format would drop a Dataset's transform.
    if datasets is None or not isinstance(data, datasets.Dataset) or data.format["type"] == "custom":
        yield from data
        return
    from archspan.data.arrow import arrow_rows

    for table in data.with_format("arrow").iter(256):  # as Arrow, images stay encoded
        yield from arrow_rows(table.to_batches(), key)
