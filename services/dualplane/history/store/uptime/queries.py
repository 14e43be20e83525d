"""Answers questions about when streams were up and down."""

from collections.abc import Iterator
from datetime import tzinfo

from sqlalchemy import Connection, func, select

from dualplane.history.store.periods import Period, total_s
from dualplane.history.store.sql import stream_matches
from dualplane.history.store.uptime.observations import LONGEST_PAUSE_S, Observed
from dualplane.history.store.uptime.reports import OBSERVED_COLUMNS
from dualplane.history.store.uptime.spells import NOTICE_S, CameraChange, Coverage, StreamPast
from dualplane.history.store.uptime.streams import OF_A_PRESENT_TENANT, lifetimes_of
from dualplane.history.store.uptime.tables import camera_changes, conditions, report_sizes, streams
from dualplane.schemas.api.history import (
    MAX_ROWS,
    DownSpell,
    HistoryQuery,
    StreamUptime,
    Uptime,
)
from dualplane.schemas.errors import TooLarge
from dualplane.schemas.local_times import local_time

_MARGIN_S = LONGEST_PAUSE_S + 60.0
"""What lies this near to the period bears on its edges."""


def find_coverage(connection: Connection, pattern: str, since: float, until: float, now: float) -> dict[str, Coverage]:
    return {name: past.coverage(asked, now) for name, past, asked in _pasts(connection, pattern, Period(since, until))}


def find_latest_report(connection: Connection, tenant: str) -> float:
    held = select(conditions.c.until).where(conditions.c.stream_id == streams.c.id, conditions.c.condition == "held")
    latest = held.order_by(conditions.c.until.desc()).limit(1).scalar_subquery()
    query = select(func.max(latest)).select_from(streams).where(stream_matches(streams.c.name, f"{tenant}/*"))
    return float(connection.scalar(query.where(OF_A_PRESENT_TENANT)) or 0.0)


def find_uptime(connection: Connection, query: HistoryQuery, zone: tzinfo, now: float) -> Uptime:
    found, rows = [], 0
    for name, past, asked in _pasts(connection, query.streams, Period(query.since, query.until)):
        existed, down = past.coverage(asked, now)
        if not existed:
            continue
        spells = [
            DownSpell(
                start=local_time(round(period.start, 1), zone),
                end=local_time(round(period.end, 1), zone),
                seconds=round(period.seconds, 1),
                cause=cause,
                reason=reason,
                ongoing=period.end >= now,
            )
            for period, cause, reason in past.spells(down, now)
        ]
        rows += 1 + len(spells)
        if rows > MAX_ROWS:
            raise TooLarge(f"the answer would have over {MAX_ROWS:,} spells; ask for a shorter period or fewer streams")
        whole_s, down_s = total_s(existed), total_s(down)
        start, end = (local_time(round(each, 1), zone) for each in (existed[0].start, existed[-1].end))
        times = {
            "up_s": round(whole_s - down_s, 1),
            "down_s": round(down_s, 1),
            "share": round(1 - down_s / whole_s, 6),
        }
        found.append(StreamUptime(stream=name, start=start, end=end, spells=spells, **times))
    return Uptime(timezone=query.timezone, streams=found)


def _pasts(connection: Connection, pattern: str, asked: Period) -> Iterator[tuple[str, StreamPast, Period]]:
    """Each stream by its name, with the part of the period that retention has left."""
    chosen = (stream_matches(streams.c.name, pattern), OF_A_PRESENT_TENANT)
    ids = select(streams.c.id).where(*chosen)
    listed = select(streams, report_sizes.c.uptime_since).where(*chosen)
    listed = listed.outerjoin_from(streams, report_sizes, report_sizes.c.tenant_id == streams.c.tenant_id)
    rows = connection.execute(listed.order_by(streams.c.name)).all()
    pasts = {row.id: StreamPast(row.is_camera, lifetimes_of(row)) for row in rows}

    near = (conditions.c.until >= asked.start - _MARGIN_S, conditions.c.since <= asked.end + _MARGIN_S)
    observed = select(conditions.c.stream_id, *OBSERVED_COLUMNS).where(conditions.c.stream_id.in_(ids), *near)
    for stream_id, *fields in connection.execute(observed):
        pasts[stream_id].observed.append(Observed(*fields))

    earlier = camera_changes.alias()
    in_force = select(func.max(earlier.c.at)).where(earlier.c.stream_id == streams.c.id, earlier.c.at <= asked.start)
    changes = select(camera_changes).join_from(streams, camera_changes, camera_changes.c.stream_id == streams.c.id)
    since = func.coalesce(in_force.correlate(streams).scalar_subquery(), 0)
    changes = changes.where(*chosen, camera_changes.c.at.between(since, asked.end + NOTICE_S))
    for stream_id, *fields in connection.execute(changes.order_by(camera_changes.c.stream_id, camera_changes.c.at)):
        pasts[stream_id].changes.append(CameraChange(*fields))

    for row in rows:
        yield row.name, pasts[row.id], Period(max(asked.start, row.uptime_since or 0.0), asked.end)
