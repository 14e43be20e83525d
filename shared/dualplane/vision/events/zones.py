"""Who is in a zone. Detectors jitter, miss objects and swap ids, and none of that is an event. Pure."""

import functools
import math
from collections.abc import Iterable, Sequence

from dualplane.schemas.site.spec import ZoneSpec
from dualplane.schemas.wire.checkpoint import Box, Occupant
from dualplane.schemas.wire.results import Event
from dualplane.vision.events.geometry import anchor_in_frame, counts_for, is_inside, margin, overlap, way_from_edge
from dualplane.vision.events.reporting import RawEvent
from dualplane.vision.tracking.history import SLOW_CAMERA_S
from dualplane.vision.tracking.sightings import Sighting

MAX_OCCUPANTS = 200

_MISSES_TO_LEAVE = 2
_UNSEEN_S = 2.0
_HIDDEN_S = 6.0
"""For an object in whose place another of its label stands."""
_PARKED_AFTER_S = 5.0
_PARKED_UNSEEN_S = 60.0
"""What stood still, and vanished without moving, is most likely hidden or missed."""
_ON_THE_WAY = (0.0, 0.25, 0.5, 0.75)
_SAME_PLACE = 0.7
_SAME_OBJECT = 0.5
_REAPPEARS_WITHIN = 1.7
"""Of its own width. With slow frames a newcomer is first seen well inside the zone too, so this shrinks."""
_REAPPEARS_HALF_S = 0.33
_HEIGHT_WEIGHT = 1.4


def update_zone(
    name: str,
    zone: ZoneSpec,
    before: Sequence[Occupant],
    sightings: Sequence[Sighting],
    now_s: float,
    step_s: float,
    *,
    is_still: bool,
    cooling: Iterable[str],
) -> tuple[list[Occupant], list[RawEvent]]:
    """`step_s` is the time since the last frame. A still frame adds time to a miss, but is no further one.

    `cooling` has the types of event whose cool-down runs.
    """
    is_muted = functools.partial(_is_muted, zone, set(cooling))
    unmatched = {seen.track_id: seen for seen in sightings}
    visits = [(occupant, unmatched.pop(occupant.followed_id, None)) for occupant in before]
    events = []
    for seen in unmatched.values():
        if not (counts_for(zone, seen.label) and _has_come_in(seen, zone)):
            continue
        missing = {n: occupant for n, (occupant, match) in enumerate(visits) if match is None}
        if (n := _predecessor(seen, zone, missing, now_s, step_s)) is not None:
            visits[n] = missing[n], seen
        elif len(visits) < MAX_OCCUPANTS:
            newcomer = _new_occupant(name, zone, seen, now_s, is_muted=is_muted("enter"))
            visits.append((newcomer, seen))
            events.append(_event(newcomer, "enter"))

    staying = []
    for was, match in visits:
        has_left = match is not None and _is_outside(match.box, zone)
        if match and not match.last_box:
            occupant = _seen(was, match, now_s, is_outside=has_left)
        else:
            occupant = was if is_still else was.model_copy(update={"times_missed": was.times_missed + 1})
            has_left = has_left or _is_gone(occupant, sightings, now_s, step_s)
        if has_left:
            events.append(_leave(occupant))
        elif zone.dwell and not occupant.dwelt and occupant.seen_at - occupant.since >= zone.dwell:
            staying.append(occupant.model_copy(update={"dwelt": True}))
            events.append(_event(occupant, "dwell")._replace(is_muted=is_muted("dwell")))
        else:
            staying.append(occupant)
    return staying, events


def cut_short(occupant: Occupant, reason: str) -> RawEvent:
    """The `leave` of a visit whose end was not seen."""
    return _event(occupant, "leave", seen=False, reason=reason)


def _is_muted(zone: ZoneSpec, cooling: set[str], kind: str) -> bool:
    """Notes the event in `cooling`, since it mutes the next one in the same frame too."""
    was_cooling = kind in cooling
    if zone.cooldown:
        cooling.add(kind)
    return was_cooling


def _is_in(box: Box | None, zone: ZoneSpec) -> bool:
    return box is not None and is_inside(anchor_in_frame(box, zone), zone.points)


def _is_outside(box: Box, zone: ZoneSpec) -> bool:
    if _is_in(box, zone):
        return False
    dx, dy = way_from_edge(anchor_in_frame(box, zone), zone.points)
    distance = math.hypot(dx, dy)
    return distance > 0 and distance > margin(box, (dx / distance, dy / distance))


def _has_come_in(seen: Sighting, zone: ZoneSpec) -> bool:
    """It may have come and gone while it was being confirmed."""
    if _is_in(seen.box, zone):
        return not _is_in(seen.last_box, zone)
    if seen.first_box is None:
        return False
    (x1, y1), (x2, y2) = anchor_in_frame(seen.first_box, zone), anchor_in_frame(seen.box, zone)
    return any(is_inside((x1 + (x2 - x1) * share, y1 + (y2 - y1) * share), zone.points) for share in _ON_THE_WAY)


def _predecessor(
    seen: Sighting, zone: ZoneSpec, missing: dict[int, Occupant], now_s: float, step_s: float
) -> int | None:
    """Whose visit this is, if a track has broken: it is in the same place, or has come from nowhere close by."""
    if _is_in(seen.first_box, zone):
        recent = (n for n, each in missing.items() if each.label == seen.label and now_s - each.seen_at <= _HIDDEN_S)
        distance, nearest = min(((_distance(missing[n].box, seen.box), n) for n in recent), default=(math.inf, None))
        if distance < _REAPPEARS_WITHIN / (1 + step_s / _REAPPEARS_HALF_S):
            return nearest
    shared, best = max(((overlap(each.box, seen.box), n) for n, each in missing.items()), default=(0.0, None))
    return best if shared >= _SAME_OBJECT else None


def _distance(old: Box, new: Box) -> float:
    """Of their feet and their heights, in the old box's own size."""
    width, height, new_height = old[2] - old[0], old[3] - old[1], new[3] - new[1]
    if width <= 0 or height <= 0:
        return math.inf
    across, down = (new[0] + new[2] - old[0] - old[2]) / (2 * width), (new[3] - old[3]) / height
    growth = (new_height - height) / max(height, new_height)
    return math.hypot(across, down * _HEIGHT_WEIGHT, growth * _HEIGHT_WEIGHT)


def _new_occupant(name: str, zone: ZoneSpec, seen: Sighting, now_s: float, *, is_muted: bool) -> Occupant:
    """One that was first detected inside has been there while it was confirmed."""
    since = round(now_s - min(seen.age_s, SLOW_CAMERA_S), 5) if _is_in(seen.first_box, zone) else now_s
    return Occupant(
        zone=name,
        track_id=seen.track_id,
        followed_id=seen.track_id,
        label=seen.label,
        box=seen.box,
        rest_box=seen.box,
        rest_since=since,
        since=since,
        seen_at=now_s,
        muted=is_muted,
        last_box=seen.last_box,
    )


def _seen(occupant: Occupant, seen: Sighting, now_s: float, *, is_outside: bool) -> Occupant:
    if is_outside and occupant.interrupted:  # Or the visit would seem to have lasted through the outage.
        return occupant
    changes: dict[str, object] = {"followed_id": seen.track_id, "box": seen.box, "seen_at": now_s}
    changes |= {"times_missed": 0, "interrupted": False, "unwatched_s": 0.0, "last_box": None}
    if overlap(seen.box, occupant.rest_box) < _SAME_PLACE:
        changes |= {"rest_box": seen.box, "rest_since": now_s}
    return occupant.model_copy(update=changes)


def _is_gone(occupant: Occupant, sightings: Sequence[Sighting], now_s: float, step_s: float) -> bool:
    unseen_s = now_s - occupant.seen_at - occupant.unwatched_s
    if unseen_s <= _UNSEEN_S or occupant.times_missed < (1 if step_s >= SLOW_CAMERA_S else _MISSES_TO_LEAVE):
        return False
    if occupant.seen_at - occupant.rest_since >= _PARKED_AFTER_S:
        return unseen_s > _PARKED_UNSEEN_S
    alike = (seen for seen in sightings if seen.label == occupant.label and not seen.last_box)
    return unseen_s > _HIDDEN_S or not any(overlap(seen.box, occupant.box) for seen in alike)


def _leave(occupant: Occupant) -> RawEvent:
    if occupant.interrupted:
        return cut_short(occupant, "it left while the stream was interrupted")
    return _event(occupant, "leave", seen=True)


def _event(occupant: Occupant, kind: str, *, seen: bool | None = None, reason: str | None = None) -> RawEvent:
    seconds = None if kind == "enter" else round(occupant.seen_at - occupant.since, 2)
    about = {"zone": occupant.zone, "label": occupant.label, "track_id": occupant.track_id}
    event = Event(type=kind, seconds=seconds, seen=seen, reason=reason, **about)
    return RawEvent(event, occupant.followed_id, occupant.last_box or occupant.box, occupant.muted)
