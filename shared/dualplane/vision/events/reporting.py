"""Completes a frame's events with their boxes and their zones' occupancy, and sets the muted ones apart. Pure."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from dualplane.schemas.wire.checkpoint import Box, RegionState, Tracking
from dualplane.schemas.wire.results import Detection, Event

FrameSize = tuple[int, int]


class RawEvent(NamedTuple):
    """An event as its zone or line gives it."""

    event: Event
    followed_id: int
    """The id that the tracker gives its object now."""
    box: Box
    """The tracker's estimate of where that was last seen, in shares of the frame."""
    is_muted: bool = False


class FrameEvents(NamedTuple):
    """What goes into the two fields of a `Result` that have these names."""

    events: list[Event]
    muted: list[Event]


def report_events(
    raw: Sequence[RawEvent], after: RegionState, detections: Sequence[Detection], size: FrameSize | None
) -> FrameEvents:
    """All of a frame's events in one zone have the same occupancy, so their order does not matter to it."""
    reported = FrameEvents([], [])
    if not raw:
        return reported
    occupancy = Counter(each.zone for each in after.occupants)
    detected = {each.track_id: each.box for each in detections}
    for event, followed_id, estimate, is_muted in raw:
        box = detected.get(followed_id) or (size and _in_pixels(estimate, size))
        fields = {"box": box, "occupancy": occupancy[event.zone] if event.zone else None}
        (reported.muted if is_muted else reported.events).append(event.model_copy(update=fields))
    return reported


def last_frame_size(tracking: Tracking) -> FrameSize | None:
    """That of the last frame that was tracked, if it is known."""
    return tracking.tracker.frame_size if tracking.tracker and tracking.tracker.frame_size != (1, 1) else None


def _in_pixels(box: Box, size: FrameSize) -> Box:
    x1, y1, x2, y2 = (round(min(max(share, 0.0), 1.0) * side, 1) for share, side in zip(box, size * 2, strict=True))
    return x1, y1, x2, y2
