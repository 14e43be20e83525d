"""Turns results into the rows of events, and those into what they add to the counts. Pure."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

from dualplane.history.store.sql import storable
from dualplane.history.store.tables import QUARTER_S
from dualplane.schemas.names import is_internal, tenant_of
from dualplane.schemas.wire.results import Event, Result, with_event_ids

ZONE: Final = "zone"
LINE: Final = "line"
UNKNOWN: Final = -1
"""The occupancy of an event that gives none."""
LATEST_TIME: Final = 1e11

_CHANGES = {"enter": 1, "leave": -1}
_DIRECTIONS = ("left_to_right", "right_to_left")
_IN_COLUMNS = {"id", "type", "zone", "line", "direction", "label", "captured_at"}
_MAX_OBJECTS = 1_000_000
_MAX_SEQ = 2**63 - 1
_LATE_S = 3600.0
"""An event of another run that is older than this comes from a clock that was set back, and not out of order."""
NO_COUNTS: Final = dict.fromkeys((*_DIRECTIONS, "entries", "exits", "gained_s", "dwell_s", "longest_s", "peak"), 0)
_encode = json.JSONEncoder(separators=(",", ":")).encode

Row = dict[str, Any]


class Series(NamedTuple):
    """What filters know of an event."""

    stream: str
    type: str
    zone: str
    line: str
    direction: str
    label: str
    muted: bool


class Region(NamedTuple):
    """A zone or a line."""

    stream: str
    kind: str
    name: str


class Occupancy(NamedTuple):
    """How many objects are in a zone, and the frame that said so."""

    objects: int = 0
    run: str = ""
    seq: int = 0
    captured_at: float = 0.0


@dataclass(frozen=True, slots=True)
class NewEvent:
    """An event whose values all fit their columns."""

    id: str
    series: Series
    run: str
    seq: int
    captured_at: float
    seconds: float
    occupancy: int
    details: str

    @property
    def region(self) -> Region | None:
        of = self.series
        if of.zone:
            return Region(of.stream, ZONE, of.zone)
        return Region(of.stream, LINE, of.line) if of.line else None


def hashed_id(tenant_id: int, key: Series | Region) -> int:
    """With ids that follow from the names, storing an event needs no look-up."""
    return int.from_bytes(hashlib.blake2b(_encode([tenant_id, *key]).encode(), digest_size=8).digest(), signed=True)


def new_events(tenant: str, results: Iterable[Result], now: float) -> list[NewEvent]:
    """Each id once. Results that name a job or another tenant's stream are left out."""
    found: dict[str, NewEvent] = {}
    for result in map(with_event_ids, results):
        if tenant_of(result.stream) == tenant and not is_internal(result.stream):
            for muted, events in ((False, result.events), (True, result.muted)):
                for event in events:
                    new = _new_event(result, event, now, muted=muted)
                    found.setdefault(new.id, new)
    return list(found.values())


def _new_event(result: Result, event: Event, now: float, *, muted: bool) -> NewEvent:
    captured_at = next(each for each in (event.captured_at, result.captured_at, now) if each is not None)
    seq = result.seq if event.seq is None else event.seq
    fields = {"run": result.run, "width": result.width, "height": result.height, **vars(event), "seq": seq}
    details = {
        key: storable(value) if isinstance(value, str) else value
        for key, value in fields.items()
        if value is not None and key not in _IN_COLUMNS
    }
    names = (result.stream, event.type, event.zone, event.line, event.direction, event.label)
    return NewEvent(
        id=storable(event.id or ""),
        series=Series._make((*(storable(name or "") for name in names), muted)),
        run=storable(result.run),
        seq=min(max(seq, 0), _MAX_SEQ),
        captured_at=min(max(captured_at, 0.0), LATEST_TIME),
        seconds=min(max(event.seconds or 0.0, 0.0), LATEST_TIME),
        occupancy=UNKNOWN if event.occupancy is None else min(max(event.occupancy, 0), _MAX_OBJECTS),
        details=_encode(details),
    )


def added_counts(events: Sequence[NewEvent]) -> dict[tuple[Region, int, str], Row]:
    """By zone or line, quarter hour and label. Adding these up gives the same in any order."""
    added: dict[tuple[Region, int, str], Row] = {}
    simultaneous: Counter[tuple[Region, float]] = Counter()
    for event in events:
        of, region = event.series, event.region
        change = _CHANGES.get(of.type, 0) if of.zone else 0
        if region is None or not (change or (region.kind == LINE and of.direction in _DIRECTIONS)):
            continue
        quarter, into_s = divmod(event.captured_at, QUARTER_S)
        row = added.setdefault((region, int(quarter), of.label), {**NO_COUNTS, "occupancy": UNKNOWN, "last_us": 0})
        if not change:
            row[of.direction] += 1
            continue
        row["entries" if change > 0 else "exits"] += 1
        row["gained_s"] += change * (QUARTER_S - into_s)
        row["peak"] = max(row["peak"], event.occupancy)
        if change < 0:
            row["dwell_s"] += event.seconds
            row["longest_s"] = max(row["longest_s"], event.seconds)
        # A microsecond apart, so that frames which have the same time keep their order, whatever their labels.
        simultaneous[region, event.captured_at] += 1
        if (at_us := int(into_s * 1e6) + simultaneous[region, event.captured_at]) >= row["last_us"]:
            row["occupancy"], row["last_us"] = event.occupancy, at_us
    return added


def occupancy_after(known: Occupancy, event: NewEvent) -> Occupancy:
    """An event that was overtaken by a later one changes nothing."""
    if event.occupancy == UNKNOWN:
        return known._replace(objects=max(known.objects + _CHANGES.get(event.series.type, 0), 0))
    is_late = event.seq < known.seq if event.run == known.run else 0 < known.captured_at - event.captured_at < _LATE_S
    return known if is_late else Occupancy(event.occupancy, event.run, event.seq, event.captured_at)
