"""Deletes some of a tenant's oldest outcomes, or of its uptime.

Each function takes what is from before `before`, or else the oldest if `excess_bytes` are to be freed. It returns
whether there may be more.
"""

import math
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Table, delete, func, select, union_all, update

from dualplane.history.store.sql import chunks
from dualplane.history.store.uptime.streams import add_rows
from dualplane.history.store.uptime.tables import (
    HOUR,
    camera_changes,
    conditions,
    outcomes,
    report_sizes,
    runs,
    streams,
)
from dualplane.schemas.names import INTERNAL_PREFIX

_OUTCOME_BYTES = 150
_UPTIME_BYTES = 300
_ROWS_A_STEP = 2000


class ReportBytes(NamedTuple):
    """What a tenant's outcomes and uptime take, and trimming can free."""

    outcomes: int = 0
    uptime: int = 0


def report_bytes(connection: Connection, tenant_id: int) -> ReportBytes:
    """Without what always stays: each stream's latest run and its camera's latest state."""
    row = connection.execute(select(report_sizes).where(report_sizes.c.tenant_id == tenant_id)).first()
    if row is None:
        return ReportBytes()
    staying = connection.scalar(select(func.count()).where(streams.c.tenant_id == tenant_id)) or 0
    outcome_rows, uptime_rows = (max(rows - staying, 0) for rows in (row.outcome_rows, row.uptime_rows))
    return ReportBytes(outcome_rows * _OUTCOME_BYTES, uptime_rows * _UPTIME_BYTES)


def trim_outcomes(connection: Connection, tenant_id: int, before: float, excess_bytes: int) -> bool:
    """An hour at a time, so that its minutes always add up to it."""
    ours = outcomes.c.tenant_id == tenant_id
    oldest = connection.scalar(select(func.min(outcomes.c.minute)).where(ours, outcomes.c.minutes == HOUR))
    if oldest is None or (60 * (end := oldest + HOUR) > before and excess_bytes <= 0):
        return False
    count = _delete(connection, outcomes, ours, outcomes.c.minutes.in_((1, HOUR)), outcomes.c.minute < end)
    # A stream's latest run may go on after any pause, and its earlier frames would be counted again.
    later = runs.alias()
    is_later = (later.c.minute > runs.c.minute) | ((later.c.minute == runs.c.minute) & (later.c.run > runs.c.run))
    is_over = select(later).where(later.c.stream_id == runs.c.stream_id, is_later).exists()
    count += _delete(connection, runs, _of_tenant(runs, tenant_id), runs.c.minute < end, is_over)
    add_rows(connection, tenant_id, outcome_rows=-count)
    is_job = streams.c.name.contains(f"/{INTERNAL_PREFIX}")
    has_run = select(runs).where(runs.c.stream_id == streams.c.id, runs.c.minute >= end).exists()
    _forget_streams(connection, tenant_id, is_job & ~has_run)
    return True


def trim_uptime(connection: Connection, tenant_id: int, before: float, excess_bytes: int) -> bool:
    of_conditions, of_changes = _of_tenant(conditions, tenant_id), _of_tenant(camera_changes, tenant_id)
    later = camera_changes.alias()
    next_change = select(func.min(later.c.at)).where(
        later.c.stream_id == camera_changes.c.stream_id, later.c.at > camera_changes.c.at
    )
    replaced_at = next_change.scalar_subquery()
    ends = [select(conditions.c.until).where(of_conditions), select(replaced_at).where(of_changes, replaced_at > 0)]
    if excess_bytes <= 0:
        ends = [
            ends[0].where(conditions.c.until < before),
            ends[1].where(camera_changes.c.at < before, replaced_at < before),
        ]
    most = min(math.ceil(excess_bytes / _UPTIME_BYTES), _ROWS_A_STEP) if excess_bytes > 0 else _ROWS_A_STEP
    if oldest := connection.scalars(union_all(*ends).order_by("until").limit(most)).all():
        count = _delete(connection, conditions, of_conditions, conditions.c.until <= oldest[-1])
        count += _delete(connection, camera_changes, of_changes, replaced_at <= oldest[-1])
        add_rows(connection, tenant_id, uptime_rows=-count)
        # So that what is gone does not read as an outage.
        is_earlier = (report_sizes.c.tenant_id == tenant_id, report_sizes.c.uptime_since < oldest[-1])
        connection.execute(update(report_sizes).where(*is_earlier).values(uptime_since=oldest[-1]))
    else:
        _forget_streams(connection, tenant_id, streams.c.last_at < before)
    return bool(oldest)


def forget_tenant(connection: Connection, tenant_id: int) -> None:
    """Call it once both kinds are trimmed to nothing."""
    connection.execute(delete(report_sizes).where(report_sizes.c.tenant_id == tenant_id))


def _forget_streams(connection: Connection, tenant_id: int, are_gone: ColumnElement[bool]) -> None:
    gone = select(streams.c.id).where(streams.c.tenant_id == tenant_id, are_gone)
    for some in chunks(connection.scalars(gone).all()):
        counts = [_delete(connection, each, each.c.stream_id.in_(some)) for each in (runs, camera_changes)]
        add_rows(connection, tenant_id, outcome_rows=-counts[0], uptime_rows=-counts[1])
        _delete(connection, streams, streams.c.id.in_(some))


def _of_tenant(table: Table, tenant_id: int) -> ColumnElement[bool]:
    return table.c.stream_id.in_(select(streams.c.id).where(streams.c.tenant_id == tenant_id))


def _delete(connection: Connection, table: Table, *where: ColumnElement[Any]) -> int:
    return connection.execute(delete(table).where(*where)).rowcount
