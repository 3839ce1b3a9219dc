"""Rows from files and hub data sets, one at a time, with every value as it was written."""

import csv
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from archspan.data.rows import ANSWER_COLUMNS
from archspan.data.tasks import TASKS
from archspan.errors import UserError, some, suggest

Rows = Iterator[tuple[str, Any]]  # where each row is, in the file's own terms, and the row

MAX_LINE = 64 << 20
MAX_JSON_BYTES = 256 << 20
HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(:[^:]+){0,2}")


def read_rows(source: str, key: str, default_split: str) -> Rows:
    """`key` is a column that the rows must have."""
    path = Path(source)
    if source.startswith("builtin:"):
        name = source.removeprefix("builtin:")
        if name not in TASKS:
            raise UserError(f"There is no built-in data set {name}. {suggest(name, TASKS)}")
        return _numbered(TASKS[name]())
    reader = READERS.get(path.suffix.lower())
    if path.is_file() and reader is None:
        raise UserError(f"{path} is not in a format that can be read. Use one of {some(READERS, 10)}.")
    if path.is_file() and reader is not None:
        return _guarded(reader(path, key), path)
    if Path(source.partition(":")[0]).is_dir() or (reader is None and HUB_NAME.fullmatch(source)):
        return _numbered(_hub(source, default_split))
    raise UserError(f"There is no data file {path.absolute()}. Relative paths start at the current folder.")


def _numbered(rows: Any) -> Rows:
    return ((f"row {number}", row) for number, row in enumerate(rows))


def _guarded(rows: Rows, path: Path) -> Rows:
    try:
        yield from rows
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error.reason}). Save it again as UTF-8.") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error}") from None


def _lines(path: Path, newline: str | None = None) -> Iterator[str]:
    with path.open(encoding="utf-8-sig", newline=newline) as file:
        while line := file.readline(MAX_LINE):
            if len(line) == MAX_LINE:
                raise UserError(f"{path} has a line of more than {MAX_LINE >> 20} Mi characters, the limit.")
            if "\0" in line:
                raise UnicodeDecodeError("utf-8", b"", 0, 1, "it has NUL bytes, as UTF-16 does")
            yield line


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"the key {max(values, key=names.count)!r} appears twice")
    return values


def _parse_json(text: str, path: Path, line: int | None = None) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_no_repeats)
    except json.JSONDecodeError as error:
        place = f"line {line or error.lineno}, column {error.colno}"
        hint = (
            " A file with one object on each line should end in .jsonl."
            if error.msg == "Extra data" and not line
            else ""
        )
        raise UserError(f"{path}, {place}: not valid JSON ({error.msg}).{hint}") from None
    except (ValueError, RecursionError) as error:
        reason = "it nests too deeply" if isinstance(error, RecursionError) else error
        raise UserError(f"{path}{f', line {line}' if line else ''}: {reason}.") from None


def _json_lines(path: Path, key: str) -> Rows:
    for number, line in enumerate(_lines(path), start=1):
        if line.strip():
            yield f"line {number}", _parse_json(line, path, number)


def _json(path: Path, key: str) -> Rows:
    first = next((line.strip() for line in _lines(path) if line.strip()), "{}")
    if first.startswith("{") and first.endswith("}"):  # `datasets` writes JSON Lines under this name
        yield from _json_lines(path, key)
        return
    if path.stat().st_size > MAX_JSON_BYTES:
        raise UserError(
            f"{path} is over {MAX_JSON_BYTES >> 20} MiB, the limit for one JSON list. Use JSON Lines."
        )
    rows = _parse_json(path.read_text(encoding="utf-8-sig"), path)
    yield from _numbered(rows if isinstance(rows, list) else [rows])


def _csv(path: Path, key: str) -> Rows:
    csv.field_size_limit(MAX_LINE)
    header_line = next((line for line in _lines(path) if line.strip(" \t\n,;")), "")

    def names(delimiter: str) -> list[str]:
        given = (
            name.strip()
            for name in next(csv.reader([header_line], delimiter=delimiter, skipinitialspace=True), [])
        )
        return [
            name.lower() if name.lower() in (key, *ANSWER_COLUMNS, "data_source") else name for name in given
        ]

    # Spreadsheets in many countries use semicolons. The right delimiter is the one that finds the column.
    delimiter = max(",;\t|", key=lambda candidate: (key in names(candidate), len(names(candidate))))
    header = names(delimiter)
    if repeated := {name for name in header if name and header.count(name) > 1}:
        raise UserError(f"{path} has more than one column named {some(repeated)}.")
    if header_line and key not in header:
        raise UserError(
            f"{path} has no column {key!r} in its first line, which must be the header. {suggest(key, header)}"
        )
    reader = csv.reader(
        _lines(path, newline=""),
        delimiter=delimiter,
        strict=True,
        skipinitialspace=f"{delimiter} " in header_line,
    )
    try:
        records = (cells for cells in reader if any(cell.strip() for cell in cells))
        next(records, None)
        for cells in records:
            extra = any(cell.strip() for cell in cells[len(header) :])
            if extra or any(header[len(cells) :]):
                raise UserError(
                    f"{path}, line {reader.line_num}: {len(cells)} cells under {len(header)} columns. "
                    f"A cell that holds {delimiter!r} needs double quotes around it."
                )
            if [cell.strip() for cell in cells] == header:
                raise UserError(f"{path}, line {reader.line_num}: the header appears again. Remove it.")
            pairs = zip(header, cells, strict=False)
            yield (
                f"line {reader.line_num}",
                {name: cell.replace("\r\n", "\n") or None for name, cell in pairs if name},
            )
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}. Check its double quotes.") from None


def _parquet(path: Path, key: str) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=256)
        yield from _numbered(row for batch in batches for row in batch.to_pylist())
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} cannot be read as Parquet: {error}") from None


def _hub(source: str, default_split: str) -> Iterator[dict[str, Any]]:
    import datasets

    name, *rest = source.split(":")
    try:
        data = datasets.load_dataset(name, *rest[:-1], split=rest[-1] if rest else default_split)
    except Exception as error:  # datasets raises many kinds
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{source} is not a file here, and did not load as a data set: {reason}") from None
    for batch in data.with_format("arrow").iter(256):  # as Arrow, images stay encoded
        yield from batch.to_pylist()


READERS = {
    ".parquet": _parquet,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": _csv,
    ".tsv": _csv,
}
