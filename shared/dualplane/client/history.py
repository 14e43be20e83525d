"""What the history's calls take, and how that becomes a query string."""

from collections.abc import Iterable
from datetime import UTC, date, datetime, timedelta
from typing import Literal, TypeAlias

from dualplane.schemas.errors import InvalidInput

BEHIND = "the history is catching up, so the latest may be missing; ask again in a moment"

When: TypeAlias = datetime | date | timedelta | float | str | None
Names: TypeAlias = str | Iterable[str] | None
Order = Literal["newest", "oldest"]


def history_query(stream: str | None, since: When, until: When, **more: Names | int) -> dict[str, str | list[str]]:
    """None stands for "not given"."""
    query: dict[str, str | list[str]] = {}
    for name, value in {"stream": stream, "since": _time_text(since), "until": _time_text(until), **more}.items():
        if isinstance(value, str | int):
            query[name] = str(value)
        elif value is not None:
            query[name] = list(value)
            if not query[name]:  # Left out, it would let everything through.
                raise InvalidInput(f"{name} is an empty list; give at least one, or None for all")
    return query


def _time_text(when: When) -> str | None:
    """The gateway reads it, since only that knows the site's time zone."""
    if isinstance(when, datetime) and when.utcoffset() is not None:
        return when.astimezone(UTC).isoformat()
    if isinstance(when, date):
        return when.isoformat()
    if isinstance(when, timedelta):
        return f"{when.total_seconds():f}s"
    return None if when is None else str(when)
