"""Time zones and times of day, as users write them."""

import difflib
import functools
import re
from datetime import UTC, datetime, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

# The database has these as fixed offsets, which is rarely what is meant.
_WITHOUT_SUMMER_TIME = {"EST": "America/New_York", "MST": "America/Denver", "GMT": "Europe/London"}


def time_zone(name: str) -> tzinfo:
    """From a name such as Europe/Berlin, or an offset such as +02:00."""
    try:
        if name.upper() == "UTC" or re.fullmatch(r"[+-]\d\d(:?\d\d)?", name):
            return datetime.fromisoformat(f"2000-01-01T00:00{name.upper().replace('UTC', 'Z')}").tzinfo or UTC
        return ZoneInfo(name)
    except (ValueError, OSError, ZoneInfoNotFoundError):
        raise ValueError(
            f"{name[:70]!r} is not a known time zone; write one such as Europe/Berlin, UTC or +02:00"
        ) from None


def time_zone_name(text: str) -> str:
    """The proper spelling of a name that means the same on every machine."""
    if re.fullmatch(r"[+-]\d\d(:?\d\d)?", text := text.strip()):
        time_zone(text)
        return text
    names, typed = _names_by_lower_case(), text[:70].lower().replace(" ", "_")
    if place := _WITHOUT_SUMMER_TIME.get(text.upper()):
        raise ValueError(f"{text} has no daylight saving; name a place, such as {place}, or write UTC or an offset")
    if typed in names:
        return names[typed]
    cities = {name.rpartition("/")[2]: name for name in sorted(names, reverse=True) if "/" in name}
    close = difflib.get_close_matches(typed.rpartition("/")[2], cities, n=1, cutoff=0.8)
    fix = f"did you mean {names[cities[close[0]]]}?" if close else "write one such as Europe/Berlin or UTC"
    raise ValueError(f"{text[:70]!r} is not a known time zone; {fix}")


@functools.cache
def _names_by_lower_case() -> dict[str, str]:
    return {name.lower(): name for name in available_timezones() - {"localtime", "Factory"}}


def date_and_time(text: str) -> datetime:
    """It has a time zone only if the text has an offset."""
    try:
        if 1971 <= (parsed := datetime.fromisoformat(text.strip())).year < 2200:
            return parsed
    except ValueError:
        pass
    raise ValueError(
        f"{text[:70]!r} is not a date and time; write one such as '2026-05-04 09:30:00' or 2026-05-04T09:30:00+02:00"
    )


def unix_time(moment: datetime, zone: tzinfo) -> float:
    """`zone` counts only for a time that has none."""
    return moment.replace(tzinfo=moment.tzinfo or zone).timestamp()


def local_time(unix_s: float, zone: tzinfo) -> datetime:
    """A damaged video can give any time, so this stays within the calendar."""
    return datetime.fromtimestamp(min(max(unix_s, 0.0), 1e11), zone)
