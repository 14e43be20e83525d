"""Who is in a zone. Detectors jitter, miss objects and swap ids, and none of that is an event. Pure."""

from collections.abc import Sequence

from dualplane.schemas.site.zones import ZoneSpec
from dualplane.schemas.wire.checkpoint import Occupant
from dualplane.schemas.wire.results import Event
from dualplane.vision.events.geometry import TrackedBox, distance_to_edge, is_inside, overlap

MAX_OCCUPANTS = 200
OUTAGE_S = 1.0
"""A shorter gap in the frames hides no visit's end."""

_EDGE = 0.02
"""An object has left only once it is this far outside."""
_SIGHTINGS_TO_BELIEVE = 2
_SLOW_CAMERA_S = 1.0
"""With frames so far apart, a second sighting may never come."""
_UNSEEN_S = 2.0
_PARKED_AFTER_S = 5.0
_PARKED_UNSEEN_S = 60.0
"""What stood still, and vanished without moving, is most likely hidden or missed."""
_SAME_PLACE = 0.7
_SAME_OBJECT = 0.5


def update_zone(
    name: str, zone: ZoneSpec, before: Sequence[Occupant], sightings: Sequence[TrackedBox], now_s: float, step_s: float
) -> tuple[list[Occupant], list[Event]]:
    """`step_s` is the time since the last frame."""
    needed = 1 if step_s >= _SLOW_CAMERA_S else _SIGHTINGS_TO_BELIEVE
    unclaimed = {sighting.track_id: sighting for sighting in sightings}
    matches = [unclaimed.pop(occupant.followed_id, None) for occupant in before]
    occupants = []
    for occupant, sighting in zip(before, matches, strict=True):
        # A lost track comes back under a new id, in the same place.
        if sighting := sighting or _successor(occupant, zone, unclaimed):
            occupants.append(_seen(occupant, sighting, zone, now_s))
        else:
            occupants.append(occupant.model_copy(update={"times_missed": occupant.times_missed + 1}))
    for sighting in unclaimed.values():
        if (
            len(occupants) < MAX_OCCUPANTS
            and sighting.counts_for(zone)
            and is_inside(sighting.anchor(zone), zone.points)
        ):
            occupants.append(_newcomer(name, sighting, now_s))
    return _judge_all(occupants, zone, needed, now_s)


def pass_time(zone: ZoneSpec, before: Sequence[Occupant], now_s: float) -> tuple[list[Occupant], list[Event]]:
    """Nothing has moved. Who was seen is still there, but that confirms neither a sighting nor a miss."""
    seen = {"seen_at": now_s, "unwatched_s": 0.0}
    occupants = [each if each.times_missed else each.model_copy(update=seen) for each in before]
    return _judge_all(occupants, zone, _SIGHTINGS_TO_BELIEVE, now_s)


def cut_short(occupant: Occupant, reason: str) -> Event:
    """The `leave` of a visit whose end was not seen."""
    return _event(occupant, "leave").model_copy(update={"seen": False, "reason": reason})


def _judge_all(
    occupants: Sequence[Occupant], zone: ZoneSpec, needed: int, now_s: float
) -> tuple[list[Occupant], list[Event]]:
    judged = [_judge(occupant, zone, needed, now_s) for occupant in occupants]
    return [occupant for occupant, _ in judged if occupant], [event for _, event in judged if event]


def _successor(occupant: Occupant, zone: ZoneSpec, unclaimed: dict[int, TrackedBox]) -> TrackedBox | None:
    candidates = (sighting for sighting in unclaimed.values() if sighting.counts_for(zone))
    best = max(candidates, key=lambda sighting: overlap(sighting.box, occupant.box), default=None)
    return unclaimed.pop(best.track_id) if best and overlap(best.box, occupant.box) >= _SAME_OBJECT else None


def _newcomer(zone: str, sighting: TrackedBox, now_s: float) -> Occupant:
    return Occupant(
        zone=zone,
        track_id=sighting.track_id,
        followed_id=sighting.track_id,
        label=sighting.label,
        box=sighting.box,
        rest_box=sighting.box,
        rest_since=now_s,
        since=now_s,
        seen_at=now_s,
        times_inside=1,
    )


def _seen(occupant: Occupant, sighting: TrackedBox, zone: ZoneSpec, now_s: float) -> Occupant:
    point = sighting.anchor(zone)
    inside = is_inside(point, zone.points)
    outside = not inside and distance_to_edge(point, zone.points) > _EDGE
    changes: dict[str, object] = {
        "followed_id": sighting.track_id,
        "box": sighting.box,
        "times_missed": 0,
        "interrupted": occupant.interrupted and outside,
        "times_inside": min(occupant.times_inside + inside, _SIGHTINGS_TO_BELIEVE),
        "times_outside": occupant.times_outside + 1 if outside else 0,
    }
    if not (outside and occupant.interrupted):  # Or the visit would seem to have lasted through the outage.
        changes |= {"seen_at": now_s, "unwatched_s": 0.0}
    if overlap(sighting.box, occupant.rest_box) < _SAME_PLACE:
        changes |= {"rest_box": sighting.box, "rest_since": now_s}
    return occupant.model_copy(update=changes)


def _judge(occupant: Occupant, zone: ZoneSpec, needed: int, now_s: float) -> tuple[Occupant | None, Event | None]:
    parked = occupant.entered and occupant.seen_at - occupant.rest_since >= _PARKED_AFTER_S
    unseen = now_s - occupant.seen_at - occupant.unwatched_s > (_PARKED_UNSEEN_S if parked else _UNSEEN_S)
    if occupant.times_outside >= needed or (unseen and occupant.times_missed >= needed):
        return None, _leave(occupant) if occupant.entered else None
    if not occupant.entered:
        if occupant.times_inside >= needed:
            return occupant.model_copy(update={"entered": True}), _event(occupant, "enter")
    elif zone.dwell and not occupant.dwelt and occupant.seen_at - occupant.since >= zone.dwell:
        return occupant.model_copy(update={"dwelt": True}), _event(occupant, "dwell")
    return occupant, None


def _leave(occupant: Occupant) -> Event:
    if occupant.interrupted:
        return cut_short(occupant, "it left while the stream was interrupted")
    return _event(occupant, "leave").model_copy(update={"seen": True})


def _event(occupant: Occupant, kind: str) -> Event:
    seconds = None if kind == "enter" else round(occupant.seen_at - occupant.since, 2)
    return Event(type=kind, zone=occupant.zone, label=occupant.label, track_id=occupant.track_id, seconds=seconds)
