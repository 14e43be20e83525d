"""Results with events, and questions about them."""

import itertools
from datetime import UTC, datetime

from dualplane.schemas.api.history import EventQuery
from dualplane.schemas.site.spec import LineSpec, StreamSpec, ZoneSpec
from dualplane.schemas.wire.history import EventPicture
from dualplane.schemas.wire.results import Event, Result

MIDNIGHT = datetime(2026, 5, 4, tzinfo=UTC).timestamp()
HOUR = 3600.0
DOOR = "acme/door"

_seqs = itertools.count(1)


def frame(at_s, *events, stream=DOOR, **fields):
    """A result from so long after `MIDNIGHT`."""
    fields = {"run": "r1", "seq": next(_seqs), "captured_at": MIDNIGHT + at_s, **fields}
    return Result(stream=stream, status="ok", events=list(events), **fields)


def enter(occupancy=1, **fields):
    return Event(**{"type": "enter", "zone": "hall", "label": "person", "occupancy": occupancy, **fields})


def leave(seconds, occupancy=0, **fields):
    return enter(occupancy, type="leave", seconds=seconds, seen=True, **fields)


def cross(direction="left_to_right", **fields):
    return Event(**{"type": "cross", "line": "gate", "label": "person", "direction": direction, **fields})


def picture(number, size_bytes=100, stream=DOOR):
    return EventPicture(id=f"{number:032x}", stream=stream, image=bytes([number % 256]) * size_bytes)


def all_events(streams="acme/*", **fields):
    return EventQuery(**{"streams": streams, "since": 0, "until": 1e12, "limit": 1000, **fields})


def stream_spec(zones=("hall",), lines=("gate",), schedule=None):
    return StreamSpec(
        model="people",
        zones={name: ZoneSpec(points=((0, 0), (1, 0), (1, 1)), schedule=schedule) for name in zones},
        lines={name: LineSpec(points=((0, 0), (1, 1))) for name in lines},
    )
