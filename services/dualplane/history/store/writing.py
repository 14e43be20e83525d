"""Stores events, and adds those that are new to the counts."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, case, func, select

from dualplane.history.store import tables
from dualplane.history.store.rows import ZONE, NewEvent, Occupancy, Region, added_counts, hashed_id, occupancy_after
from dualplane.history.store.sizes import COUNT_BYTES, event_bytes
from dualplane.history.store.sql import greater, insert_rows, rows_with, upsert
from dualplane.history.store.tenants import add_to_tenant


def add_events(connection: Connection, tenant_id: int, events: Sequence[NewEvent], now: float) -> int:
    """Returns how many were new. There is one writer at a time, so none can appear between the look and the insert."""
    known = _known_ids(connection, tenant_id, [event.id for event in events])
    if not (new := [event for event in events if event.id not in known]):
        return 0
    _insert_events(connection, tenant_id, new, now)
    region_ids = _update_regions(connection, tenant_id, new)
    count_rows = _add_counts(connection, tenant_id, new, region_ids, now)
    size_bytes = sum(event_bytes(len(event.id) + len(event.details)) for event in new)
    add_to_tenant(connection, tenant_id, event_bytes=size_bytes, count_bytes=count_rows * COUNT_BYTES)
    return len(new)


def _known_ids(connection: Connection, tenant_id: int, ids: list[str]) -> set[str]:
    # With the tenant in the query, a planner that lacks statistics may go through all of that tenant's rows.
    return {
        row.id
        for table in (tables.events, tables.trimmed_events)
        for row in rows_with(connection, select(table.c.id, table.c.tenant_id), table.c.id, ids)
        if row.tenant_id == tenant_id
    }


def _insert_events(connection: Connection, tenant_id: int, events: list[NewEvent], now: float) -> None:
    totals = Counter(event.series for event in events)
    ids = {series: hashed_id(tenant_id, series) for series in totals}
    upsert(
        connection,
        tables.series,
        [{"id": ids[series], **series._asdict(), "total": total, "stored_at": now} for series, total in totals.items()],
        lambda new: {"total": tables.series.c.total + new.total, "stored_at": new.stored_at},
    )
    common = {"tenant_id": tenant_id, "stored_at": now}
    rows = [
        {"id": each.id, "series_id": ids[each.series], "captured_at": each.captured_at, "details": each.details}
        | common
        for each in events
    ]
    insert_rows(connection, tables.events, rows)


def _update_regions(connection: Connection, tenant_id: int, events: list[NewEvent]) -> dict[Region, int]:
    """Returns the ids of the events' zones and lines."""
    regions = tables.regions
    placed = [(region, event) for event in events if (region := event.region)]
    ids = {region: hashed_id(tenant_id, region) for region in dict(placed)}
    query = select(regions.c.id, *(regions.c[field] for field in Occupancy._fields))
    before = {
        region_id: Occupancy(*fields)
        for region_id, *fields in rows_with(connection, query, regions.c.id, list(ids.values()))
    }
    after = {region: before.get(region_id, Occupancy()) for region, region_id in ids.items()}
    for region, event in placed:
        if region.kind == ZONE:
            after[region] = occupancy_after(after[region], event)
    changed = [
        {"id": ids[region], **region._asdict(), **occupancy._asdict()}
        for region, occupancy in after.items()
        if occupancy != before.get(ids[region])
    ]
    upsert(connection, regions, changed, lambda new: {field: new[field] for field in Occupancy._fields})
    return ids


def _add_counts(
    connection: Connection, tenant_id: int, events: list[NewEvent], region_ids: dict[Region, int], now: float
) -> int:
    """Returns how many rows that made."""
    rows = [
        {"region_id": region_ids[region], "quarter": quarter, "label": label, "tenant_id": tenant_id, "stored_at": now}
        | figures
        for (region, quarter, label), figures in added_counts(events).items()
    ]
    made_now = select(func.count()).where(tables.counts.c.tenant_id == tenant_id, tables.counts.c.stored_at == now)
    before = connection.execute(made_now).scalar_one()
    upsert(connection, tables.counts, rows, _merged_counts)
    return connection.execute(made_now).scalar_one() - before


def _merged_counts(new: Any) -> dict[str, Any]:
    old = tables.counts.c
    added = ("left_to_right", "right_to_left", "entries", "exits", "gained_s", "dwell_s")
    return {
        **{name: old[name] + new[name] for name in added},
        **{name: greater(old[name], new[name]) for name in ("longest_s", "peak", "last_us")},
        "occupancy": case((new.last_us >= old.last_us, new.occupancy), else_=old.occupancy),
    }
