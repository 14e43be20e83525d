"""The hours and days of a time zone, and how much of each lies in some periods. Pure."""

import math
from collections.abc import Sequence
from datetime import tzinfo
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from dualplane.history.store.tables import QUARTER_S
from dualplane.history.store.uptime.periods import Period
from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.local_times import local_time

Numbers = NDArray[np.float64]

_LEAST_QUARTERS = {"hour": 1, "day": 20 * 4}


def edges(since: float, until: float, by: Literal["hour", "day"], zone: tzinfo) -> list[float]:
    """The start of each hour or day that the period touches, and the end of the last.

    An hour that the clocks repeat is two hours, and one that they skip is none.
    """

    def name_of(quarter: int) -> object:
        shown = local_time(quarter * QUARTER_S, zone)
        if shown.minute % 15 or shown.second:
            raise InvalidInput(
                f"counts go by quarter hours, and on {shown.date()} the time zone {zone} does not; "
                "use one such as Europe/Berlin or +05:45"
            )
        return shown.date() if by == "day" else (shown.date(), shown.hour, shown.utcoffset())

    if until <= (since := max(since, 0.0)):
        return []
    quarter = math.floor(since / QUARTER_S)
    while quarter > 0 and name_of(quarter - 1) == name_of(quarter):
        quarter -= 1
    found = [quarter]
    while quarter * QUARTER_S < until:
        name = name_of(quarter)
        quarter += _LEAST_QUARTERS[by] if quarter else 1  # The first day of 1970 may have begun earlier.
        while name_of(quarter) == name:
            quarter += 1
        found.append(quarter)
    return [float(each * QUARTER_S) for each in found]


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
