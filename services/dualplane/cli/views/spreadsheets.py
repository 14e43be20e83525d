"""CSV that a spreadsheet reads as it was meant."""

import calendar
import csv
import re
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime

_MONTHS = "|".join([*calendar.month_name[1:], *calendar.month_abbr[1:], "sept"])
# What a spreadsheet would take for a formula, a number, a truth value or a date.
_NOT_TAKEN_AS_TEXT = re.compile(
    rf"\W.*|\d[\d.e-]*|true|false|(?=.*\d)[\d.-]*({_MONTHS})[\d.-]*", re.IGNORECASE | re.DOTALL
)


def as_text(cell: str) -> str:
    return f"'{cell}" if _NOT_TAKEN_AS_TEXT.fullmatch(cell) else cell


def print_csv(rows: Iterable[Sequence[object]]) -> None:
    """None is an empty cell, and every string stays text."""
    csv.writer(sys.stdout, lineterminator="\n").writerows(map(_cell, row) for row in rows)
    sys.stdout.flush()


def _cell(value: object) -> object:
    match value:
        case str():
            return as_text(" ".join(value.splitlines()))
        case bool():
            return str(value).lower()
        case float():
            return f"{value:.6f}".rstrip("0").rstrip(".")
        case datetime():
            return value.isoformat(timespec="milliseconds" if value.microsecond else "seconds")
    return value
