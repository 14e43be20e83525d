"""Adds reported frames to the outcomes of their minute and their hour."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, select

from dualplane.history.store.sql import chunks, storable, upsert
from dualplane.history.store.uptime.frame_counting import CountedRun, OutcomeKey, UnreportedFrames
from dualplane.history.store.uptime.tables import HOUR, outcomes, runs
from dualplane.schemas.wire.history import OutcomeSpan

_MOST_FRAMES_A_ROW = 2**32
"""A producer chooses its own `seq`, so a gap can be of any size."""


class ReportedSpan(NamedTuple):
    """A span, with the minute in which it was answered."""

    stream_id: int
    minute: int
    span: OutcomeSpan
    is_older: bool
    """Its run began before the history knew of the stream, as after an upgrade."""


def count_frames(connection: Connection, tenant_id: int, spans: Sequence[ReportedSpan]) -> int:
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
    for stream_id, minute, span, is_older in spans:
        key = (stream_id, storable(span.run))
        if key not in counted:
            counted[key] = CountedRun.joined_at(span) if is_older else CountedRun()
        counted[key].count(span, minute, changes[stream_id])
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
