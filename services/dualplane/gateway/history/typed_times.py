"""One time or day, as people type it. Pure."""

import calendar
import re
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, timezone, tzinfo

from dualplane.schemas.api.history import END_OF_TIME
from dualplane.schemas.units import DAY_S

_FORMS = "write one such as 03:10, yesterday, 2026-05-04, '2026-05-04 03:10', 2026-05-04T03:10+02:00 or 2h"
_MAX_CHARACTERS = 80
_LEAST_UNIX_S = 1e8
_LEAST_UNIX_MS = 1e11
_MONTHS = [name.lower() for name in calendar.month_name[1:]]
_WEEKDAYS = [name.lower() for name in calendar.day_name]
_UNITS = {"s|secs?|seconds?": 1, "m|mins?|minutes?": 60, "h|hrs?|hours?": 3600, "d|days?": DAY_S, "w|weeks?": 7 * DAY_S}
_AGE_PART = rf"(\d+(?:\.\d+)?) ?({'|'.join(_UNITS)})(?![a-z]) ?"
_CLOCK = re.compile(
    r"(?:^|(?<=\d)t|,? (?:at )?)(?P<hour>\d\d?)(?=:| ?[ap]\.?m)"
    r"(?::(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?)? ?(?P<half>[ap]\.?m\.?)?"
    # In a URL, a plus that was not escaped arrives as a space.
    r"(?P<zone> ?(?:z|utc|gmt)| ?(?:utc|gmt)?(?P<sign>[-+ ])(?P<hours>\d\d?)(?::?(?P<minutes>[0-5]\d))?)?$"
)


@dataclass(frozen=True)
class Moment:
    """A Unix time, or an age."""

    unix_s: float
    is_age: bool = False


@dataclass(frozen=True)
class Days:
    """A whole day or month."""

    first: date
    last: date


@dataclass(frozen=True)
class ClockTime:
    """What a clock showed."""

    day: date | None
    after_midnight: timedelta
    zone: tzinfo | None
    precision_s: float


TypedTime = Moment | Days | ClockTime


def read_time(text: str, now: float, zone: tzinfo) -> TypedTime:
    """Raises a `ValueError` that says how to write it."""
    shown = repr(text[:_MAX_CHARACTERS])
    try:
        if len(text) <= _MAX_CHARACTERS and (found := _read(_tidied(text), now, zone)):
            return found
    except ValueError as error:
        raise ValueError(f"{shown} {error}") from None
    raise ValueError(f"{shown} is not a time; {_FORMS}")


def _tidied(text: str) -> str:
    words = " ".join(text.lower().replace("\N{MINUS SIGN}", "-").split()).strip("'\"")
    return re.sub(r"^(\d{8}t\d\d)(\d\d)(\d\d)?", lambda basic: ":".join(filter(None, basic.groups())), words)


def _read(words: str, now: float, zone: tzinfo) -> TypedTime | None:
    today = datetime.fromtimestamp(now, zone).date()
    if words == "now":
        return Moment(now, is_age=True)
    if re.fullmatch(rf"-?(?:{_AGE_PART})+(?:ago)?", words):
        return Moment(max(now - sum(_seconds(*part) for part in re.findall(_AGE_PART, words)), 0.0), is_age=True)
    if clock := _CLOCK.search(words):
        day = _day(words[: clock.start()], today) if clock.start() else None
        return None if clock.start() and not day else _clock_time(clock, day)
    if month := re.fullmatch(r"(\d{4})-(\d\d)", words):
        first = _date(int(month[1]), int(month[2]), 1)
        return Days(first, (first + timedelta(31)).replace(day=1) - timedelta(1))
    if day := _day(words, today):
        return Days(day, day)
    return _unix_time(float(words)) if re.fullmatch(r"\d+(\.\d+)?", words) else None


def _seconds(number: str, unit: str) -> float:
    return float(number) * next(seconds for names, seconds in _UNITS.items() if re.fullmatch(names, unit))


def _unix_time(number: float) -> Moment | None:
    """A small number is more likely a year, an hour or an age without its unit. JavaScript counts milliseconds."""
    unix_s = number / 1000 if number >= _LEAST_UNIX_MS else number
    return Moment(unix_s) if unix_s == 0 or _LEAST_UNIX_S <= unix_s <= END_OF_TIME else None


def _clock_time(clock: re.Match[str], day: date | None) -> ClockTime:
    hour, minute = int(clock["hour"]), int(clock["minute"] or 0)
    second = float((clock["second"] or "0").replace(",", "."))
    if clock["half"]:
        hour = hour % 12 + (12 if clock["half"][0] == "p" else 0) if 1 <= hour <= 12 else 25
    after_midnight = timedelta(hours=hour, minutes=minute, seconds=second)
    offset = timedelta(hours=int(clock["hours"] or 0), minutes=int(clock["minutes"] or 0))
    if minute >= 60 or second >= 60 or after_midnight > timedelta(1) or offset > timedelta(hours=14):
        raise ValueError("has a time that no clock shows; write one such as 03:10, 15:10:30 or 03:10+02:00")
    zone = timezone(-offset if clock["sign"] == "-" else offset) if clock["zone"] else None
    return ClockTime(day, after_midnight, zone, 1.0 if clock["second"] else 60.0)


def _day(words: str, today: date) -> date | None:
    if words in ("today", "yesterday"):
        return today - timedelta(words == "yesterday")
    if (weekday := _position(words, _WEEKDAYS)) is not None:
        return today - timedelta((today.weekday() - weekday) % 7)
    if parts := re.fullmatch(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)", words) or re.fullmatch(r"(\d{4})(\d\d)(\d\d)", words):
        return _date(*map(int, parts.groups()))
    if parts := re.fullmatch(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4})", words):
        return _year_last(int(parts[1]), int(parts[3]), int(parts[4]), is_dotted=parts[2] == ".")
    return _with_month_name(words, today)


def _year_last(first: int, second: int, year: int, *, is_dotted: bool) -> date:
    """Only with dots does the day come first in every country."""
    if is_dotted or first > 12 or first == second:
        return _date(year, second, first)
    if second > 12:
        return _date(year, first, second)
    raise ValueError(f"could be two days; write {_date(year, second, first)} or {_date(year, first, second)}")


def _with_month_name(words: str, today: date) -> date | None:
    """`4 May 2026`, `May 4, 2026` or `Mon, 04-May-2026`. Without a year, it is the latest such day."""
    parts = re.findall(r"[^ ,./-]+", re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", words))
    if parts and _position(parts[0], _WEEKDAYS) is not None:
        del parts[0]
    found = re.fullmatch(r"(?:(\d\d?) ([a-z]+)|([a-z]+) (\d\d?))(?: (\d{4}))?", " ".join(parts))
    if not found or (index := _position(found[2] or found[3], _MONTHS)) is None:
        return None
    month, day = index + 1, int(found[1] or found[4])
    return _date(int(found[5] or today.year - ((month, day) > (today.month, today.day))), month, day)


def _position(word: str, names: list[str]) -> int | None:
    return next((index for index, name in enumerate(names) if len(word) >= 3 and name.startswith(word)), None)


def _date(year: int, month: int, day: int) -> date:
    try:
        if 1970 <= year < 2200:
            return date(year, month, day)
    except ValueError:
        pass
    raise ValueError("is no day from 1970 to 2199; write YEAR-MONTH-DAY, such as 2026-05-04")


def midnight(day: date) -> datetime:
    return datetime.combine(day, time())
