"""The rows of one file, one at a time, with every value as it was written."""

import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from archspan.data.delimited import read_delimited
from archspan.data.text import DECOMPRESSORS, lines, open_bytes, open_text, refuse_nul, uncompressed_name
from archspan.errors import UserError, some
from archspan.types import JsonObject, JsonValue

Rows = Iterator[tuple[str, JsonValue]]  # where each row is, in the file's own terms, and the row

MAX_JSON_CHARACTERS = 256 << 20


def is_readable(path: Path) -> bool:
    return uncompressed_name(path).suffix.lower() in READERS


def read_file(path: Path, key: str) -> Rows:
    """`key` is a column that the rows must have."""
    if not is_readable(path):
        raise UserError(
            f"{path} is not in a format that can be read. Use one of {some(READERS, 10)}, "
            f"which may be compressed as {some(DECOMPRESSORS, 10)}."
        )
    try:
        yield from READERS[uncompressed_name(path).suffix.lower()](path, key)
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error.reason}). Save it again as UTF-8.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"{path} cannot be read: {error}") from None


def numbered(rows: Iterable[JsonValue]) -> Rows:
    return ((f"row {number}", row) for number, row in enumerate(rows))


def _no_repeats(pairs: list[tuple[str, JsonValue]]) -> JsonObject:
    values = dict(pairs)
    if len(values) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"the key {max(values, key=names.count)!r} appears twice")
    return values


DECODER = json.JSONDecoder(object_pairs_hook=_no_repeats)


def _parse_json(text: str, path: Path, line: int | None = None) -> JsonValue:
    try:
        return DECODER.decode(text)
    except json.JSONDecodeError as error:
        place = f"line {line or error.lineno}, column {error.colno}"
        hint = ""
        if error.msg == "Extra data" and not line:
            hint = " Give one list of objects, or one object on each line."
        found = text[error.pos : error.pos + 20].rstrip("\n")
        at = repr(found) if found else "the end"
        raise UserError(f"{path}, {place}: not valid JSON ({error.msg}) at {at}.{hint}") from None
    except (ValueError, RecursionError) as error:
        reason = "it nests too deeply" if isinstance(error, RecursionError) else error
        where = f"{path}, line {line}" if line else path
        raise UserError(f"{where}: {reason}.") from None


def _starts_with_list(path: Path) -> bool:
    """It reads no whole line, since a list may be on one, however long."""
    with open_text(path) as file:
        while (character := file.read(1)).isspace():
            pass
    return character == "["


def _json_lines(path: Path, key: str) -> Rows:
    if _starts_with_list(path):
        yield from _json_document(path)
        return
    for number, line in enumerate(lines(path), start=1):
        if not line.isspace():
            yield f"line {number}", _parse_json(line, path, number)


def _json(path: Path, key: str) -> Rows:
    if not _starts_with_list(path):
        first = next((line.strip() for line in lines(path) if line.strip()), "{}")
        if first.startswith("{") and first.endswith("}"):  # `datasets` writes JSON Lines under this name
            return _json_lines(path, key)
    return _json_document(path)


def _json_document(path: Path) -> Rows:
    with open_text(path) as file:
        text = file.read(MAX_JSON_CHARACTERS + 1)
    if len(text) > MAX_JSON_CHARACTERS:
        raise UserError(
            f"{path} is over {MAX_JSON_CHARACTERS >> 20} MiB, the limit for one JSON list. Use JSON Lines."
        )
    refuse_nul(text)
    rows = _parse_json(text, path)
    del text
    yield from numbered(rows if isinstance(rows, list) else [rows])


def _seekable(path: Path) -> Path | io.BytesIO:
    if uncompressed_name(path) == path:
        return path
    with open_bytes(path) as file:
        return io.BytesIO(file.read())


def _parquet(path: Path, key: str) -> Rows:
    import pyarrow.parquet

    from archspan.data.arrow import arrow_rows

    try:
        batches = pyarrow.parquet.ParquetFile(_seekable(path)).iter_batches(batch_size=256)
        yield from numbered(arrow_rows(batches, key))
    except (pyarrow.ArrowException, UserError) as error:
        raise UserError(f"{path} cannot be read as Parquet: {error}") from None


def _arrow(path: Path, key: str) -> Rows:
    """Arrow's stream format, which `datasets` writes."""
    import pyarrow.ipc

    from archspan.data.arrow import arrow_rows

    try:
        with open_bytes(path) as file:
            yield from numbered(arrow_rows(pyarrow.ipc.open_stream(file), key))
    except (pyarrow.ArrowException, UserError) as error:
        raise UserError(f"{path} cannot be read as an Arrow stream: {error}") from None


READERS: dict[str, Callable[[Path, str], Rows]] = {
    ".parquet": _parquet,
    ".arrow": _arrow,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": read_delimited,
    ".tsv": read_delimited,
}
