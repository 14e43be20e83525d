"""Finds the table in a CSV file, as spreadsheets save one."""

import csv
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from dualplane.schemas.errors import LineError
from dualplane.schemas.text_files import read_lines

_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 100
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_table(data: bytes, is_heading: Callable[[str], bool]) -> tuple[Row, list[Row]] | None:
    """The header, which is the first row with two headings, and the rows below it that are not empty."""
    if data.startswith(_WORKBOOKS):
        raise LineError(1, "this is a workbook; save it as CSV")
    lines = read_lines(data)
    if (found := _find_header(lines, is_heading)) is None:
        return None
    start, delimiter = found
    header, *rows = _filled(_rows(lines, start, delimiter))
    _check_widths(header, rows, delimiter)
    return header, [row for row in rows if row.cells != header.cells]


def stream_table(lines: list[str], is_heading: Callable[[str], bool]) -> tuple[Row, Iterator[Row]] | None:
    """As `read_table`, for one too long to hold as cells. The caller checks the rows' widths."""
    if (found := _find_header(lines, is_heading)) is None:
        return None
    rows = _filled(_rows(lines, *found))
    header = next(rows)
    return header, (row for row in rows if row.cells != header.cells)


def stream_rows(lines: list[str]) -> Iterator[Row]:
    """The rows of a table without a header."""
    sample = "".join(lines[:_MAX_TITLE_LINES])
    start = int(sample.lower().startswith(("sep=", '"sep=')))
    return _filled(_rows(lines, start, max(_DELIMITERS, key=sample.count))) if lines[start:] else iter(())


def _find_header(lines: list[str], is_heading: Callable[[str], bool]) -> tuple[int, str] | None:
    """Its index in `lines`, and its delimiter."""
    declared = re.match(r'"?sep=(.)', lines[0], re.IGNORECASE) if lines else None
    for start in range(min(len(lines), _MAX_TITLE_LINES)):
        counts = {
            delimiter: sum(map(is_heading, _first_row(lines[start : start + _MAX_TITLE_LINES], delimiter)))
            for delimiter in (declared[1].replace('"', ",") if declared else _DELIMITERS)
        }
        delimiter = max(counts, key=counts.__getitem__)
        if counts[delimiter] >= 2:
            return start, delimiter
    return None


def _filled(rows: Iterator[Row]) -> Iterator[Row]:
    return (row for row in rows if any(map(str.strip, row.cells)) and not _is_comment(row))


def _first_row(lines: list[str], delimiter: str) -> list[str]:
    if lines[0].count('"') % 2 and delimiter not in lines[0]:  # A title's stray quote would swallow the header.
        return []
    try:
        return next(csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True), [])
    except (csv.Error, ValueError):
        return []


def _rows(lines: list[str], start: int, delimiter: str) -> Iterator[Row]:
    # Otherwise a leading space is kept, since it may be part of a password.
    is_spaced = f"{delimiter} " in lines[start]
    source = (re.sub(r'" +$', '"', line) + "\n" for line in lines[start:])
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    line = start + 1
    try:
        for cells in reader:
            yield Row(line, cells)
            line = start + reader.line_num + 1
    except csv.Error:
        raise LineError(line, 'a quote is not closed, or text follows it; write a quote inside quotes as ""') from None


def _is_comment(row: Row) -> bool:
    return row.cells[0].startswith(("# ", "```")) and not any(cell.strip() for cell in row.cells[1:])


def _check_widths(header: Row, rows: list[Row], delimiter: str) -> None:
    """A stray delimiter shifts every later cell. Only an empty one at the end of every row is harmless."""
    width = len(header.cells)
    all_alike = len({len(row.cells) for row in rows}) == 1
    for row in rows:
        if len(row.cells) > width and (not all_alike or any(cell.strip() for cell in row.cells[width:])):
            raise LineError(
                row.line,
                f"this row has {len(row.cells)} cells and the header {width}; "
                f"put a value that contains {delimiter!r} in double quotes",
            )
