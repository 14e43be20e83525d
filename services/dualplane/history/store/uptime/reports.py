"""Stores workers' reports, and the changes of cameras' states. Storing one again changes nothing."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, delete, insert, select

from dualplane.history.store.rows import LATEST_TIME
from dualplane.history.store.sql import chunks, storable, upsert
from dualplane.history.store.uptime.frame_counting import CountedRun, OutcomeKey, UnreportedFrames
from dualplane.history.store.uptime.observations import LONGEST_PAUSE_S, Observed, merged, observations
from dualplane.history.store.uptime.periods import Period
from dualplane.history.store.uptime.streams import add_rows, stream_ids
from dualplane.history.store.uptime.tables import HOUR, camera_changes, conditions, outcomes, runs
from dualplane.schemas.names import is_internal, job_of, tenant_of
from dualplane.schemas.wire.history import OutcomeReport, OutcomeSpan
from dualplane.schemas.wire.results import Result

_MOST_FRAMES_A_ROW = 2**32
"""A producer chooses its own `seq`, so a gap can be of any size."""

OBSERVED_COLUMNS = [conditions.c[name] for name in ("condition", "reason", "since", "until", "pause_s")]


class _ReportedSpan(NamedTuple):
    stream_id: int
    minute: int
    span: OutcomeSpan


def add_reports(connection: Connection, tenant: str, tenant_id: int, reports: Sequence[OutcomeReport]) -> None:
    reports = [each for each in reports if 0 <= each.since <= each.until <= LATEST_TIME]
    seen: dict[str, Period] = {}
    for report in reports:
        for name in report.streams:
            if tenant_of(name) == tenant and name == storable(name) and (job_of(name) or not is_internal(name)):
                first, last = seen.get(name, (report.since, report.until))
                seen[name] = Period(min(first, report.since), max(last, report.until))
    ids = stream_ids(connection, tenant_id, seen)
    spans: list[_ReportedSpan] = []
    observed = defaultdict[int, list[Observed]](list)
    for report in reports:
        for name in report.streams.keys() & ids.keys():
            spans += [_ReportedSpan(ids[name], int(report.since // 60), each) for each in report.streams[name].spans]
            if not is_internal(name):
                observed[ids[name]] += observations(report, report.streams[name])
    outcome_rows = _count_frames(connection, tenant_id, spans)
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
    ids = stream_ids(connection, tenant_id, {name: Period(now, now) for name, _ in changes})
    rows = [
        {"stream_id": ids[name], "at": at, "state": storable(event.state or ""), "reason": storable(event.reason or "")}
        for (name, at), event in changes.items()
    ]
    same = (camera_changes.c.stream_id == bindparam("stream_id"), camera_changes.c.at == bindparam("at"))
    if new := [row for row in rows if connection.scalar(select(camera_changes.c.state).where(*same), row) is None]:
        connection.execute(insert(camera_changes), new)
        add_rows(connection, tenant_id, uptime_rows=len(new))


def _count_frames(connection: Connection, tenant_id: int, spans: Sequence[_ReportedSpan]) -> int:
    """Returns how many rows that has added."""
    keys = {(each.stream_id, storable(each.span.run)) for each in spans}
    counted: dict[tuple[int, str], CountedRun] = {}
    for some in chunks(sorted(keys)):
        among = (runs.c.stream_id.in_({key[0] for key in some}), runs.c.run.in_({key[1] for key in some}))
        for row in connection.execute(select(runs).where(*among)):
            holes = [UnreportedFrames(*hole) for hole in json.loads(row.holes)]
            counted[row.stream_id, row.run] = CountedRun(row.counted_before, holes)
    new_runs = len(keys - counted.keys())
    changes, minutes = defaultdict[int, Counter[OutcomeKey]](Counter), {}
    for stream_id, minute, span in spans:
        key = (stream_id, storable(span.run))
        counted.setdefault(key, CountedRun()).count(span, minute, changes[stream_id])
        minutes[key] = minute
    rows = [
        {"stream_id": key[0], "run": key[1], "minute": minute}
        | {"counted_before": counted[key].before, "holes": json.dumps(counted[key].holes)}
        for key, minute in minutes.items()
    ]
    upsert(connection, runs, rows, lambda new: {name: new[name] for name in ("counted_before", "holes", "minute")})
    return new_runs + _add_outcomes(connection, tenant_id, changes)


def _add_outcomes(connection: Connection, tenant_id: int, changes: Mapping[int, Counter[OutcomeKey]]) -> int:
    added = Counter[tuple[int, int, int, str, str]]()
    for stream_id, counts in changes.items():
        for (minute, status, reason), frames in counts.items():
            for minutes in (1, HOUR) if frames else ():
                added[minutes, minute - minute % minutes, stream_id, storable(status), storable(reason)] += frames
    key = [outcomes.c[name] for name in ("minutes", "minute", "stream_id", "status", "reason")]
    stored: dict[tuple[object, ...], int] = {}
    for minutes, minute in {each[:2] for each in added}:
        same = (outcomes.c.tenant_id == tenant_id, outcomes.c.minutes == minutes, outcomes.c.minute == minute)
        stored |= {row[1:]: row[0] for row in connection.execute(select(outcomes.c.frames, *key).where(*same))}
    rows = [
        dict(zip((column.name for column in key), each, strict=True))
        | {"tenant_id": tenant_id, "frames": min(max(stored.get(each, 0) + frames, 0), _MOST_FRAMES_A_ROW)}
        for each, frames in added.items()
    ]
    upsert(connection, outcomes, rows, lambda new: {"frames": new.frames})
    return len(added.keys() - stored.keys())


def _add_observed(connection: Connection, observed: Mapping[int, list[Observed]]) -> int:
    """Joins them with the stored ones that they touch. Returns by how many rows the table has grown."""
    stored = defaultdict[int, set[Observed]](set)
    by_start = sorted((min(each.start for each in found), stream_id) for stream_id, found in observed.items())
    for some in chunks(by_start):
        near = (
            conditions.c.stream_id.in_([each[1] for each in some]),
            conditions.c.until >= some[0][0] - LONGEST_PAUSE_S,
        )
        for stream_id, *fields in connection.execute(select(conditions.c.stream_id, *OBSERVED_COLUMNS).where(*near)):
            stored[stream_id].add(Observed(*fields))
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


def _condition_row(stream_id: int, observed: Observed) -> dict[str, object]:
    return {"stream_id": stream_id, **dict(zip((each.name for each in OBSERVED_COLUMNS), observed, strict=True))}
