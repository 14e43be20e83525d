"""Sets of periods of time, each kept as a sorted list without overlaps. Pure."""

import bisect
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Period(NamedTuple):
    """From and until a Unix time."""

    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


def union(periods: Iterable[Period], bridge_s: float = 0.0) -> list[Period]:
    """It also fills the gaps of up to `bridge_s`."""
    merged: list[Period] = []
    for period in sorted(periods):
        if merged and period.start <= merged[-1].end + bridge_s:
            merged[-1] = Period(merged[-1].start, max(merged[-1].end, period.end))
        elif period.seconds > 0:
            merged.append(period)
    return merged


def within(periods: Sequence[Period], bounds: Period) -> list[Period]:
    first = bisect.bisect_right(periods, bounds.start, key=lambda each: each.end)
    before = bisect.bisect_left(periods, bounds.end, key=lambda each: each.start)
    cut = (Period(max(each.start, bounds.start), min(each.end, bounds.end)) for each in periods[first:before])
    return [each for each in cut if each.seconds > 0]


def without(periods: Sequence[Period], removed: Sequence[Period]) -> list[Period]:
    left = []
    for period in periods:
        start = period.start
        for hole in within(removed, period):
            left.append(Period(start, hole.start))
            start = hole.end
        left.append(Period(start, period.end))
    return [each for each in left if each.seconds > 0]


def total_s(periods: Iterable[Period]) -> float:
    return sum(each.seconds for each in periods)
