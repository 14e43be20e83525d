"""Events in zones and on lines. Detectors jitter, miss objects and swap ids, and none of that is an event. Pure."""

from collections.abc import Container, Sequence

from dualplane.schemas.site.spec import LineSpec, StreamSpec, ZoneSpec
from dualplane.schemas.wire.checkpoint import LineSide, Occupant, RegionState
from dualplane.schemas.wire.results import STILL, Event, Result
from dualplane.vision.events.geometry import TrackedBox, distance_to_edge, is_inside, offset, overlap

MAX_OCCUPANTS = 200
OUTAGE_S = 1.0
"""A shorter gap in the frames hides no visit's end."""

_EDGE = 0.02
"""An object has left only once it is this far outside."""
_FRAMES_TO_CONFIRM = 2
_SLOW_CAMERA_S = 1.0
"""With frames so far apart, a second detection may never come."""
_UNSEEN_S = 2.0
_PARKED_AFTER_S = 5.0
_PARKED_UNSEEN_S = 60.0
"""What stood still, and vanished without moving, is most likely hidden or missed."""
_SAME_PLACE = 0.7
_SAME_OBJECT = 0.5
MAX_SIDES = 500
_MIN_DISTANCE = 0.02
_FORGET_S = 30.0
_LONGEST_STEP_S = 3600.0


def detect_events(
    state: RegionState, spec: StreamSpec, result: Result, *, after_outage: bool
) -> tuple[RegionState, list[Event]]:
    """One frame's step for all of a stream's zones and lines.

    Time is the sum of the forward steps of `captured_at`, so a clock that is set back undoes nothing.
    """
    clock_s = state.clock_s
    if result.captured_at is not None and state.captured_at is not None:
        clock_s += min(max(result.captured_at - state.captured_at, 0.0), _LONGEST_STEP_S)
    # Rounded, or the last bits of a Unix time would decide, and a recording would not always give the same.
    now_s, step_s = round(clock_s, 5), round(clock_s - state.clock_s, 5)
    if after_outage:
        state = interrupt(state, max(step_s - OUTAGE_S, 0.0))
    width, height = result.width or 1, result.height or 1
    boxes = [
        TrackedBox(each.track_id, each.label, (x1 / width, y1 / height, x2 / width, y2 / height))
        for each in result.detections
        if each.track_id is not None
        for x1, y1, x2, y2 in [each.box]
    ]
    occupants, sides, events = [], [], []
    for name, zone in spec.zones.items():
        inside = [occupant for occupant in state.occupants if occupant.zone == name]
        if result.status == STILL:
            inside, new_events = pass_time(zone, inside, now_s)
        else:
            inside, new_events = update_zone(name, zone, inside, boxes, now_s, step_s)
        occupants += inside
        events += new_events
    for name, line in spec.lines.items():
        beside, new_events = update_line(name, line, [side for side in state.sides if side.line == name], boxes, now_s)
        sides += beside
        events += new_events
    return RegionState(clock_s=clock_s, captured_at=result.captured_at, occupants=occupants, sides=sides), events


def interrupt(state: RegionState, unwatched_s: float = 0.0) -> RegionState:
    """Notes an outage, whose time does not count towards an occupant being unseen."""
    occupants = [
        each.model_copy(update={"interrupted": True, "unwatched_s": round(each.unwatched_s + unwatched_s, 5)})
        for each in state.occupants
    ]
    return state.model_copy(update={"occupants": occupants})


def end_visits(state: RegionState, reason: str, but_in: Container[str] = ()) -> tuple[RegionState, list[Event]]:
    """Gives a `leave` to each object that has entered, and that nobody will see leave."""
    ended = [each for each in state.occupants if each.zone not in but_in]
    if not ended:
        return state, []
    staying = [each for each in state.occupants if each.zone in but_in]
    return state.model_copy(update={"occupants": staying}), [cut_short(each, reason) for each in ended if each.entered]


def update_line(
    name: str, line: LineSpec, before: Sequence[LineSide], boxes: Sequence[TrackedBox], now_s: float
) -> tuple[list[LineSide], list[Event]]:
    """Who crosses a line. An object that stands on it crosses nothing, however its box jitters."""
    start, end = line.points
    sides = {side.track_id: side for side in before}
    events = []
    for tracked in boxes:
        point, was = tracked.anchor(line), sides.pop(tracked.track_id, None)
        if was is None and not tracked.counts_for(line):
            continue
        last = (was.x, was.y) if was else None
        now_offset = offset(point, start, end)
        if abs(now_offset) <= _MIN_DISTANCE:
            if was:
                sides[tracked.track_id] = was.model_copy(update={"seen_at": now_s})
            continue
        sides[tracked.track_id] = LineSide(line=name, track_id=tracked.track_id, x=point[0], y=point[1], seen_at=now_s)
        changed_sides = last is not None and now_offset * offset(last, start, end) < 0
        # Through the line itself, and not around one of its ends.
        if last and changed_sides and offset(start, last, point) * offset(end, last, point) <= 0:
            direction = "left_to_right" if now_offset > 0 else "right_to_left"
            events.append(
                Event(type="cross", line=name, direction=direction, label=tracked.label, track_id=tracked.track_id)
            )
    return [side for side in sides.values() if now_s - side.seen_at <= _FORGET_S][-MAX_SIDES:], events


def update_zone(
    name: str, zone: ZoneSpec, before: Sequence[Occupant], boxes: Sequence[TrackedBox], now_s: float, step_s: float
) -> tuple[list[Occupant], list[Event]]:
    """Who is in a zone. `step_s` is the time since the last frame."""
    needed = 1 if step_s >= _SLOW_CAMERA_S else _FRAMES_TO_CONFIRM
    unmatched = {tracked.track_id: tracked for tracked in boxes}
    matches = [unmatched.pop(occupant.followed_id, None) for occupant in before]
    occupants = []
    for occupant, tracked in zip(before, matches, strict=True):
        # A lost track comes back under a new id, in the same place.
        if tracked := tracked or _successor(occupant, zone, unmatched):
            occupants.append(_seen(occupant, tracked, zone, now_s))
        else:
            occupants.append(occupant.model_copy(update={"times_missed": occupant.times_missed + 1}))
    for tracked in unmatched.values():
        if len(occupants) < MAX_OCCUPANTS and tracked.counts_for(zone) and is_inside(tracked.anchor(zone), zone.points):
            occupants.append(_new_occupant(name, tracked, now_s))
    return _next_events(occupants, zone, needed, now_s)


def pass_time(zone: ZoneSpec, before: Sequence[Occupant], now_s: float) -> tuple[list[Occupant], list[Event]]:
    """Nothing has moved. Who was seen is still there, but that confirms neither a detection nor a miss."""
    seen = {"seen_at": now_s, "unwatched_s": 0.0}
    occupants = [each if each.times_missed else each.model_copy(update=seen) for each in before]
    return _next_events(occupants, zone, _FRAMES_TO_CONFIRM, now_s)


def cut_short(occupant: Occupant, reason: str) -> Event:
    """The `leave` of a visit whose end was not seen."""
    return _event(occupant, "leave").model_copy(update={"seen": False, "reason": reason})


def _next_events(
    occupants: Sequence[Occupant], zone: ZoneSpec, needed: int, now_s: float
) -> tuple[list[Occupant], list[Event]]:
    updated = [_next_event(occupant, zone, needed, now_s) for occupant in occupants]
    return [occupant for occupant, _ in updated if occupant], [event for _, event in updated if event]


def _successor(occupant: Occupant, zone: ZoneSpec, unmatched: dict[int, TrackedBox]) -> TrackedBox | None:
    candidates = (tracked for tracked in unmatched.values() if tracked.counts_for(zone))
    best = max(candidates, key=lambda tracked: overlap(tracked.box, occupant.box), default=None)
    return unmatched.pop(best.track_id) if best and overlap(best.box, occupant.box) >= _SAME_OBJECT else None


def _new_occupant(zone: str, tracked: TrackedBox, now_s: float) -> Occupant:
    return Occupant(
        zone=zone,
        track_id=tracked.track_id,
        followed_id=tracked.track_id,
        label=tracked.label,
        box=tracked.box,
        rest_box=tracked.box,
        rest_since=now_s,
        since=now_s,
        seen_at=now_s,
        times_inside=1,
    )


def _seen(occupant: Occupant, tracked: TrackedBox, zone: ZoneSpec, now_s: float) -> Occupant:
    point = tracked.anchor(zone)
    inside = is_inside(point, zone.points)
    outside = not inside and distance_to_edge(point, zone.points) > _EDGE
    changes: dict[str, object] = {
        "followed_id": tracked.track_id,
        "box": tracked.box,
        "times_missed": 0,
        "interrupted": occupant.interrupted and outside,
        "times_inside": min(occupant.times_inside + inside, _FRAMES_TO_CONFIRM),
        "times_outside": occupant.times_outside + 1 if outside else 0,
    }
    if not (outside and occupant.interrupted):  # Or the visit would seem to have lasted through the outage.
        changes |= {"seen_at": now_s, "unwatched_s": 0.0}
    if overlap(tracked.box, occupant.rest_box) < _SAME_PLACE:
        changes |= {"rest_box": tracked.box, "rest_since": now_s}
    return occupant.model_copy(update=changes)


def _next_event(occupant: Occupant, zone: ZoneSpec, needed: int, now_s: float) -> tuple[Occupant | None, Event | None]:
    parked = occupant.entered and occupant.seen_at - occupant.rest_since >= _PARKED_AFTER_S
    unseen = now_s - occupant.seen_at - occupant.unwatched_s > (_PARKED_UNSEEN_S if parked else _UNSEEN_S)
    if occupant.times_outside >= needed or (unseen and occupant.times_missed >= needed):
        if not occupant.entered:
            return None, None
        if occupant.interrupted:
            return None, cut_short(occupant, "it left while the stream was interrupted")
        return None, _event(occupant, "leave").model_copy(update={"seen": True})
    if not occupant.entered:
        if occupant.times_inside >= needed:
            return occupant.model_copy(update={"entered": True}), _event(occupant, "enter")
    elif zone.dwell and not occupant.dwelt and occupant.seen_at - occupant.since >= zone.dwell:
        return occupant.model_copy(update={"dwelt": True}), _event(occupant, "dwell")
    return occupant, None


def _event(occupant: Occupant, kind: str) -> Event:
    seconds = None if kind == "enter" else round(occupant.seen_at - occupant.since, 2)
    return Event(type=kind, zone=occupant.zone, label=occupant.label, track_id=occupant.track_id, seconds=seconds)
