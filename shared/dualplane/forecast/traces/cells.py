"""Numbers and times, as traces write them."""

import re
from datetime import UTC, datetime

from dualplane.schemas.errors import LineError

MAX_NUMBER = 1e11
"""Past any time in seconds, and short of today's date in milliseconds."""

_MISSING = frozenset({"", "none", "null", "nan", "na", "n/a"})
_DECIMAL_COMMA = re.compile(r"\d+,(\d{1,2}|\d{4,})|(0|\d{4,}),\d{3}")
"""Not "1,234", which may be a thousand."""
_SHOWN_CHARACTERS = 40


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def number(cell: str, column: str, line: int) -> float | None:
    """None if the cell is empty."""
    try:
        value = float(cell)
    except ValueError:
        value = float(cell.replace(",", ".")) if _DECIMAL_COMMA.fullmatch(cell.strip()) else -1.0
    if 0 <= value <= MAX_NUMBER:
        return value
    if is_missing(cell):
        return None
    raise LineError(line, f"{column} is {_shown(cell)}; write a number from 0 to {MAX_NUMBER:.0e}, such as 12 or 0.5")


def moment(cell: str, column: str, line: int) -> float | None:
    """Seconds since 1970, or None if the cell is empty. A time without a zone is taken as UTC."""
    if is_missing(cell):
        return None
    try:
        time = datetime.fromisoformat(cell.strip())
        return (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()
    except ValueError:
        raise LineError(line, f"{column} is {_shown(cell)}; write a time as 2020-09-01 08:00:00") from None


def required(value: float | None, column: str, line: int) -> float:
    if value is None:
        raise LineError(line, f"{column} is empty; fill it in or remove this job")
    return value


def _shown(cell: str) -> str:
    return repr(cell if len(cell) <= _SHOWN_CHARACTERS else f"{cell[:_SHOWN_CHARACTERS]}...")
