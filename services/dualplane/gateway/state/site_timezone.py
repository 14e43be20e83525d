"""Keeps every schedule with a time zone to go by. Without one, an alarm for the night would go by UTC. Pure."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from dualplane.policy.cluster.records import Records
from dualplane.schemas.errors import InvalidInput, KeyPath, Refused
from dualplane.schemas.records.base import DesiredRecord
from dualplane.schemas.records.cluster import OutputRecord, SiteRecord, StreamRecord


class _Scheduled(NamedTuple):
    """Something that has a schedule."""

    what: str
    path: KeyPath


def check_timezone(records: Records, put: Sequence[DesiredRecord], removed: Sequence[DesiredRecord] = ()) -> None:
    """Refuses a change after which a schedule would have no time zone."""
    is_pruned = any(isinstance(each, SiteRecord) for each in removed)
    if any(isinstance(each, SiteRecord) for each in put) or (records.timezone and not is_pruned):
        return
    touched = {(type(each), each.name) for each in (*put, *removed)}
    kept = [each for each in _stored(records) if (type(each), each.name) not in touched] if is_pruned else []
    for what, path in _scheduled([*put, *kept]):
        if is_pruned:
            fix = f"write `timezone: {records.timezone}` in the site file, or remove the schedule"
            raise Refused(f"the time zone cannot be pruned while {what} has a schedule; {fix}")
        fix = "add a line such as `timezone: Europe/Berlin` at the top of the site file, and apply that"
        raise InvalidInput(f"{what} has a schedule, and the site has no time zone; {fix}", path)


def timezone_notes(records: Records, timezone: str | None) -> list[str]:
    """Call before the change. A site may have several files, and the writer of one may not know of the others."""
    if timezone is None or records.timezone in (None, timezone):
        return []
    return [f"{timezone} takes the place of {records.timezone} for all of the site's schedules and counts"]


def _stored(records: Records) -> list[DesiredRecord]:
    return [*records.of(StreamRecord).values(), *records.of(OutputRecord).values()]


def _scheduled(records: Iterable[DesiredRecord]) -> Iterator[_Scheduled]:
    for record in records:
        if isinstance(record, OutputRecord) and record.spec.schedule:
            yield _Scheduled(f"output {record.name}", ("outputs", record.name, "schedule"))
        elif isinstance(record, StreamRecord) and record.timezone is None:
            for zone in record.spec.scheduled_zones:
                path = ("streams", record.name, "zones", zone, "schedule")
                yield _Scheduled(f"the zone {zone} of {record.name}", path)
