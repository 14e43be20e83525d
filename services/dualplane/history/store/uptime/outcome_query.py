"""Answers questions about what became of the frames."""

import math
from datetime import tzinfo

from sqlalchemy import Connection, RowMapping, func, or_, select, union_all

from dualplane.history.store.rows import LATEST_TIME
from dualplane.history.store.sql import stream_matches
from dualplane.history.store.tables import tenants
from dualplane.history.store.uptime.streams import OF_A_PRESENT_TENANT
from dualplane.history.store.uptime.tables import HOUR, outcomes, streams
from dualplane.schemas.api.history import (
    MAX_ROWS,
    OutcomeQuery,
    OutcomeRow,
    Outcomes,
)
from dualplane.schemas.errors import TooLarge
from dualplane.schemas.local_times import local_time
from dualplane.schemas.names import job_of, job_stream, name_of, tenant_of

_OUTCOMES_BY = {"total": (), "stream": ("stream_id",), "minute": ("minute", "stream_id")}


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
    if len(found) > MAX_ROWS:
        raise TooLarge(f"the answer would have over {MAX_ROWS:,} rows; ask for a shorter period or fewer streams")
    named = [(names.get(row.get("stream_id"), ""), row) for row in found if row["frames"]]
    named.sort(key=lambda each: (each[1].get("minute"), each[0], -each[1]["frames"]))
    return Outcomes(timezone=query.timezone, rows=[_outcome_row(name, row, zone) for name, row in named])


def _outcome_row(name: str, row: RowMapping, zone: tzinfo) -> OutcomeRow:
    """`name` is that of a stream or of a job's stream, and empty in a total."""
    job = job_of(name)
    return OutcomeRow(
        stream=name if name and not job else None,
        job=job,
        start=local_time(60 * row["minute"], zone) if "minute" in row else None,
        status=row["status"],
        reason=row["reason"] or None,
        frames=row["frames"],
    )


def _whole_hours(first: int, before: int) -> list[tuple[int, int, int]]:
    """The minutes as the fewest rows: each range with the length of its rows."""
    start, end = first + -first % HOUR, before - before % HOUR
    return [(1, first, start), (HOUR, start, end), (1, end, before)] if start < end else [(1, first, before)]
