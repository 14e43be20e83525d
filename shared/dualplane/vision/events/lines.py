"""Who crosses a line. An object that stands on it crosses nothing, however its box jitters. Pure."""

import math
from collections.abc import Sequence

from dualplane.schemas.site.spec import LineSpec, Point
from dualplane.schemas.wire.checkpoint import Box, LineSide
from dualplane.schemas.wire.results import Event
from dualplane.vision.events.geometry import anchor, border_ahead, counts_for, heading, margin, offset
from dualplane.vision.events.reporting import RawEvent
from dualplane.vision.tracking.sightings import Sighting

MAX_SIDES = 500

_FORGET_S = 30.0
_OPEN_END = 0.02
"""A line that ends so near the frame's border goes on beyond it, where objects that it cuts off stand."""


def update_line(
    name: str, line: LineSpec, before: Sequence[LineSide], sightings: Sequence[Sighting], now_s: float
) -> tuple[list[LineSide], list[RawEvent]]:
    """Every object's side is kept, since its label may yet change."""
    sides, events = {side.track_id: side for side in before}, []
    for seen in sightings:
        if not seen.has_moved:
            continue
        was = sides.pop(seen.track_id, None)
        last = (was.x, was.y) if was else seen.came_from and _clear_of(line, seen.came_from)
        point = _clear_of(line, seen.resized_from or seen.box)
        if point and last and _crosses(line, last, point) and counts_for(line, seen.label):
            direction = "left_to_right" if offset(point, *line.points) > 0 else "right_to_left"
            event = Event(type="cross", line=name, direction=direction, label=seen.label, track_id=seen.track_id)
            events.append(RawEvent(event, seen.track_id, seen.last_box or seen.box))
        if place := (seen.resized_from and _clear_of(line, seen.box)) or point or last:
            sides[seen.track_id] = LineSide(line=name, track_id=seen.track_id, x=place[0], y=place[1], seen_at=now_s)
    return [side for side in sides.values() if now_s - side.seen_at <= _FORGET_S][-MAX_SIDES:], events


def _clear_of(line: LineSpec, box: Box) -> Point | None:
    """The box's anchor, unless that is too near the line to be surely on one side."""
    start, end = line.points
    point = _within_ends(anchor(box, line), start, end)
    distance, length = offset(point, start, end), math.dist(start, end)
    sign = math.copysign(1 / length, distance)
    away = (start[1] - end[1]) * sign, (end[0] - start[0]) * sign
    if abs(distance) > margin(box, away):
        return point
    # Between a line and the frame's border there may be no room for the whole margin.
    return point if abs(distance) > max(border_ahead(point, away)[0], 0) else None


def _within_ends(point: Point, start: Point, end: Point) -> Point:
    """What is beyond a border that the line runs into stays on the side on which it passed that border."""
    if 0 <= point[0] <= 1 and 0 <= point[1] <= 1:
        return point
    place = list(point)
    for tip, other in ((start, end), (end, start)):
        way = heading(other, tip)
        gap, axis = border_ahead(tip, way)
        if gap <= _OPEN_END:
            place[axis] = min(place[axis], 1.0) if way[axis] > 0 else max(place[axis], 0.0)
    return place[0], place[1]


def _crosses(line: LineSpec, last: Point, point: Point) -> bool:
    """Through the line itself, and not around one of its ends."""
    start, end = line.points
    before, after = offset(last, start, end), offset(point, start, end)
    if before * after >= 0:
        return False
    along, share = heading(start, end), before / (before - after)
    place = sum((last[axis] + share * (point[axis] - last[axis]) - start[axis]) * along[axis] for axis in (0, 1))
    if place < 0:
        return border_ahead(start, heading(end, start))[0] <= _OPEN_END
    return place <= math.dist(start, end) or border_ahead(end, along)[0] <= _OPEN_END
