"""Deletes a few of a tenant's oldest pictures, events or counts.

Each function takes those that were stored before `before`, and then more until `excess_bytes` are free. It returns
whether it stopped short of that.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Select, Table, bindparam, delete, func, select, update

from dualplane.history.store.sizes import COUNT_BYTES, event_bytes, picture_bytes
from dualplane.history.store.sql import greater, insert_rows
from dualplane.history.store.tables import QUARTER_S, counts, events, pictures, tenants, trimmed_events
from dualplane.history.store.tenants import add_to_tenant
from dualplane.schemas.limits import MIB

_ROWS_A_STEP = 2000
_BYTES_A_STEP = 16 * MIB


class _Oldest(NamedTuple):
    rows: Sequence[Any]
    size_bytes: int
    has_more: bool


def trim_pictures(connection: Connection, tenant_id: int, before: float, excess_bytes: int) -> bool:
    query = select(pictures.c.number, pictures.c.stored_at, func.length(pictures.c.image).label("length"))
    query = _in_order_of_storing(query, pictures, tenant_id)
    oldest = _oldest(connection, query, lambda row: picture_bytes(row.length), before, excess_bytes)
    if oldest.rows:
        _delete_numbered(connection, pictures, tenant_id, oldest.rows)
        add_to_tenant(connection, tenant_id, picture_bytes=-oldest.size_bytes)
        _advance(connection, tenant_id, "pictures_since", max(row.stored_at for row in oldest.rows))
    return oldest.has_more


def trim_events(connection: Connection, tenant_id: int, before: float, excess_bytes: int, kept_ids: int) -> bool:
    """The ids of the last `kept_ids` that were trimmed stay."""
    query = select(events.c.number, events.c.id, events.c.stored_at, func.length(events.c.details).label("length"))
    query = _in_order_of_storing(query, events, tenant_id)
    oldest = _oldest(connection, query, lambda row: event_bytes(len(row.id) + row.length), before, excess_bytes)
    ours, position = trimmed_events.c.tenant_id == tenant_id, trimmed_events.c.position
    last = connection.scalar(select(func.max(position)).where(ours)) or 0
    remembered = connection.execute(select(tenants.c.trimmed_events).where(tenants.c.id == tenant_id)).scalar_one()
    if oldest.rows:
        _delete_numbered(connection, events, tenant_id, oldest.rows)
        ids = [{"tenant_id": tenant_id, "position": n, "id": row.id} for n, row in enumerate(oldest.rows, last + 1)]
        insert_rows(connection, trimmed_events, ids)
    surplus = max(remembered + len(oldest.rows) - kept_ids, 0)
    if forgotten := min(surplus, _ROWS_A_STEP):
        connection.execute(delete(trimmed_events).where(ours, position <= last - remembered + forgotten))
    if oldest.rows or forgotten:
        add_to_tenant(
            connection, tenant_id, event_bytes=-oldest.size_bytes, trimmed_events=len(oldest.rows) - forgotten
        )
    return oldest.has_more or surplus > forgotten


def trim_counts(connection: Connection, tenant_id: int, before: float, excess_bytes: int) -> bool:
    key = counts.primary_key.columns
    query = select(*key, counts.c.stored_at).where(counts.c.tenant_id == tenant_id).order_by(counts.c.stored_at)
    # A row is as old as its last event, which may be a quarter hour younger than its first.
    oldest = _oldest(connection, query, lambda _: COUNT_BYTES, before - QUARTER_S, excess_bytes)
    if oldest.rows:
        one = delete(counts).where(*(column == bindparam(column.name) for column in key))
        connection.execute(one, [{column.name: row._mapping[column] for column in key} for row in oldest.rows])
        add_to_tenant(connection, tenant_id, count_bytes=-oldest.size_bytes)
        # So that what is gone does not read as zero. A camera whose clock is ahead must not hide what is still there.
        last = max(min(row.quarter, row.stored_at // QUARTER_S) for row in oldest.rows)
        _advance(connection, tenant_id, "counts_since", (last + 1) * QUARTER_S)
    return oldest.has_more


def _in_order_of_storing(query: Select[*tuple[Any, ...]], table: Table, tenant_id: int) -> Select[*tuple[Any, ...]]:
    """With `==`, PostgreSQL may go by the primary key, and so through all the older rows of other tenants."""
    return query.where(table.c.tenant_id.between(tenant_id, tenant_id)).order_by(table.c.tenant_id, table.c.number)


def _oldest(
    connection: Connection,
    query: Select[*tuple[Any, ...]],
    size_of: Callable[[Any], int],
    before: float,
    excess_bytes: int,
) -> _Oldest:
    if excess_bytes <= 0:
        first = connection.execute(query.limit(1)).first()
        if first is None or first.stored_at >= before:
            return _Oldest([], 0, False)
    rows, size_bytes = connection.execute(query.limit(_ROWS_A_STEP + 1)).all(), 0
    for n, row in enumerate(rows):
        is_due = row.stored_at < before or size_bytes < excess_bytes
        if not is_due or n == _ROWS_A_STEP or size_bytes >= _BYTES_A_STEP:
            return _Oldest(rows[:n], size_bytes, is_due)
        size_bytes += size_of(row)
    return _Oldest(rows, size_bytes, False)


def _delete_numbered(connection: Connection, table: Table, tenant_id: int, rows: Sequence[Any]) -> None:
    numbers = table.c.number.between(rows[0].number, rows[-1].number)
    connection.execute(delete(table).where(table.c.tenant_id == tenant_id, numbers))


def _advance(connection: Connection, tenant_id: int, column: str, time: float) -> None:
    later = greater(tenants.c[column], bindparam("time", float(time)))
    connection.execute(update(tenants).where(tenants.c.id == tenant_id).values({column: later}))
