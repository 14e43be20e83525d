"""The period that `since` and `until` stand for, in the site's time zone. Pure."""

import bisect
from collections.abc import Iterator
from datetime import date, datetime, timedelta, tzinfo
from typing import Literal

from dualplane.gateway.history.typed_times import ClockTime, Days, Moment, TypedTime, midnight, read_time
from dualplane.schemas.api.history import END_OF_TIME
from dualplane.schemas.errors import InvalidInput

_INSTANT_S = 0.001


def read_period(
    since: str | None, until: str | None, now: float, zone: tzinfo, *, default: Literal["all", "day"]
) -> tuple[float, float]:
    """From its start, up to but not including its end. A day as `until` is included whole.

    With the default `day`, it ends now, and starts at the midnight before its end.
    """
    first, last = _typed("since", since, now, zone), _typed("until", until, now, zone)
    # A time of day takes its day from the other end, so that one must be read first.
    end = None if last is None or _lacks_day(last) else _end(last, now, zone)
    start = None if first is None else _start(first, now if end is None else min(now, end - _INSTANT_S), zone)
    if isinstance(last, ClockTime) and last.day is None:
        after = start if start is None or isinstance(first, ClockTime) else start + _INSTANT_S
        end = _end(last, now, zone) if after is None else _end_after(last, after, zone)
        if isinstance(first, Moment) and first.is_age:
            end = max(end, _end(last, now, zone))
    if end is None:
        end = END_OF_TIME if default == "all" else now + _INSTANT_S
    if start is None:
        day = _day_of(min(end - _INSTANT_S, now), zone)
        return (0.0 if default == "all" else _unix_s(midnight(day), zone)), end
    if isinstance(last, ClockTime) and _show_the_same(start, end, last.zone or zone):
        end += last.precision_s  # "From 03:10 until 03:10" is that minute.
    if start > end or (start == end and isinstance(last, Days)):
        raise _backwards(start, end, zone, has_until=last is not None)
    return start, end


def _typed(name: str, text: str | None, now: float, zone: tzinfo) -> TypedTime | None:
    try:
        return read_time(text, now, zone) if text and text.strip() else None
    except ValueError as error:
        raise InvalidInput(f"{name}: {error}") from None


def _lacks_day(typed: TypedTime) -> bool:
    return isinstance(typed, ClockTime) and typed.day is None


def _show_the_same(start: float, end: float, zone: tzinfo) -> bool:
    """On a clock, where two times do that when an hour is repeated."""
    shown = {datetime.fromtimestamp(each, zone).replace(tzinfo=None) for each in (start, end)}
    return len(shown) == 1


def _start(typed: TypedTime, latest: float, zone: tzinfo) -> float:
    if isinstance(typed, Moment):
        return typed.unix_s
    if isinstance(typed, Days):
        return _unix_s(midnight(typed.first), zone)
    zone = typed.zone or zone
    starts = [_unix_s(shown, zone) for shown in _shown_around(typed, latest, zone)]
    return max((start for start in starts if start <= latest), default=starts[0])


def _end(typed: TypedTime, now: float, zone: tzinfo) -> float:
    if isinstance(typed, Moment):
        return typed.unix_s
    if isinstance(typed, Days):
        return _unix_s(midnight(typed.last + timedelta(1)), zone)
    zone = typed.zone or zone
    times = list(_shown_around(typed, now, zone))
    return _last_unix_s(max((shown for shown in times if _unix_s(shown, zone) <= now), default=times[0]), zone)


def _end_after(typed: ClockTime, start: float, zone: tzinfo) -> float:
    zone = typed.zone or zone
    return min(end for shown in _shown_around(typed, start, zone) if (end := _last_unix_s(shown, zone)) >= start)


def _shown_around(typed: ClockTime, unix_s: float, zone: tzinfo) -> Iterator[datetime]:
    """On its own day if it has one, and otherwise on the days around that time."""
    days = [typed.day] if typed.day else [_day_of(unix_s, zone) + timedelta(step) for step in (-2, -1, 0, 1, 2)]
    return (midnight(day) + typed.after_midnight for day in days)


def _day_of(unix_s: float, zone: tzinfo) -> date:
    return datetime.fromtimestamp(unix_s, zone).date()


def _unix_s(shown: datetime, zone: tzinfo) -> float:
    """When the clock first showed this. If daylight saving skipped it, when the clock jumped."""
    early, late = (shown.replace(tzinfo=zone, fold=fold).timestamp() for fold in (0, 1))
    if early <= late:
        return early
    seconds = range(int(late), int(early) + 1)
    jump = bisect.bisect(seconds, shown, key=lambda each: datetime.fromtimestamp(each, zone).replace(tzinfo=None))
    return float(seconds[jump])


def _last_unix_s(shown: datetime, zone: tzinfo) -> float:
    """When the clock last passed this, so that a period takes in both rounds of an hour that is repeated."""
    before = (shown - timedelta(seconds=_INSTANT_S)).replace(tzinfo=zone)
    is_repeated = before.replace(fold=1).timestamp() > before.timestamp()
    return max(_unix_s(shown, zone), shown.replace(tzinfo=zone, fold=1).timestamp() if is_repeated else 0.0)


def _backwards(start: float, end: float, zone: tzinfo, *, has_until: bool) -> InvalidInput:
    since, until = (f"{datetime.fromtimestamp(each, zone):%Y-%m-%d %H:%M:%S}" for each in (start, end))
    if has_until:
        return InvalidInput(f"since ({since}) is not before until ({until}); swap them")
    return InvalidInput(f"since ({since}) is in the future, as it is now {until} in {zone}; give an earlier time")
