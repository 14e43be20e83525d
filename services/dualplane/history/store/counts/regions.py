"""Keeps when each zone and line existed, and with which schedule."""

import json
from collections.abc import Collection, Mapping
from typing import NamedTuple

from sqlalchemy import Connection, insert, select, update

from dualplane.history.store.rows import LINE, ZONE, Occupancy, Region, hashed_id
from dualplane.history.store.sql import chunks, upsert
from dualplane.history.store.tables import region_spans, regions
from dualplane.history.store.tenants import ensure_tenant
from dualplane.history.store.uptime.periods import Period
from dualplane.schemas.local_times import time_zone
from dualplane.schemas.names import is_internal, tenant_of
from dualplane.schemas.site.schedules import on_periods
from dualplane.schemas.site.spec import StreamSpec


class Span(NamedTuple):
    """A row of `region_spans`."""

    since: float
    until: float | None
    schedule: str | None
    timezone: str | None

    def on_between(self, since: float, until: float) -> list[Period]:
        since, until = max(since, self.since), until if self.until is None else min(until, self.until)
        schedule = tuple(json.loads(self.schedule)) if self.schedule else None
        return [Period(*each) for each in on_periods(schedule, since, until, time_zone(self.timezone or "UTC"))]


def note_regions(
    connection: Connection, streams: Mapping[str, StreamSpec], deleted: Collection[str], timezone: str, now: float
) -> None:
    """A stream that is in neither `streams` nor `deleted` stays as it was."""
    wanted: dict[Region, tuple[str | None, str | None]] = {}
    for stream, spec in streams.items():
        if not is_internal(stream):
            wanted |= {Region(stream, LINE, name): (None, None) for name in spec.lines}
            for name, zone in spec.zones.items():
                schedule = (json.dumps(zone.schedule), timezone) if zone.schedule else (None, None)
                wanted[Region(stream, ZONE, name)] = schedule

    spans, ended = region_spans.c, []
    query = select(regions.c.stream, regions.c.kind, regions.c.name, spans.number, spans.schedule, spans.timezone)
    for row in connection.execute(query.where(regions.c.id == spans.region_id, spans.until.is_(None))).all():
        region = Region(row.stream, row.kind, row.name)
        if wanted.get(region) == (row.schedule, row.timezone):
            del wanted[region]
        elif row.stream in streams or row.stream in deleted:
            ended.append(row.number)
    for some in chunks(ended):
        connection.execute(update(region_spans).where(spans.number.in_(some)).values(until=now))
    if not wanted:
        return

    tenant_ids = {name: ensure_tenant(connection, name) for name in {tenant_of(each.stream) for each in wanted}}
    ids = {region: hashed_id(tenant_ids[tenant_of(region.stream)], region) for region in wanted}
    upsert(connection, regions, [{"id": ids[each], **each._asdict(), **Occupancy()._asdict()} for each in wanted])
    begun = [{"region_id": ids[each], **Span(now, None, *schedule)._asdict()} for each, schedule in wanted.items()]
    connection.execute(insert(region_spans), begun)
