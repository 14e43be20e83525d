"""Zones' schedules and cool-downs. Both go by `captured_at`, so a frame gives the same whenever it is run. Pure."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import tzinfo

from dualplane.schemas.site.schedules import is_on, on_periods
from dualplane.schemas.site.spec import ZoneSpec
from dualplane.schemas.units import DAY_S
from dualplane.schemas.wire.checkpoint import LastAlarm
from dualplane.vision.events.reporting import RawEvent

_SHORTEST_OFF_S = 60.0
_REPEATS_WITHIN_S = 15 * DAY_S
"""Two weeks, since daylight saving may take an hour out of one."""
_JITTER_S = 1.0


def zones_on(zones: Mapping[str, ZoneSpec], captured_at: float | None, timezone: tzinfo) -> dict[str, ZoneSpec]:
    """A frame without a time switches nothing off."""
    return {
        name: zone for name, zone in zones.items() if captured_at is None or is_on(zone.schedule, captured_at, timezone)
    }


def was_off_between(zone: ZoneSpec, since: float | None, until: float | None, timezone: tzinfo) -> bool:
    """Whether a whole pause of its schedule may lie between two frames."""
    if since is None or until is None or until - since < _SHORTEST_OFF_S:
        return False
    until = min(until, since + _REPEATS_WITHIN_S)
    return on_periods(zone.schedule, since, until, timezone) != [(since, until)]


def still_cooling(alarms: Sequence[LastAlarm], zones: Mapping[str, ZoneSpec], now: float | None) -> list[LastAlarm]:
    """A clock that is set back to before an alarm ends its cool-down: better one alarm too many than hours of none."""
    if now is None:
        return []
    cooldowns = ((each, zones[each.zone].cooldown) for each in alarms if each.zone in zones)
    return [each for each, cooldown_s in cooldowns if cooldown_s and -_JITTER_S <= round(now - each.at, 5) < cooldown_s]


def new_alarms(name: str, zone: ZoneSpec, events: Iterable[RawEvent], now: float | None) -> list[LastAlarm]:
    """Those of a zone's events that start a cool-down."""
    if now is None or not zone.cooldown:
        return []
    types = (each.event.type for each in events if not each.is_muted)
    return [LastAlarm(zone=name, type=kind, at=now) for kind in types if kind != "leave"]
