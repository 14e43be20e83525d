"""Stores workers' reports, and the changes of cameras' states. Storing one again changes nothing."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from sqlalchemy import Connection, bindparam, delete, insert, select

from dualplane.history.store.periods import Period
from dualplane.history.store.rows import LATEST_TIME
from dualplane.history.store.sql import chunks, storable, upsert
from dualplane.history.store.uptime.observations import LONGEST_PAUSE_S, Observed, merged, observations
from dualplane.history.store.uptime.outcome_rows import ReportedSpan, count_frames
from dualplane.history.store.uptime.streams import add_rows, known_streams
from dualplane.history.store.uptime.tables import camera_changes, conditions
from dualplane.schemas.names import is_internal, job_of, tenant_of
from dualplane.schemas.wire.history import OutcomeReport
from dualplane.schemas.wire.results import Result

_NOTED_WITHIN_S = 60.0
"""The history learns of a new stream within this time."""

OBSERVED_COLUMNS = [conditions.c[name] for name in ("condition", "reason", "since", "until", "pause_s")]


def add_reports(connection: Connection, tenant: str, tenant_id: int, reports: Sequence[OutcomeReport]) -> None:
    reports = [each for each in reports if 0 <= each.since <= each.until <= LATEST_TIME]
    seen: dict[str, Period] = {}
    for report in reports:
        for name in report.streams:
            if tenant_of(name) == tenant and name == storable(name) and (job_of(name) or not is_internal(name)):
                first, last = seen.get(name, (report.since, report.until))
                seen[name] = Period(min(first, report.since), max(last, report.until))
    known = known_streams(connection, tenant_id, seen)
    spans: list[ReportedSpan] = []
    observed = defaultdict[int, list[Observed]](list)
    for report in reports:
        for name in report.streams.keys() & known.keys():
            stream, reported = known[name], report.streams[name]
            for span in reported.spans:
                began_at = report.since - (span.first or span.before) * (reported.frame_s or 0.0)
                is_older = not is_internal(name) and began_at < stream.first_at - _NOTED_WITHIN_S
                spans.append(ReportedSpan(stream.id, int(report.since // 60), span, is_older))
            if not is_internal(name):
                observed[stream.id] += observations(report, reported)
    outcome_rows = count_frames(connection, tenant_id, spans)
    add_rows(connection, tenant_id, outcome_rows=outcome_rows, uptime_rows=_add_observed(connection, observed))


def add_camera_changes(
    connection: Connection, tenant: str, tenant_id: int, results: Iterable[Result], now: float
) -> None:
    changes = {
        (storable(result.stream), min(max(result.captured_at or now, 0.0), LATEST_TIME)): event
        for result in results
        for event in result.events
        if event.state and tenant_of(result.stream) == tenant and not is_internal(result.stream)
    }
    if not changes:
        return
    known = known_streams(connection, tenant_id, {name: Period(now, now) for name, _ in changes})
    rows = [
        {"stream_id": known[name].id, "at": at}
        | {"state": storable(event.state or ""), "reason": storable(event.reason or "")}
        for (name, at), event in changes.items()
    ]
    same = (camera_changes.c.stream_id == bindparam("stream_id"), camera_changes.c.at == bindparam("at"))
    if new := [row for row in rows if connection.scalar(select(camera_changes.c.state).where(*same), row) is None]:
        connection.execute(insert(camera_changes), new)
        add_rows(connection, tenant_id, uptime_rows=len(new))


def _add_observed(connection: Connection, observed: Mapping[int, list[Observed]]) -> int:
    """Joins them with the stored ones that they touch. Returns by how many rows the table has grown."""
    stored = _stored_near(connection, observed)
    gone, new = [], []
    for stream_id, found in observed.items():
        wanted = set(merged([*stored[stream_id], *(each._replace(reason=storable(each.reason)) for each in found)]))
        gone += [_condition_row(stream_id, each) for each in stored[stream_id] - wanted]
        new += [_condition_row(stream_id, each) for each in wanted - stored[stream_id]]
    if gone:
        connection.execute(
            delete(conditions).where(*(each == bindparam(each.name) for each in conditions.primary_key)), gone
        )
    upsert(connection, conditions, new)
    return len(new) - len(gone)


def _stored_near(connection: Connection, observed: Mapping[int, list[Observed]]) -> dict[int, set[Observed]]:
    """Streams are read together only if their times are alike, or one old recording would load the past of all."""
    by_hour = defaultdict[float, list[tuple[float, int]]](list)
    for stream_id, found in observed.items():
        start = min(each.start for each in found)
        by_hour[start // 3600].append((start, stream_id))
    stored = defaultdict[int, set[Observed]](set)
    for some in (some for alike in by_hour.values() for some in chunks(alike)):
        starts, ids = zip(*some, strict=True)
        near = (conditions.c.stream_id.in_(ids), conditions.c.until >= min(starts) - LONGEST_PAUSE_S)
        for stream_id, *fields in connection.execute(select(conditions.c.stream_id, *OBSERVED_COLUMNS).where(*near)):
            stored[stream_id].add(Observed(*fields))
    return stored


def _condition_row(stream_id: int, observed: Observed) -> dict[str, object]:
    return {"stream_id": stream_id, **dict(zip((each.name for each in OBSERVED_COLUMNS), observed, strict=True))}
