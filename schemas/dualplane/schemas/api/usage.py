"""What tenants have used, as it is counted, asked for and reported."""

from datetime import date
from typing import Annotated

from pydantic import BeforeValidator

from dualplane.schemas.codec import Value


def _day(value: object) -> object:
    try:
        return date.fromisoformat(value.strip()) if isinstance(value, str) else value
    except ValueError:
        raise ValueError("not a day; write YEAR-MONTH-DAY, such as 2026-03-31") from None


Day = Annotated[date, BeforeValidator(_day)]


class ResourceUsage(Value):
    """The device time, frames and bytes that a tenant has used."""

    device_s: dict[str, float] = {}
    """Seconds of a whole GPU by its name, and of one core under `cpu`."""
    frames: int = 0
    """Those that a model ran on."""
    bytes: int = 0
    """Of all the images that reached a worker."""


class Period(Value):
    """The days that a usage report covers."""

    since: Day | None = None
    """The first day, in UTC. By default, the first of the month of `until`."""
    until: Day | None = None
    """The last day. By default, today."""
    by_day: bool = False
    """A row for each day and tenant, rather than for each tenant."""


class UsageRow(Value):
    """What one tenant used in the period, or on one day of it."""

    day: date | None = None
    """Only in a report by day."""
    tenant: str
    device_s: float
    """Seconds of a whole GPU or of one core, over all devices."""
    by_device: dict[str, float]
    """The same, by the device's name."""
    frames: int
    """Those that a model ran on."""
    bytes: int
    """Of all the images that reached a worker."""


class UsageReport(Value):
    """What tenants used in a period."""

    since: date
    until: date
    """Both are UTC days, and both are included."""
    rows: list[UsageRow]
