"""Applies each tenant's retention, and clears away the tenants that were removed."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, delete, insert, select, update

from dualplane.history.store.retention.deleting import trim_counts, trim_events, trim_pictures
from dualplane.history.store.retention.limits import DiskRoom, SizeLimit, Sizes, excess, limits_of
from dualplane.history.store.sizes import TRIMMED_ID_BYTES
from dualplane.history.store.sql import of_tenant
from dualplane.history.store.tables import counts, events, region_spans, regions, removals, series, tenants
from dualplane.history.store.uptime.trimming import forget_tenant, report_bytes, trim_outcomes, trim_uptime
from dualplane.schemas.site.spec import Retention


class TenantUsage(NamedTuple):
    """What a tenant's history takes, and what it may."""

    id: int
    retention: Retention
    sizes: Sizes
    limit: SizeLimit

    @property
    def size_bytes(self) -> int:
        return sum(self.sizes)

    @property
    def limit_bytes(self) -> int:
        return self.limit.present_bytes


def note_retentions(connection: Connection, retentions: Mapping[str, Retention]) -> None:
    """A tenant that is not named keeps its last, so that the loss of the cluster's state shortens none."""
    for row in connection.execute(select(tenants).where(tenants.c.name.is_not(None))).all():
        if row.name in retentions and (given := retentions[row.name].model_dump_json()) != row.retention:
            connection.execute(update(tenants).where(tenants.c.id == row.id).values(retention=given))


def find_usage(connection: Connection, disk: DiskRoom | None) -> dict[str, TenantUsage]:
    rows = {row.name: row for row in connection.execute(select(tenants).where(tenants.c.name.is_not(None)))}
    retentions = {name: Retention.model_validate_json(row.retention or "{}") for name, row in rows.items()}
    sizes = {name: _sizes(connection, row) for name, row in rows.items()}
    max_sizes = {name: retention.max_size for name, retention in retentions.items()}
    limits = limits_of({name: sum(each) for name, each in sizes.items()}, max_sizes, disk)
    return {name: TenantUsage(row.id, retentions[name], sizes[name], limits[name]) for name, row in rows.items()}


def _sizes(connection: Connection, row: Row[Any]) -> Sizes:
    reports, ids = report_bytes(connection, row.id), row.trimmed_events * TRIMMED_ID_BYTES
    return Sizes(row.picture_bytes, row.event_bytes, reports.outcomes, row.count_bytes + reports.uptime, ids)


def trim_tenant(connection: Connection, tenant: str, retention: Retention, limit: SizeLimit, now: float) -> bool:
    """One short step. Returns whether another may be needed."""
    query = select(tenants).where(tenants.c.name == tenant)
    if (row := connection.execute(query).first()) is None:
        return False
    sizes = _sizes(connection, row)
    over = excess(sizes, limit)
    has_more = [
        # A picture is found only through its event.
        trim_pictures(connection, row.id, now - min(retention.pictures, retention.events), over.pictures),
        trim_events(connection, row.id, now - retention.events, over.events, limit.ids),
        trim_outcomes(connection, row.id, now - retention.outcomes, over.outcomes),
    ]
    if any(has_more):
        return True
    count_bytes = over.counts * row.count_bytes // max(sizes.counts, 1)
    has_more = [
        trim_counts(connection, row.id, now - retention.counts, count_bytes),
        trim_uptime(connection, row.id, now - retention.counts, over.counts - count_bytes),
    ]
    if any(has_more):
        return True
    _forget_names(connection, tenant, now - max(retention.events, retention.counts))
    # The ids of the trimmed events have taken some of the room that was made.
    return any(over) and sum(_sizes(connection, connection.execute(query).one())) < sum(sizes)


def _forget_names(connection: Connection, tenant: str, before: float) -> None:
    """Of zones, lines and streams that have long been gone. One that exists keeps its totals."""
    ours = select(regions.c.id).where(of_tenant(regions.c.stream, tenant))
    connection.execute(delete(region_spans).where(region_spans.c.until < before, region_spans.c.region_id.in_(ours)))
    has_span = select(region_spans).where(region_spans.c.region_id == regions.c.id).exists()
    has_counts = select(counts).where(counts.c.region_id == regions.c.id).exists()
    connection.execute(delete(regions).where(of_tenant(regions.c.stream, tenant), ~has_span, ~has_counts))
    has_regions = select(regions).where(regions.c.stream == series.c.stream).exists()
    has_events = select(events).where(events.c.series_id == series.c.id).exists()
    is_old = series.c.stored_at < before
    connection.execute(delete(series).where(of_tenant(series.c.stream, tenant), is_old, ~has_regions, ~has_events))


def remove_tenant(connection: Connection, tenant: str, deletion: int) -> bool:
    """Puts all of its history out of reach at once. Returns False if this deletion was carried out before."""
    removal = {"name": tenant, "deletion": deletion}
    if connection.execute(select(removals).filter_by(**removal)).first():
        return False
    connection.execute(insert(removals), removal)
    ours = of_tenant(regions.c.stream, tenant)
    connection.execute(delete(region_spans).where(region_spans.c.region_id.in_(select(regions.c.id).where(ours))))
    connection.execute(delete(regions).where(ours))
    connection.execute(delete(series).where(of_tenant(series.c.stream, tenant)))
    connection.execute(update(tenants).where(tenants.c.name == tenant).values(name=None))
    return True


def clear_removed(connection: Connection) -> bool:
    """One short step. Returns whether another may be needed."""
    if (tenant_id := connection.scalar(select(tenants.c.id).where(tenants.c.name.is_(None)).limit(1))) is None:
        return False
    if not (
        trim_pictures(connection, tenant_id, math.inf, 0)
        or trim_events(connection, tenant_id, math.inf, 0, kept_ids=0)
        or trim_counts(connection, tenant_id, math.inf, 0)
        or trim_outcomes(connection, tenant_id, math.inf, 0)
        or trim_uptime(connection, tenant_id, math.inf, 0)
    ):
        forget_tenant(connection, tenant_id)
        connection.execute(delete(tenants).where(tenants.c.id == tenant_id))
    return True
