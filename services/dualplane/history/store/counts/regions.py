"""Keeps when each zone and line existed, and with which schedule."""

import json
from collections.abc import Collection, Mapping
from typing import NamedTuple

from sqlalchemy import Connection, insert, select, update

from dualplane.history.store.periods import Period
from dualplane.history.store.rows import LINE, NO_COUNTS, ZONE, Occupancy, Region, hashed_id
from dualplane.history.store.sizes import COUNT_BYTES
from dualplane.history.store.sql import chunks, upsert
from dualplane.history.store.tables import QUARTER_S, counts, region_spans, regions
from dualplane.history.store.tenants import add_to_tenant, ensure_tenant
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
    connection: Connection,
    streams: Mapping[str, StreamSpec],
    deleted: Collection[str],
    timezone: str,
    unchanged_until: float,
    now: float,
) -> None:
    """A stream that is in neither `streams` nor `deleted` stays as it was.

    What is gone ends at `unchanged_until`, or the time since then would read as watched, with a count of zero.
    """
    wanted: dict[Region, tuple[str | None, str | None]] = {}
    for stream, spec in streams.items():
        if not is_internal(stream):
            wanted |= {Region(stream, LINE, name): (None, None) for name in spec.lines}
            for name, zone in spec.zones.items():
                schedule = (json.dumps(zone.schedule), timezone) if zone.schedule else (None, None)
                wanted[Region(stream, ZONE, name)] = schedule

    spans, ended = region_spans.c, []
    query = select(regions, spans.number, spans.schedule, spans.timezone)
    for row in connection.execute(query.where(regions.c.id == spans.region_id, spans.until.is_(None))).all():
        region = Region(row.stream, row.kind, row.name)
        if wanted.get(region) == (row.schedule, row.timezone):
            del wanted[region]
        elif row.stream in streams or row.stream in deleted:
            ended.append(row.number)
            if row.objects and row.stream not in streams:
                _empty_zone(connection, row.id, tenant_of(row.stream), unchanged_until)
    for some in chunks(ended):
        connection.execute(update(region_spans).where(spans.number.in_(some)).values(until=unchanged_until))
    if not wanted:
        return

    tenant_ids = {name: ensure_tenant(connection, name) for name in {tenant_of(each.stream) for each in wanted}}
    ids = {region: hashed_id(tenant_ids[tenant_of(region.stream)], region) for region in wanted}
    upsert(connection, regions, [{"id": ids[each], **each._asdict(), **Occupancy()._asdict()} for each in wanted])
    begun = [{"region_id": ids[each], **Span(now, None, *schedule)._asdict()} for each, schedule in wanted.items()]
    connection.execute(insert(region_spans), begun)


def _empty_zone(connection: Connection, region_id: int, tenant: str, at: float) -> None:
    """No `leave` ends the visits of a deleted stream, and they must not go on in a later one of its name."""
    connection.execute(update(regions).where(regions.c.id == region_id).values(objects=0))
    tenant_id, (quarter, into_s) = ensure_tenant(connection, tenant), divmod(at, QUARTER_S)
    key = {"region_id": region_id, "quarter": int(quarter), "label": ""}
    if not connection.execute(select(counts).filter_by(**key)).first():
        add_to_tenant(connection, tenant_id, count_bytes=COUNT_BYTES)
    empty = {"occupancy": 0, "last_us": int(into_s * 1e6)}
    upsert(
        connection, counts, [{**key, **NO_COUNTS, **empty, "tenant_id": tenant_id, "stored_at": at}], lambda _: empty
    )
