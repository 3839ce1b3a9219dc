"""Rows from CSV and TSV files. Every cell stays text."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from archspan.data.rows import ANSWER_COLUMNS
from archspan.data.text import MAX_LINE, lines
from archspan.errors import UserError, some, suggest

QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')


def read_delimited(path: Path, key: str) -> Iterator[tuple[str, dict[str, str | None]]]:
    csv.field_size_limit(MAX_LINE)
    header_line = next((line for line in lines(path) if line.strip(" \t\n,;")), "")
    delimiter, header = _header(path, header_line, key)
    is_unquoted = delimiter == "\t" and '"' not in header_line and _quotes_are_text(path, header)
    reader = csv.reader(
        lines(path, newline=""),
        delimiter=delimiter,
        strict=True,
        quoting=csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
        skipinitialspace=f"{delimiter} " in header_line,
    )
    try:
        records = (cells for cells in reader if any(map(str.strip, cells)))
        next(records, None)
        for cells in records:
            if not _fits(cells, header):
                raise UserError(
                    f"{path}, line {reader.line_num}: {len(cells)} cells under {len(header)} columns. "
                    f"A cell that holds {delimiter!r} needs double quotes around it."
                )
            if cells[0].strip() == header[0] and [cell.strip() for cell in cells] == header:
                raise UserError(f"{path}, line {reader.line_num}: the header appears again. Remove it.")
            pairs = zip(header, cells, strict=False)
            row = {name: cell.replace("\r\n", "\n") or None for name, cell in pairs if name}
            yield f"line {reader.line_num}", row
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}. Check its double quotes.") from None


def _header(path: Path, line: str, key: str) -> tuple[str, list[str]]:
    """The delimiter, and the columns' names."""

    def names(delimiter: str) -> list[str]:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        known = (key, *ANSWER_COLUMNS, "data_source")
        return [name.lower() if name.lower() in known else name for name in map(str.strip, cells)]

    # Spreadsheets in many countries use semicolons. The right delimiter is the one that finds the column.
    candidates = "\t,;|" if ".tsv" in map(str.lower, path.suffixes) else ",;\t|"
    delimiter = max(candidates, key=lambda candidate: (key in names(candidate), len(names(candidate))))
    header = names(delimiter)
    if repeated := {name for name in header if name and header.count(name) > 1}:
        raise UserError(f"{path} has more than one column named {some(repeated)}.")
    if line and key not in header:
        raise UserError(
            f"{path} has no column {key!r} in its first line, which must be the header. {suggest(key, header)}"
        )
    return delimiter, header


def _fits(cells: list[str], header: list[str]) -> bool:
    """Whether there is a cell for each named column, and nothing beyond the last."""
    if len(cells) == len(header):
        return True
    return not any(map(str.strip, cells[len(header) :])) and not any(header[len(cells) :])


def _quotes_are_text(path: Path, header: list[str]) -> bool:
    """Spreadsheets and pandas quote a TSV's cells as in CSV. Scripts and databases only join them with tabs."""
    has_loose_quote = False
    for line in lines(path):
        cells = line.split("\t")
        if not _fits(cells, header) and line.strip():
            return False  # part of a quoted cell
        if '"' in line and not has_loose_quote:
            has_loose_quote = any('"' in cell and not QUOTED_CELL.fullmatch(cell.strip()) for cell in cells)
    if not has_loose_quote:
        return False

    # Every line is a whole row. See whether the file also makes sense with quoted cells.
    reader = csv.reader(lines(path), delimiter="\t", strict=True)
    joined = None  # the first and the last line of the first row that spans several
    has_quoted_tab = False
    start = 1
    try:
        for cells in reader:
            if joined is None and reader.line_num > start:
                joined = (start, reader.line_num)
            if any("\t" in cell for cell in cells):
                has_quoted_tab = True
            start = reader.line_num + 1
    except csv.Error:
        return True
    if joined:
        first_line, last_line = joined
        raise UserError(
            f"{path}, line {first_line}: a cell starts with a double quote that closes on line {last_line}, so "
            "these lines may be one row or several. Put double quotes around the header's names if they are one "
            'row. If they are several, quote such cells as in CSV ("""a" for "a), or use JSON Lines.'
        )
    return not has_quoted_tab
