"""The stage `events`: turns tracked objects into the events of a stream's zones and lines. Pure."""

from typing import Any

from dualplane.schemas.wire.checkpoint import RegionState, Tracking
from dualplane.schemas.wire.results import OFFLINE, Event
from dualplane.vision.events.detect import detect_events, end_visits, interrupt
from dualplane.vision.tracking.sightings import Sighting
from dualplane.worker.stages.base import OrderedFrame, OrderedStage

_MOST_POSTPONED = 1000


class EventsStage(OrderedStage):
    """Keeps the open visits. Events wait for a frame that no subscriber can drop as a repeat."""

    name = "events"

    def __init__(self, saved: Tracking) -> None:
        self._watching = saved.watching
        self._postponed = saved.postponed

    def wants(self, frame: OrderedFrame) -> bool:
        return (frame.has_tracker or bool(self._postponed)) and not frame.is_stranded

    def run(self, frame: OrderedFrame) -> None:
        events = [*self._postponed, *self._new_events(frame)]
        must_wait = frame.may_be_repeat and not frame.is_last and len(events) <= _MOST_POSTPONED
        self._postponed = events if must_wait else []
        if events and not must_wait:
            frame.result = frame.result.model_copy(update={"events": [*frame.result.events, *events]})

    def state(self) -> dict[str, Any]:
        return {"watching": self._watching, "postponed": self._postponed}

    @property
    def is_empty(self) -> bool:
        return not (self._watching.occupants or self._postponed)

    def _new_events(self, frame: OrderedFrame) -> list[Event]:
        spec = frame.spec
        self._watching, events = end_visits(self._watching, "its zone was removed", but_in=spec.zones)
        if frame.sightings is not None and (spec.zones or spec.lines):
            events += self._watch(frame, frame.sightings, after_outage=frame.after_outage)
        elif frame.result.status == OFFLINE:  # Time in which the camera saw nothing counts for no dwell and no absence.
            self._watching = interrupt(self._watching).model_copy(update={"captured_at": None})
        if frame.is_last:
            events += self._watch(frame, frame.departures, after_outage=False) if frame.departures else []
            events += end_visits(self._watching, "the recording ended")[1]
            self._watching = RegionState()
        return events

    def _watch(self, frame: OrderedFrame, sightings: list[Sighting], *, after_outage: bool) -> list[Event]:
        self._watching, events = detect_events(
            self._watching, frame.spec, frame.result, sightings, after_outage=after_outage
        )
        return events
