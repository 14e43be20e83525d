"""Answers questions about uptime and outcomes."""

import math
from collections.abc import Iterator
from datetime import tzinfo

from sqlalchemy import Connection, func, or_, select, union_all

from dualplane.history.store.rows import LATEST_TIME
from dualplane.history.store.sql import stream_matches
from dualplane.history.store.tables import tenants
from dualplane.history.store.uptime.observations import LONGEST_PAUSE_S, Observed
from dualplane.history.store.uptime.periods import Period, total_s
from dualplane.history.store.uptime.reports import OBSERVED_COLUMNS
from dualplane.history.store.uptime.spells import NOTICE_S, CameraChange, Coverage, StreamPast
from dualplane.history.store.uptime.streams import OF_A_PRESENT_TENANT, lifetimes_of
from dualplane.history.store.uptime.tables import HOUR, camera_changes, conditions, outcomes, report_sizes, streams
from dualplane.schemas.api.history import (
    MAX_ROWS,
    DownSpell,
    HistoryQuery,
    OutcomeQuery,
    OutcomeRow,
    Outcomes,
    StreamUptime,
    Uptime,
)
from dualplane.schemas.errors import TooLarge
from dualplane.schemas.local_times import local_time
from dualplane.schemas.names import job_of, job_stream, name_of, tenant_of

_OUTCOMES_BY = {"total": (), "stream": ("stream_id",), "minute": ("minute", "stream_id")}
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
        _check_size(rows := rows + 1 + len(spells), "spells")
        whole_s, down_s = total_s(existed), total_s(down)
        start, end = (local_time(round(each, 1), zone) for each in (existed[0].start, existed[-1].end))
        times = {
            "up_s": round(whole_s - down_s, 1),
            "down_s": round(down_s, 1),
            "share": round(1 - down_s / whole_s, 6),
        }
        found.append(StreamUptime(stream=name, start=start, end=end, spells=spells, **times))
    return Uptime(timezone=query.timezone, streams=found)


def find_outcomes(connection: Connection, query: OutcomeQuery, zone: tzinfo) -> Outcomes:
    first, before = math.floor(max(query.since, 0) / 60), math.ceil(min(query.until, LATEST_TIME) / 60)
    tenant, chosen = tenant_of(query.streams), stream_matches(streams.c.name, query.streams)
    if not name_of(query.streams).strip("*"):
        chosen = or_(chosen, stream_matches(streams.c.name, job_stream(tenant, "*")))
    names = dict(connection.execute(select(streams.c.id, streams.c.name).where(chosen, OF_A_PRESENT_TENANT)).all())
    tenant_ids = connection.scalars(
        select(tenants.c.id).where(tenants.c.name.in_({*map(tenant_of, names.values())}))
    ).all()
    parts = [
        select(outcomes).where(
            outcomes.c.tenant_id.in_(tenant_ids),
            outcomes.c.minutes == minutes,
            outcomes.c.minute >= start,
            outcomes.c.minute < end,
            outcomes.c.stream_id.in_(select(streams.c.id).where(chosen)),
        )
        for minutes, start, end in ([(1, first, before)] if query.by == "minute" else _whole_hours(first, before))
    ]
    rows = union_all(*parts).subquery()
    keys = [rows.c[name] for name in (*_OUTCOMES_BY[query.by], "status", "reason")]
    summed = select(*keys, func.sum(rows.c.frames).label("frames")).group_by(*keys)
    found = connection.execute(summed.limit(MAX_ROWS + 1)).mappings().all()
    _check_size(len(found), "rows")
    answer = [
        OutcomeRow(
            stream=None if (job := job_of(name := names.get(row.get("stream_id"), ""))) else name or None,
            job=job,
            start=local_time(60 * row["minute"], zone) if "minute" in row else None,
            status=row["status"],
            reason=row["reason"] or None,
            frames=row["frames"],
        )
        for row in sorted(found, key=lambda row: (row.get("minute"), names.get(row.get("stream_id")), -row["frames"]))
        if row["frames"]
    ]
    return Outcomes(timezone=query.timezone, rows=answer)


def _whole_hours(first: int, before: int) -> list[tuple[int, int, int]]:
    """The minutes as the fewest rows: each range with the length of its rows."""
    start, end = first + -first % HOUR, before - before % HOUR
    return [(1, first, start), (HOUR, start, end), (1, end, before)] if start < end else [(1, first, before)]


def _check_size(count: int, what: str) -> None:
    if count > MAX_ROWS:
        raise TooLarge(
            f"the answer would have more than {MAX_ROWS:,} {what}; ask for a shorter period or fewer streams"
        )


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
