"""Where the hours and days of a time zone begin. Pure."""

import math
from datetime import tzinfo
from typing import Literal

from dualplane.history.store.tables import QUARTER_S
from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.local_times import local_time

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
