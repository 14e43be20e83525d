"""Keeps a row for each stream, with when it existed."""

import json
import math
from collections.abc import Collection, Mapping
from typing import Any

from sqlalchemy import Connection, Row, bindparam, delete, insert, select, update

from dualplane.history.store.periods import Period
from dualplane.history.store.sql import chunks, upsert
from dualplane.history.store.tables import tenants
from dualplane.history.store.tenants import ensure_tenant
from dualplane.history.store.uptime.spells import ONLINE
from dualplane.history.store.uptime.tables import camera_changes, last_note, report_sizes, streams
from dualplane.schemas.names import is_internal, tenant_of
from dualplane.schemas.site.cameras import is_camera
from dualplane.schemas.site.spec import StreamSpec
from dualplane.schemas.units import DAY_S

_RENEW_S = 60.0
_AWAY_S = 3 * _RENEW_S
_MOST_LIFETIMES = 1000

OF_A_PRESENT_TENANT = streams.c.tenant_id.in_(select(tenants.c.id).where(tenants.c.name.is_not(None)))


def add_rows(connection: Connection, tenant_id: int, *, outcome_rows: int = 0, uptime_rows: int = 0) -> None:
    if outcome_rows or uptime_rows:
        added = {"outcome_rows": outcome_rows, "uptime_rows": uptime_rows}
        row = {"tenant_id": tenant_id, "uptime_since": 0.0, **added}
        upsert(connection, report_sizes, [row], lambda new: {key: report_sizes.c[key] + new[key] for key in added})


def known_streams(connection: Connection, tenant_id: int, seen: Mapping[str, Period]) -> dict[str, Row[Any]]:
    """Notes that each was there in its period, and makes the rows that are missing. Returns the rows by name."""

    def find(names: list[str]) -> dict[str, Row[Any]]:
        query = select(streams).where(streams.c.tenant_id == tenant_id)
        return {
            row.name: row for some in chunks(names) for row in connection.execute(query.where(streams.c.name.in_(some)))
        }

    found = find(list(seen))
    widened = [
        {"key": row.id, "first_at": min(row.first_at, seen[name].start), "last_at": max(row.last_at, seen[name].end)}
        for name, row in found.items()
        if seen[name].start < row.first_at or seen[name].end > row.last_at + _RENEW_S
    ]
    _update(connection, widened)
    if missing := [name for name in seen if name not in found]:
        blank = {"tenant_id": tenant_id, "is_camera": False, "lifetimes": "[]"}
        rows = [{**blank, "name": name, "first_at": seen[name].start, "last_at": seen[name].end} for name in missing]
        connection.execute(insert(streams), rows)
        found |= find(missing)
    return found


def note_lifetimes(
    connection: Connection, specs: Mapping[str, StreamSpec], deleted: Collection[str], now: float
) -> None:
    """Call it at least each minute. A stream that is in neither `specs` nor `deleted` stays as it was."""
    by_tenant: dict[str, dict[str, Period]] = {}
    for name in specs:
        if not is_internal(name):
            by_tenant.setdefault(tenant_of(name), {})[name] = Period(now, now)
    for tenant, seen in by_tenant.items():
        known_streams(connection, ensure_tenant(connection, tenant), seen)
    changed = []
    for row in connection.execute(select(streams).where(OF_A_PRESENT_TENANT)).all():
        spec = specs.get(row.name)
        if is_internal(row.name) or not (spec or row.name in deleted):
            continue
        camera = bool(spec.source and is_camera(spec.source)) if spec else row.is_camera
        lifetimes = _with_change(row, spec is not None, now)
        if (camera, lifetimes) != (row.is_camera, row.lifetimes):
            changed.append({"key": row.id, "is_camera": camera, "lifetimes": lifetimes})
        if row.is_camera and not camera:
            _end_camera_state(connection, row, now)
    _update(connection, changed)


def unchanged_until(connection: Connection, now: float) -> float:
    """Up to when the streams are known to have been as they were last noted: now, unless we were away. Notes `now`."""
    noted_at = connection.scalar(select(last_note.c.at))
    connection.execute(delete(last_note))
    connection.execute(insert(last_note), {"at": now})
    return now if noted_at is None or now - noted_at < _AWAY_S else float(noted_at)


def long_unseen(connection: Connection, now: float) -> list[str]:
    """Those that still exist here, though for a day they were in no report. The cluster forgets a deletion by then."""
    query = select(streams.c.name).where(OF_A_PRESENT_TENANT, streams.c.last_at < now - DAY_S)
    return list(connection.scalars(query.where(streams.c.lifetimes.endswith("null]]"))))


def lifetimes_of(row: Row[Any]) -> list[Period]:
    """The first goes back to the stream's first report, in case it was made while the history was not running."""
    pairs = enumerate(json.loads(row.lifetimes))
    return [
        Period(start if n else min(start, row.first_at), math.inf if end is None else end) for n, (start, end) in pairs
    ]


def _end_camera_state(connection: Connection, row: Row[Any], now: float) -> None:
    """For a stream that has no camera any more, whose last state would otherwise hold for ever."""
    upsert(connection, camera_changes, [{"stream_id": row.id, "at": now, "state": ONLINE, "reason": ""}])
    add_rows(connection, row.tenant_id, uptime_rows=1)


def _with_change(row: Row[Any], exists: bool, now: float) -> str:
    pairs = json.loads(row.lifetimes)
    is_open = bool(pairs) and pairs[-1][1] is None
    if exists and not is_open:
        pairs.append([now, None])
    elif is_open and not exists:  # If we were away, it may have gone long ago.
        pairs[-1][1] = now if now - row.last_at < _AWAY_S else row.last_at
    if len(pairs) > _MOST_LIFETIMES:
        del pairs[1]
    return json.dumps(pairs)


def _update(connection: Connection, rows: list[dict[str, Any]]) -> None:
    if rows:
        connection.execute(update(streams).where(streams.c.id == bindparam("key")), rows)
