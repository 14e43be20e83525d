"""What zones and lines are told of an object, and where its path goes before and after it is seen. Pure."""

import math
from typing import NamedTuple

from dualplane.schemas.wire.checkpoint import Box
from dualplane.vision.tracking.boxes import BORDER
from dualplane.vision.tracking.history import TrackHistory

Pair = tuple[float, float]

_MOVED = 0.2
"""Of its own size. A box jitters by less."""
_ENTRY_S = 3.0
"""What takes longer to move was standing at the border, and not coming in."""
_EXIT_UNSEEN_S = 0.3
_EXIT_SPEED = 0.25
"""In its own size a second."""
_ENTRY_STEP = 0.4
"""Of its size. What moves so far in a frame can be whole in its first."""
_PARTLY_OUT = (0.05, 0.2)
"""Of its width and height. A tall person's box may touch the border without going over it."""
_UNSEEN_FRAMES = 0.5
"""On average, an object is in view for so long before its first frame and after its last."""


class Sighting(NamedTuple):
    """A confirmed object. Boxes are shares of the frame, and reach beyond it where the object does."""

    track_id: int
    label: str
    box: Box
    has_moved: bool = True
    age_s: float = 0.0
    first_box: Box | None = None
    """Only in its first sighting: where it was first detected."""
    came_from: Box | None = None
    """Only in the first sighting in which it `has_moved`."""
    last_box: Box | None = None
    """Only once it has gone out of sight. Then `box` is where it went."""
    resized_from: Box | None = None
    """Only if it has a new size, which is no movement: its box in this frame at the old one."""


def sighting_of(track: TrackHistory, box: Box, frame_size: Pair, frame_s: float, resized_from: Box | None) -> Sighting:
    """Notes in the track what has been reported."""
    assert track.id is not None
    if resized_from and not track.has_moved:
        track.origin = box
    first_box = None if track.is_reported else track.origin
    came_from = _came_from(track, track.origin, box, frame_size, frame_s) if track.origin else None
    track.is_reported, track.origin = True, None if came_from else track.origin
    return Sighting(
        track.id, track.label, box, track.has_moved, track.age_s, first_box, came_from, resized_from=resized_from
    )


def disappearance_of(track: TrackHistory, box: Box, velocity: Pair) -> Sighting:
    """The departure of an object that is no longer seen. `velocity` is by frame."""
    return _departure(track, box, _onward(box, velocity))


def exit_of(track: TrackHistory, box: Box, velocity: Pair, seq: int, frame_s: float) -> Sighting | None:
    """Its departure, if it was partly over a border when it was first missed, and must be half out by now."""
    if track.unseen_s < _EXIT_UNSEEN_S:
        return None
    frames = seq - track.seen_seq
    for axis, speed in enumerate(velocity):
        low, high = box[axis], box[axis + 2]
        gap, size, travelled = 1 - high if speed > 0 else low, high - low, abs(speed) * frames
        was_partly_out = travelled / track.misses - gap >= _PARTLY_OUT[axis] * size
        if was_partly_out and abs(speed) >= _EXIT_SPEED * size * frame_s and travelled > gap + size / 2:
            return _departure(track, box, _outside(box, axis, speed))
    return None


def _departure(track: TrackHistory, last_box: Box, went_to: Box) -> Sighting:
    assert track.id is not None
    return Sighting(track.id, track.label, went_to, last_box=last_box)


def _came_from(track: TrackHistory, origin: Box, box: Box, frame_size: Pair, frame_s: float) -> Box | None:
    """None until it has moved."""
    dx, dy = _shift(origin, box, 0), _shift(origin, box, 1)
    across, down = dx * frame_size[0], dy * frame_size[1]
    size = math.sqrt((box[2] - box[0]) * frame_size[0] * (box[3] - box[1]) * frame_size[1])
    if math.sqrt(across * across + down * down) < _MOVED * size:
        return None
    if not track.has_appeared or track.age_s > _ENTRY_S:
        return origin
    axis = int(abs(down) > abs(across))
    if (border := _border(origin, axis)) and (inwards := -border * (dx, dy)[axis]) > 0:
        length = box[axis + 2] - box[axis]
        was_cut_off = length - (origin[axis + 2] - origin[axis]) >= inwards / 2
        if was_cut_off or inwards / max(track.hits - 1, 1) >= _ENTRY_STEP * length:
            return _outside(origin, axis, border)
    frames = max(track.age_s / frame_s, 1)
    return _onward(origin, (-dx / frames, -dy / frames))


def _border(box: Box, axis: int) -> int:
    """-1 if only its low side touches the frame's border, 1 if only its high side does, and otherwise 0."""
    return (box[axis + 2] >= 1 - BORDER) - (box[axis] <= BORDER)


def _shift(origin: Box, box: Box, axis: int) -> float:
    """Of its middle. A side that began at the border counts only if it has moved inwards, and the other has not."""
    low, high = box[axis] - origin[axis], box[axis + 2] - origin[axis + 2]
    if not (border := _border(origin, axis)):
        return (low + high) / 2
    free, cut = (low, high) if border > 0 else (high, low)
    return cut / 2 if -border * cut / 2 > abs(free) else free


def _onward(box: Box, velocity: Pair) -> Box:
    return _moved(box, velocity[0] * _UNSEEN_FRAMES, velocity[1] * _UNSEEN_FRAMES)


def _outside(box: Box, axis: int, direction: float) -> Box:
    """Well clear of the frame, and of any line on its border."""
    distance = 1.5 - box[axis] if direction > 0 else -0.5 - box[axis + 2]
    return _moved(box, 0.0, distance) if axis else _moved(box, distance, 0.0)


def _moved(box: Box, dx: float, dy: float) -> Box:
    return box[0] + dx, box[1] + dy, box[2] + dx, box[3] + dy
