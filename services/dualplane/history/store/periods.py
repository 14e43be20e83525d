"""Sets of periods of time, each kept as a sorted list without overlaps. Pure."""

import bisect
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.float64]


class Period(NamedTuple):
    """From and until a Unix time."""

    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


def union(periods: Iterable[Period]) -> list[Period]:
    merged: list[Period] = []
    for period in sorted(periods):
        if merged and period.start <= merged[-1].end:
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


def seconds_between(times: Numbers, periods: Sequence[Period]) -> Numbers:
    """How much of the periods lies between each of the times and the next."""
    if not periods:
        return np.zeros(len(times) - 1)
    bounds = np.array(periods).ravel()
    steps = np.diff(bounds, prepend=bounds[0])
    steps[::2] = 0
    so_far: Numbers = np.interp(times, bounds, np.cumsum(steps))
    return np.diff(so_far).round(3)


def outer_bounds(starts: Numbers, ends: Numbers, periods: Sequence[Period]) -> tuple[Numbers, Numbers]:
    """From each start to its end: the first and the last time that is in a period. Meaningless where there is none."""
    if not periods:
        return starts, ends
    opens, closes = np.array(periods).T
    first = opens.take(np.searchsorted(closes, starts, side="right"), mode="clip")
    last = closes.take(np.searchsorted(opens, ends) - 1, mode="clip")
    return np.maximum(first, starts), np.minimum(last, ends)
