"""Follows a stream's objects from frame to frame, across runs and outages, and gives its results their events. Pure."""

from dualplane.schemas.site.spec import StreamSpec
from dualplane.schemas.wire.checkpoint import MAX_TRACKED_SEQ, Scene, TrackerPosition, Tracking
from dualplane.schemas.wire.results import OFFLINE, OK, STILL, Event, Result
from dualplane.vision.events.detect import OUTAGE_S, detect_events, end_visits, interrupt
from dualplane.vision.tracking.tracker import Tracker

_RUNS_REMEMBERED = 8
_MOST_FRAMES_BETWEEN_RUNS = 10_000
_MOST_FRAMES_PREDICTED = 20
"""Under the tracker's patience, so that an outage ends no track that was in sight."""
_PREDICTABLE_S = 5.0
"""After a longer outage only what has stayed in its place is the same object."""
_OUTAGE_IN_FRAMES = 2.5
_MOST_POSTPONED = 1000


class Follower:
    def __init__(self, state: Tracking) -> None:
        self.events = state.events
        self._position = state.position
        self._tracker = Tracker(state.tracker) if state.tracker else None
        self._scene = state.scene
        self._watching = state.watching
        self._postponed = state.postponed

    @property
    def recency(self) -> tuple[int, int]:
        return (self._position.number if self._position else -1, self.events)

    @property
    def is_empty(self) -> bool:
        """Nothing would be lost with it."""
        return not ((self._tracker and self._tracker.has_tracks) or self._watching.occupants or self._postponed)

    def state(self) -> Tracking:
        return Tracking(
            position=self._position,
            tracker=self._tracker.state() if self._tracker else None,
            scene=self._scene,
            watching=self._watching,
            postponed=self._postponed,
            events=self.events,
        )

    def follow(
        self,
        result: Result,
        spec: StreamSpec,
        track_above: float | None,
        *,
        last: bool,
        sure: bool,
        left_over: bool = False,
    ) -> Result:
        """With `track_above`, the detections include the weak ones. `last` ends a recording.

        Unless it is `sure` that no earlier owner has answered the frame, subscribers may drop it as a repeat.
        """
        if track_above is None and not (self._tracker or self._postponed):
            return result
        if self._is_behind(result, left_over):
            strong = [each for each in result.detections if each.score >= (track_above or 0.0)]
            return result.model_copy(update={"detections": strong})
        self._watching, removed = end_visits(self._watching, "its zone was removed", but_in=spec.zones)
        result, seen = self._see(result, spec, track_above)
        events = [*self._postponed, *removed, *seen]
        if last:
            self._watching, cut_short = end_visits(self._watching, "the recording ended")
            events += cut_short
        if last or not spec.tracked:
            self._tracker, self._scene = None, None
        self._postponed = [] if sure or last or len(events) > _MOST_POSTPONED else events
        if self._postponed or not events:
            return result
        self.events += len(events)
        return result.model_copy(update={"events": [*result.events, *events]})

    def _is_behind(self, result: Result, left_over: bool) -> bool:
        """It was stranded on a broker or in a spool, and later frames have been followed since."""
        if (at := self._position) is None:
            return False
        if result.run == at.run:
            return result.seq <= at.seq
        has_ended = left_over or result.run in at.earlier_runs
        return has_ended and (result.captured_at or 0.0) <= (at.captured_at or 0.0)

    def _see(self, result: Result, spec: StreamSpec, track_above: float | None) -> tuple[Result, list[Event]]:
        if result.status == OK and track_above is not None:
            self._scene = Scene.model_construct(
                detections=result.detections, threshold=track_above, width=result.width, height=result.height
            )
            return self._track(result, self._scene, spec)
        if result.status == STILL and self._scene:
            # Nothing has moved, so it is as if the last frame were seen again: tracks stay alive, and time passes.
            return result, self._track(result, self._scene, spec)[1]
        if result.status == OFFLINE:  # Time in which the camera saw nothing counts for no dwell and no absence.
            self._watching = interrupt(self._watching).model_copy(update={"captured_at": None})
        return result, []

    def _track(self, result: Result, scene: Scene, spec: StreamSpec) -> tuple[Result, list[Event]]:
        self._tracker = self._tracker or Tracker()
        before = self._position
        self._position = now = _advance(before, result)
        outage_s = _outage_s(before, now) if before else None
        if outage_s is not None and not 0 <= outage_s <= _PREDICTABLE_S:
            self._tracker.hold_still(until=now.number)
        else:
            self._tracker.shorten_gap(until=now.number, most_frames=_MOST_FRAMES_PREDICTED)
        tracked = self._tracker.update(now.number, scene.detections, scene.threshold)
        result = result.model_copy(update={"detections": tracked, "width": scene.width, "height": scene.height})
        if not (spec.zones or spec.lines):
            return result, []
        self._watching, events = detect_events(self._watching, spec, result, after_outage=outage_s is not None)
        return result, events


def _advance(before: TrackerPosition | None, result: Result) -> TrackerPosition:
    run, seq, captured_at = result.run, result.seq, result.captured_at
    if before is None:
        return TrackerPosition(run=run, seq=seq, number=seq, captured_at=captured_at)
    elapsed_s, earlier_runs = _elapsed_s(before.captured_at, captured_at), before.earlier_runs
    if run == before.run:
        frames = seq - before.seq
        number, frame_s = before.number + frames, elapsed_s / frames if elapsed_s > 0 else None
    else:
        # By the time that has passed, which also steps over any ids that an owner gave out and did not save.
        frames = round(min(elapsed_s / before.frame_s, _MOST_FRAMES_BETWEEN_RUNS)) if before.frame_s else 1
        number, frame_s = before.number + max(frames, 1), None
        number = number if number <= MAX_TRACKED_SEQ else seq
        earlier_runs = (*earlier_runs, before.run)[-_RUNS_REMEMBERED:]
    return TrackerPosition.model_construct(
        run=run, seq=seq, number=number, captured_at=captured_at, frame_s=frame_s, earlier_runs=earlier_runs
    )


def _outage_s(before: TrackerPosition, now: TrackerPosition) -> float | None:
    """For how long nothing was seen, unless that is just the stream's pace."""
    elapsed_s = _elapsed_s(before.captured_at, now.captured_at)
    unusual = elapsed_s > _OUTAGE_IN_FRAMES * before.frame_s if before.frame_s else now.seq > before.seq + 1
    return elapsed_s if now.run != before.run or (unusual and elapsed_s >= OUTAGE_S) else None


def _elapsed_s(start: float | None, end: float | None) -> float:
    """Rounded, or the last bits of a Unix time would decide, and a recording would not always give the same."""
    return 0.0 if start is None or end is None else round(min(max(end - start, -1e9), 1e9), 5)
