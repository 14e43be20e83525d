"""Finds the table in a CSV file, as spreadsheets save one."""

import csv
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from dualplane.schemas.errors import LineError
from dualplane.schemas.text_files import read_lines

_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 100
_SNIFFED_CHARACTERS = 2000
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


class Row(NamedTuple):
    """A row's cells, and the line on which it starts."""

    line: int
    cells: list[str]


def read_table(data: bytes, is_heading: Callable[[str], bool]) -> tuple[Row, list[Row]] | None:
    """The header, which is the first row with two headings, and the rows below it that are not empty."""
    if data.startswith(_WORKBOOKS):
        raise LineError(1, "this is a workbook; save it as CSV")
    if (table := stream_table(read_lines(data), is_heading)) is None:
        return None
    header, rows = table[0], list(table[1])
    # A stray delimiter shifts every later cell. Only an empty one at the end of every row is harmless.
    width, all_alike = len(header.cells), len({len(row.cells) for row in rows}) == 1
    for row in rows:
        if len(row.cells) > width and (not all_alike or any(cell.strip() for cell in row.cells[width:])):
            raise wrong_width(row, width)
    return header, rows


def stream_table(lines: list[str], is_heading: Callable[[str], bool]) -> tuple[Row, Iterator[Row]] | None:
    """As `read_table`, for one too long to hold as cells. The caller checks the rows' widths."""
    for start, line in enumerate(lines[:_MAX_TITLE_LINES]):
        delimiter = _declared_delimiter(lines) or _sniff(line)
        if sum(map(is_heading, _first_row(lines[start : start + _MAX_TITLE_LINES], delimiter))) >= 2:
            header = next(rows := _rows(lines, start, delimiter))
            return header, (row for row in rows if row.cells != header.cells)
    return None


def stream_rows(lines: list[str]) -> Iterator[Row]:
    """The rows of a table without a header."""
    declared = _declared_delimiter(lines)
    return _rows(lines, int(bool(declared)), declared or _sniff("".join(lines[:_MAX_TITLE_LINES])))


def _declared_delimiter(lines: list[str]) -> str | None:
    """Excel reads it from a first line such as `sep=;`."""
    declared = re.match(r'"?sep=(.)', lines[0], re.IGNORECASE) if lines else None
    return declared[1].replace('"', ",") if declared else None


def _sniff(line: str) -> str:
    sniffer = csv.Sniffer()
    sniffer.preferred = []  # Or a comma in one cell would win over the semicolons between them.
    try:
        return sniffer.sniff(line[:_SNIFFED_CHARACTERS], _DELIMITERS).delimiter
    except csv.Error:  # It has one column.
        return ","


def _first_row(lines: list[str], delimiter: str) -> list[str]:
    if lines[0].count('"') % 2 and delimiter not in lines[0]:  # A title's stray quote would swallow the header.
        return []
    try:
        return next(csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True), [])
    except (csv.Error, ValueError):
        return []


def _rows(lines: list[str], start: int, delimiter: str) -> Iterator[Row]:
    """Those that are neither empty nor a comment."""
    # Otherwise a leading space is kept, since it may be part of a password.
    is_spaced = f"{delimiter} " in "".join(lines[start : start + 1])
    source = (re.sub(r'" +$', '"', line) + "\n" for line in lines[start:])
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    line = start + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and not _is_comment(cells):
                yield Row(line, cells)
            line = start + reader.line_num + 1
    except csv.Error:
        raise LineError(line, 'a quote is not closed, or text follows it; write a quote inside quotes as ""') from None


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith(("# ", "```")) and not any(map(str.strip, cells[1:]))


def wrong_width(row: Row, width: int) -> LineError:
    fix = "write one for each column, and put a value that contains the separator in double quotes"
    return LineError(row.line, f"this row has {len(row.cells)} cells, not {width}; {fix}")
