"""Which image each of a stream's events gets as its picture, and which of those the broker lacks. Pure."""

from dataclasses import dataclass

from dualplane.schemas.site.spec import StreamSpec
from dualplane.schemas.wire.checkpoint import RegionState, Tracking
from dualplane.schemas.wire.results import OFFLINE, OK, STILL, Event, Gap, Result, picture_id
from dualplane.worker.stages.base import OrderedFrame
from dualplane.worker.streams.active_stream import ActiveStream


@dataclass(eq=False)
class WaitingPicture:
    """A frame's image, from when an event names it until the broker has confirmed it."""

    id: str
    image: bytes
    has_run: bool
    """It has been decoded once, and did no harm."""
    message: bytes | None = None
    """Kept for the next try."""


class StreamPictures:
    """A frame without an image, such as a `still` one, gets the last image that ran."""

    def __init__(self, stream: ActiveStream) -> None:
        self.waiting: list[WaitingPicture] = []
        """No checkpoint is saved while there are any."""
        self._stream = stream
        self._last = stream.last_image

    def follow(self, tracking: Tracking) -> None:
        """If another worker has tracked further, our last image is not the last."""
        last, number = self._last, tracking.recency[0]
        if number > last.number:
            last.image, last.picture, last.number = None, tracking.picture, number

    def offer(self, frame: OrderedFrame, image: bytes | None) -> None:
        """Before the ordered stages: says which picture their events get, and gives it to a `camera` event."""
        if not self._stream.takes_pictures:
            return
        frame.has_image = bool(image or self._last.image)
        frame.earlier_picture = self._last.picture
        result = frame.result
        if result.events and (image or result.status in (OFFLINE, STILL)):
            frame.result = result.model_copy(update={"events": frame.with_picture(result.events)})

    def take(self, frame: OrderedFrame, image: bytes | None, number: int) -> bool:
        """After them. Says whether a picture now waits. `number` is the tracker's."""
        last, has_run = self._last, frame.result.status == OK
        last.number = max(last.number, number)
        if image and has_run and not frame.is_stranded and (frame.spec.tracked or frame.spec.source):
            last.image, last.result, last.picture, last.is_reviewed = image, frame.result, None, False
        if frame.is_picture_named and (chosen := image or last.image):
            self.waiting.append(WaitingPicture(picture_id(frame.result), chosen, has_run or not image))
        return frame.is_picture_named

    def needs_review(self, frame: OrderedFrame) -> bool:
        """True once for each image that `still` frames follow, if a zone has a `dwell`."""
        last = self._last
        if frame.result.status != STILL or last.is_reviewed:
            return False
        last.is_reviewed = True
        return any(zone.dwell is not None for zone in frame.spec.zones.values())

    def leave_for_next_owner(self) -> bool:
        """Which may get only `still` frames at first, and has no image for their events. False if there is no need."""
        last = self._last
        if last.picture or not (last.image and last.result) or any(each.image is last.image for each in self.waiting):
            return False
        self.waiting.append(WaitingPicture(picture_id(last.result), last.image, has_run=True))
        return True

    def note_sent(self, picture: WaitingPicture) -> None:
        self.waiting.remove(picture)
        if picture.image is self._last.image:
            self._last.picture = picture.id


def is_dwell_near(watching: RegionState, spec: StreamSpec) -> bool:
    """Whether one can come before the motion gate lets the next image through."""
    if not (motion := spec.motion_options):
        return False
    dwells = ((each, spec.zones[each.zone].dwell) for each in watching.occupants if each.zone in spec.zones)
    soon_s = watching.clock_s + motion.recheck
    return any(not each.dwelt and dwell_s is not None and each.since + dwell_s <= soon_s for each, dwell_s in dwells)


def events_without(events: list[Event], picture: str) -> list[Event]:
    return [each.model_copy(update={"picture": None}) if each.picture == picture else each for each in events]


def outcome_without(outcome: Result | Gap, picture: str) -> Result | Gap:
    if isinstance(outcome, Gap) or not outcome.events:
        return outcome
    return outcome.model_copy(update={"events": events_without(outcome.events, picture)})
