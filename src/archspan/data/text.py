"""Opens a data file, compressed or not."""

import bz2
import gzip
import io
import lzma
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from archspan.errors import UserError

MAX_LINE = 64 << 20


def _open_with_arrow(codec: str, path: Path) -> BinaryIO:
    import pyarrow

    return pyarrow.input_stream(path, compression=codec)


DECOMPRESSORS: dict[str, Callable[[Path], BinaryIO | io.BufferedIOBase]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": partial(_open_with_arrow, "zstd"),
    ".lz4": partial(_open_with_arrow, "lz4"),
}


def uncompressed_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path


def open_bytes(path: Path) -> BinaryIO:
    decompress = DECOMPRESSORS.get(path.suffix.lower())
    if decompress is None:
        return path.open("rb")
    return cast(BinaryIO, decompress(path))


def open_text(path: Path, newline: str | None = None) -> TextIO:
    return io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig", newline=newline)


def refuse_nul(text: str) -> None:
    if "\0" in text:
        raise UnicodeDecodeError("utf-8", b"", 0, 1, "it has NUL bytes, as UTF-16 does")


def lines(path: Path, newline: str | None = None) -> Iterator[str]:
    with open_text(path, newline) as file:
        while line := file.readline(MAX_LINE):
            if len(line) == MAX_LINE:
                raise UserError(f"{path} has a line of more than {MAX_LINE >> 20} Mi characters, the limit.")
            refuse_nul(line)
            yield line
