"""Who crosses a line. An object that stands on it crosses nothing, however its box jitters. Pure."""

from collections.abc import Sequence

from dualplane.schemas.site.zones import LineSpec
from dualplane.schemas.wire.checkpoint import LineSide
from dualplane.schemas.wire.results import Event
from dualplane.vision.events.geometry import TrackedBox, offset

MAX_SIDES = 500

_CLEAR = 0.02
_FORGET_S = 30.0


def update_line(
    name: str, line: LineSpec, before: Sequence[LineSide], sightings: Sequence[TrackedBox], now_s: float
) -> tuple[list[LineSide], list[Event]]:
    start, end = line.points
    sides = {side.track_id: side for side in before}
    events = []
    for sighting in sightings:
        point, was = sighting.anchor(line), sides.pop(sighting.track_id, None)
        if was is None and not sighting.counts_for(line):
            continue
        last = (was.x, was.y) if was else None
        now_offset = offset(point, start, end)
        if abs(now_offset) <= _CLEAR:
            if was:
                sides[sighting.track_id] = was.model_copy(update={"seen_at": now_s})
            continue
        sides[sighting.track_id] = LineSide(
            line=name, track_id=sighting.track_id, x=point[0], y=point[1], seen_at=now_s
        )
        changed_sides = last is not None and now_offset * offset(last, start, end) < 0
        # Through the line itself, and not around one of its ends.
        if last and changed_sides and offset(start, last, point) * offset(end, last, point) <= 0:
            direction = "left_to_right" if now_offset > 0 else "right_to_left"
            events.append(
                Event(type="cross", line=name, direction=direction, label=sighting.label, track_id=sighting.track_id)
            )
    return [side for side in sides.values() if now_s - side.seen_at <= _FORGET_S][-MAX_SIDES:], events
