"""The stage `events`: turns tracked objects into the events of a stream's zones and lines. Pure."""

from typing import Any

from dualplane.schemas.wire.checkpoint import RegionState, Tracking
from dualplane.schemas.wire.results import OFFLINE, OK, Event, Result
from dualplane.vision.events.detect import detect_events, end_visits, follow_schedules, interrupt
from dualplane.vision.events.reporting import FrameEvents, RawEvent, last_frame_size, report_events
from dualplane.vision.tracking.sightings import Sighting
from dualplane.worker.stages.base import OrderedFrame, OrderedStage

_MOST_POSTPONED = 1000


class EventsStage(OrderedStage):
    """Keeps the open visits. Events wait for a frame that no subscriber can drop as a repeat."""

    name = "events"

    def __init__(self, saved: Tracking) -> None:
        self._watching = saved.watching
        self._postponed = FrameEvents(saved.postponed, saved.postponed_muted)
        self._frame_size = last_frame_size(saved)

    def wants(self, frame: OrderedFrame) -> bool:
        return (frame.has_tracker or any(self._postponed)) and not frame.is_stranded

    def run(self, frame: OrderedFrame) -> None:
        result, waiting = frame.result, self._postponed
        if result.status == OK and result.width and result.height:
            self._frame_size = result.width, result.height
        raw = self._new_events(frame)
        if not (raw or any(waiting)):
            return
        new = report_events(raw, self._watching, result.detections, self._frame_size)
        new = new._replace(events=frame.with_picture(new.events))
        if frame.may_be_repeat and not frame.is_last and sum(map(len, (*waiting, *new))) <= _MOST_POSTPONED:
            events, muted = (_with_their_frame(each, result) for each in new)
            self._postponed = FrameEvents([*waiting.events, *events], [*waiting.muted, *muted])
        else:
            self._postponed = FrameEvents([], [])
            events, muted = [*result.events, *waiting.events, *new.events], [*waiting.muted, *new.muted]
            frame.result = result.model_copy(update={"events": events, "muted": muted})

    def state(self) -> dict[str, Any]:
        return {
            "watching": self._watching,
            "postponed": self._postponed.events,
            "postponed_muted": self._postponed.muted,
        }

    @property
    def is_empty(self) -> bool:
        return not (self._watching.occupants or any(self._postponed))

    def _new_events(self, frame: OrderedFrame) -> list[RawEvent]:
        spec = frame.spec
        self._watching, events = end_visits(self._watching, "its zone was removed", but_in=spec.zones)
        self._watching, ended = follow_schedules(self._watching, spec, frame.timezone, frame.result.captured_at)
        events += ended
        if frame.sightings is not None and (spec.zones or spec.lines):
            events += self._watch(frame, frame.sightings, after_outage=frame.after_outage)
        elif frame.result.status == OFFLINE:  # Time in which the camera saw nothing counts for no dwell and no absence.
            self._watching = interrupt(self._watching).model_copy(update={"captured_at": None})
        if frame.is_last:
            events += self._watch(frame, frame.departures, after_outage=False) if frame.departures else []
            events += end_visits(self._watching, "the recording ended")[1]
            self._watching = RegionState()
        return events

    def _watch(self, frame: OrderedFrame, sightings: list[Sighting], *, after_outage: bool) -> list[RawEvent]:
        self._watching, events = detect_events(
            self._watching, frame.spec, frame.timezone, frame.result, sightings, after_outage=after_outage
        )
        return events


def _with_their_frame(events: list[Event], result: Result) -> list[Event]:
    return [each.model_copy(update={"seq": result.seq, "captured_at": result.captured_at}) for each in events]
