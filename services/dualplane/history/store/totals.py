"""What the metrics show: how many events there ever were, and how many objects are in each zone."""

from typing import NamedTuple

from sqlalchemy import Connection, func, select

from dualplane.history.store.rows import ZONE
from dualplane.history.store.tables import region_spans, regions, series
from dualplane.schemas.api.history import ZoneOccupancy
from dualplane.schemas.names import tenant_of


class EventTotal(NamedTuple):
    """Muted events count too. A field that the events lack is empty."""

    tenant: str
    stream: str
    zone: str
    line: str
    type: str
    direction: str
    label: str
    events: int


class Totals(NamedTuple):
    """Neither a restart nor retention lowers those of the events."""

    events: list[EventTotal]
    occupancy: list[ZoneOccupancy]


def find_totals(connection: Connection) -> Totals:
    key = [series.c[name] for name in EventTotal._fields[1:-1]]
    counted = connection.execute(select(*key, func.sum(series.c.total)).group_by(*key).order_by(*key))
    events = [EventTotal._make((tenant_of(names[0]), *names, int(total))) for *names, total in counted]
    exists = regions.c.id.in_(select(region_spans.c.region_id).where(region_spans.c.until.is_(None)))
    zones = select(regions).where(regions.c.kind == ZONE, exists).order_by(regions.c.stream, regions.c.name)
    occupancy = [
        ZoneOccupancy(stream=row.stream, zone=row.name, objects=row.objects) for row in connection.execute(zones)
    ]
    return Totals(events, occupancy)
