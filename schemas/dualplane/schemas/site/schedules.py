"""Weekly schedules, such as `mon-fri 18:00-07:00`: how they are written, and when they are on.

A schedule is kept as text, in one spelling. Hours that cross midnight belong to the day on which they begin.
"""

import bisect
import functools
import math
import re
import unicodedata
from collections.abc import Iterator
from datetime import date, datetime, timedelta, tzinfo
from itertools import groupby
from typing import Annotated, NamedTuple

from pydantic import BeforeValidator

from dualplane.schemas.local_times import local_time
from dualplane.schemas.units import DAY_S, read_duration

_MAX_ENTRIES = 64
_MAX_CHARACTERS = 40 * _MAX_ENTRIES
_DAY_MINUTES = 24 * 60
_WHOLE_DAY = (0, _DAY_MINUTES)
_EXAMPLES = 'write one such as "22:00-06:00" or ["mon-fri 18:00-07:00", "sat,sun"]'

_DAY_NAMES = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_EVERY_DAY = frozenset(range(7))
_DAY_GROUPS = {"weekday": frozenset(range(5)), "weekend": frozenset({5, 6}), "daily": _EVERY_DAY}
_SYNONYMS = (
    (r"[\u2010-\u2015\u2212]|--|\b(to|till?|until|through|thru)\b", "-"),
    (r"\b(every ?day|always)\b|\b24/7\b", "daily"),
    (r"\ball[ -]day\b", "00:00-24:00"),
    (r"\b(12 ?)?midnight\b", "12am"),
    (r"\b(12 ?)?noon\b", "12pm"),
    (r"(?<![a-z])([ap])\.m\.?", r"\1m"),
    (r"\band\b|[&/+]", ","),
    (r"\b(from|on)\b|(?<=[a-z])[.:]", " "),
    (r"\s*-\s*", "-"),
)
_TIME = r"(\d\d?)(?:[:.h]?(\d\d)(?::00)?|h)?(?: ?([ap]m))?"
_HOURS = re.compile(rf"{_TIME}-{_TIME}")
_TOKEN = re.compile(rf"{_HOURS.pattern}(?![^\s,])|,|[^\s,]+")


class _Entry(NamedTuple):
    """Some hours on some days of the week."""

    days: frozenset[int]
    """Monday is 0."""
    start: int
    end: int
    """Both in minutes since the day began, so `end` is over 24 hours if the entry crosses midnight."""


def _normalised(value: object) -> tuple[str, ...]:
    texts = [value] if isinstance(value, str) else value
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        # Other programs' YAML readers take an unquoted 22:00 for the number 1320.
        raise ValueError(f"a schedule is text in quotes, or a list of texts; {_EXAMPLES}")
    if sum(map(len, texts)) > _MAX_CHARACTERS:
        raise ValueError(f"the schedule is too long; give at most {_MAX_ENTRIES} periods")
    entries = dict.fromkeys(entry for text in texts for entry in _read(text))
    if not entries:
        raise ValueError(f"the schedule is empty; leave it out to be always on, or {_EXAMPLES}")
    if len(entries) > _MAX_ENTRIES:
        raise ValueError(f"the schedule is too long; give at most {_MAX_ENTRIES} periods")
    return tuple(map(_written, entries))


def _cooldown(value: object) -> object:
    seconds = read_duration(value, "30s or 5min")
    if isinstance(seconds, int | float) and not 0 < seconds <= 7 * DAY_S:
        raise ValueError("a cool-down is more than 0s and at most 7d; write one such as 5min, or leave it out")
    return seconds


Schedule = Annotated[tuple[str, ...] | str, BeforeValidator(_normalised)]
"""`22:00-06:00`, or a list such as `["mon-fri 18:00-07:00", "sat,sun"]`. Once checked, it is always a tuple."""

Cooldown = Annotated[float, BeforeValidator(_cooldown, json_schema_input_type=float | str)]
"""How long an alarm keeps the next ones back."""


def is_split_by_commas(items: list[str]) -> bool:
    """For the unquoted items of `[sat, sun 08:00-12:00]`: whether they would mean something else as one text."""

    def meaning(texts: list[str]) -> set[tuple[int, int, int]] | None:
        try:
            return {(day, each.start, each.end) for text in texts for each in _read(text) for day in each.days}
        except ValueError:
            return None

    apart = meaning(items) if sum(map(len, items)) <= _MAX_CHARACTERS else None
    return apart is not None and apart != meaning([", ".join(items)])


def is_on(schedule: Schedule | None, unix_s: float, zone: tzinfo) -> bool:
    """A period includes its start and not its end. No schedule is always on."""
    if schedule is None:
        return True
    return any(start <= unix_s < end for start, end in _periods_near(schedule, unix_s // DAY_S, zone))


def on_periods(schedule: Schedule | None, since: float, until: float, zone: tzinfo) -> list[tuple[float, float]]:
    """When it is on between two Unix times, in order. Periods that touch are joined."""
    if since >= until:
        return []
    if schedule is None:
        return [(since, until)]
    periods: list[tuple[float, float]] = []
    for start, end in sorted(_periods(_entries(schedule), since, until, zone)):
        if periods and start <= periods[-1][1]:
            periods[-1] = (periods[-1][0], max(periods[-1][1], end))
        else:
            periods.append((start, end))
    return periods


@functools.lru_cache(maxsize=4096)
def _periods_near(schedule: Schedule, unix_day: float, zone: tzinfo) -> list[tuple[float, float]]:
    """Kept by the day, since every frame asks."""
    return on_periods(schedule, unix_day * DAY_S, (unix_day + 1) * DAY_S, zone)


def _periods(entries: tuple[_Entry, ...], since: float, until: float, zone: tzinfo) -> Iterator[tuple[float, float]]:
    first, last = (local_time(unix_s, zone).toordinal() for unix_s in (since, until))
    for day in map(date.fromordinal, range(first - 1, last + 2)):
        for entry in entries:
            if day.weekday() in entry.days:
                start, end = max(since, _reached(day, entry.start, zone)), min(until, _reached(day, entry.end, zone))
                if start < end:
                    yield start, end


def _reached(day: date, minutes: int, zone: tzinfo) -> float:
    """When the clock first shows this time, or jumps over it. So one period ends exactly where the next begins."""
    shown = datetime(day.year, day.month, day.day, tzinfo=zone) + timedelta(minutes=minutes)
    first, second = shown.timestamp(), shown.replace(fold=1).timestamp()
    if first <= second:
        return first
    around_the_jump = range(math.floor(second), math.ceil(first) + 1)
    return float(around_the_jump[bisect.bisect_left(around_the_jump, shown, key=lambda s: local_time(s, zone))])


@functools.lru_cache(maxsize=4096)
def _entries(schedule: Schedule) -> tuple[_Entry, ...]:
    return tuple(entry for text in ([schedule] if isinstance(schedule, str) else schedule) for entry in _read(text))


def _read(text: str) -> Iterator[_Entry]:
    for part in re.split(r"[;\n]", unicodedata.normalize("NFKC", text).lower()):
        plain = " ".join(part.split())
        for pattern, meaning in _SYNONYMS:
            plain = re.sub(pattern, meaning, plain)
        if re.fullmatch(r" *[a-z]+ +\d[\d:. apm]*-[a-z]+ +\d[\d:. apm]*", plain):
            fix = 'write each part, such as ["fri 18:00-24:00", "sat,sun", "mon 00:00-07:00"]'
            raise ValueError(f"{part.strip()[:70]!r} runs from one day to another; {fix}")
        yield from _read_tokens([match[0] for match in _TOKEN.finditer(plain)], part.strip()[:70])


def _read_tokens(tokens: list[str], written: str) -> Iterator[_Entry]:
    """Days and then their hours, as often as wanted. Hours may come first only if nothing else follows their days."""
    words = [token for token in tokens if token != ","]
    runs = [list(run) for _, run in groupby(words, key=_is_hours)]
    if runs and _is_hours(runs[0][0]):
        if len(runs) > 2 or (len(runs) == 2 and tokens[tokens.index(runs[1][0]) - 1] == ","):
            fix = 'put days before their hours, and a ; between periods, as in "daily 22:00-06:00; sat,sun"'
            raise ValueError(f"in {written!r} it is unclear which hours the days have; {fix}")
        runs = [runs[1] if len(runs) == 2 else ["daily"], runs[0]]
    for place in range(0, len(runs), 2):
        days = frozenset(day for word in runs[place] for day in _read_days(word))
        for start, end in map(_read_hours, runs[place + 1]) if place + 1 < len(runs) else [_WHOLE_DAY]:
            yield _Entry(days, start, end)


def _is_hours(word: str) -> bool:
    return any(character.isdigit() for character in word)


def _read_days(word: str) -> frozenset[int]:
    if group := _DAY_GROUPS.get(word.removesuffix("s")):
        return group
    first, *others = (_read_day(name, word) for name in word.split("-", 1))
    last = others[0] if others else first
    return frozenset((first + step) % 7 for step in range((last - first) % 7 + 1))


def _read_day(name: str, word: str) -> int:
    for day, whole in enumerate(_DAY_NAMES):
        if len(name) >= 2 and (f"{whole}s".startswith(name) or name == f"{whole[:3]}s"):
            return day
    fix = "write mon, tue, wed, thu, fri, sat or sun, a range such as mon-fri, or hours such as 22:00-06:00"
    raise ValueError(f"{word[:70]!r} is not a day; {fix}")


def _read_hours(word: str) -> tuple[int, int]:
    if not (match := _HOURS.fullmatch(word)):
        raise ValueError(f"{word[:70]!r} is not a start and an end; write hours such as 22:00-06:00")
    times = match.groups()[:3], match.groups()[3:]
    start, end = (_read_time(hour, minute, half, word) for hour, minute, half in times)
    could_be_pm = [not half and not hour.startswith("0") and int(hour) <= 12 for hour, _, half in times]
    has_half = any(half for _, _, half in times)
    if (any(could_be_pm) and has_half) or (all(could_be_pm) and end < start):
        fix = "write am or pm after both times, or use 24 hours and two digits, as in 09:00-17:00"
        raise ValueError(f"{word!r} could mean the morning or the evening; {fix}")
    if start == _DAY_MINUTES:
        raise ValueError(f"{word!r} starts when the day is over; start at 00:00 of the next day")
    if start == end:
        raise ValueError(f"{word!r} ends when it starts; for a whole day, write 00:00-24:00")
    return start, end if end > start else end + _DAY_MINUTES


def _read_time(hour: str, minute: str | None, half: str | None, word: str) -> int:
    hours, minutes = int(hour), int(minute or 0)
    if minutes > 59 or hours * 60 + minutes > _DAY_MINUTES or (half and not 1 <= hours <= 12):
        raise ValueError(f"{word!r} has a time that no clock shows; use 00:00 to 24:00, or a time such as 10pm")
    return (hours % 12 + 12 * (half == "pm") if half else hours) * 60 + minutes


def _written(entry: _Entry) -> str:
    end = entry.end - _DAY_MINUTES if entry.end > _DAY_MINUTES else entry.end
    hours = "-".join(f"{minutes // 60:02}:{minutes % 60:02}" for minutes in (entry.start, end))
    if entry.days == _EVERY_DAY:
        return hours
    ranges = []
    for _, run in groupby(enumerate(sorted(entry.days)), key=lambda pair: pair[1] - pair[0]):
        names = [_DAY_NAMES[day][:3] for _, day in run]
        ranges += names if len(names) < 3 else [f"{names[0]}-{names[-1]}"]
    return ",".join(ranges) + ("" if (entry.start, entry.end) == _WHOLE_DAY else f" {hours}")
