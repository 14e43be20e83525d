"""The stage `track`: follows a stream's objects from frame to frame, across runs and outages. Pure."""

from typing import Any

from dualplane.schemas.wire.checkpoint import MAX_TRACKED_SEQ, TrackerPosition, Tracking
from dualplane.schemas.wire.results import OK, STILL, Result
from dualplane.vision.detections import DetectionArrays
from dualplane.vision.events.detect import OUTAGE_S
from dualplane.vision.filters import Filter
from dualplane.vision.tracking.tracker import Selection, Tracker
from dualplane.worker.stages.base import OrderedFrame, OrderedStage

_RUNS_REMEMBERED = 8
_MOST_FRAMES_BETWEEN_RUNS = 10_000
_MOST_FRAMES_PREDICTED = 20
_PREDICTABLE_S = 5.0
"""After a longer outage only what has stayed in its place is the same object."""
_OUTAGE_IN_FRAMES = 2.5
_USUAL_FRAME_S = 0.2
_LEAST_FRAME_S = 1 / 65
"""Frames that are closer were held up together. If they all are, they lack the time at which they were filmed."""
_FRAMES_IN_MEAN = 30


class TrackStage(OrderedStage):
    """Leaves one detection for each object, with its track's id and label, and takes out weak and hidden ones."""

    name = "track"

    def __init__(self, saved: Tracking) -> None:
        self._position = saved.position
        self._tracker = Tracker(saved.tracker) if saved.tracker else None

    def wants(self, frame: OrderedFrame) -> bool:
        return bool(frame.to_track or self._tracker or self._position)

    def run(self, frame: OrderedFrame) -> None:
        result, given = frame.result, frame.to_track
        frame.has_tracker = bool(given or self._tracker)
        size = result.width or 1, result.height or 1
        if self._is_stranded(frame):
            frame.is_stranded = True
            if given:
                found = DetectionArrays.of(given.detections)
                shown = Filter(frame.spec, *size).shown(found, found.reaching(given.threshold, frame.spec.thresholds))
                frame.result = result.model_copy(update={"detections": found.build(shown)})
            return
        if result.status == OK and given:
            self._tracker = self._tracker or Tracker()
            number, frame_s = self._step(frame, self._tracker)
            rules = Filter(frame.spec, *size)
            wanted = Selection(given.threshold, frame.spec.thresholds, rules.hides if rules.goes_by_label else None)
            detections, frame.sightings = self._tracker.update(number, given.detections, wanted, size, frame_s)
            frame.result = result.model_copy(update={"detections": detections})
        elif result.status == STILL and self._tracker:
            frame.sightings = self._tracker.rest(*self._step(frame, self._tracker))
        if frame.is_last and self._tracker:
            frame.departures = self._tracker.finish()
        if frame.is_last or not frame.spec.tracked:
            self._tracker = None

    def state(self) -> dict[str, Any]:
        return {"position": self._position, "tracker": self._tracker and self._tracker.state()}

    @property
    def is_empty(self) -> bool:
        return not (self._tracker and self._tracker.has_tracks)

    def _is_stranded(self, frame: OrderedFrame) -> bool:
        if (at := self._position) is None:
            return False
        if frame.result.run == at.run:
            return frame.result.seq <= at.seq
        has_ended = frame.is_left_over or frame.result.run in at.earlier_runs
        return has_ended and (frame.result.captured_at or 0.0) <= (at.captured_at or 0.0)

    def _step(self, frame: OrderedFrame, tracker: Tracker) -> tuple[int, float]:
        """Moves on to the frame. Gives the tracker's number for it, and the time from one number to the next."""
        before = self._position
        self._position = now = _advance(before, frame.result)
        outage_s = _outage_s(before, now) if before else None
        if outage_s is not None and not 0 <= outage_s <= _PREDICTABLE_S:
            tracker.hold_still(until=now.number)
        else:
            tracker.shorten_gap(until=now.number, most_frames=_MOST_FRAMES_PREDICTED)
        frame.number, frame.after_outage = now.number, outage_s is not None
        measured_s = before.frame_s if before and frame.after_outage else now.frame_s
        return now.number, _frame_s(measured_s or 0.0, now.mean_frame_s or 0.0, frame.spec.declared_fps)


def _frame_s(measured_s: float, mean_s: float, declared_fps: float | None) -> float:
    """A camera may be slower than the stream's `fps`, and is never faster."""
    if declared_fps:
        return max(measured_s, 1 / declared_fps)
    return next((each for each in (measured_s, mean_s) if each >= _LEAST_FRAME_S), _USUAL_FRAME_S)


def _mean_frame_s(mean_s: float | None, frame_s: float | None, number: int) -> float | None:
    if frame_s is None or frame_s >= OUTAGE_S:
        return mean_s
    return frame_s if mean_s is None else mean_s + (frame_s - mean_s) / min(number + 1, _FRAMES_IN_MEAN)


def _advance(before: TrackerPosition | None, result: Result) -> TrackerPosition:
    run, seq, captured_at = result.run, result.seq, result.captured_at
    next_seq, passed_over = (before.seq + 1, before.passed_over) if before and before.run == run else (0, (0, 0))
    if result.leg > next_seq:
        passed_over = (next_seq, result.leg)
    if before is None:
        return TrackerPosition(run=run, seq=seq, number=seq, captured_at=captured_at, passed_over=passed_over)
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
        run=run,
        seq=seq,
        number=number,
        captured_at=captured_at,
        frame_s=frame_s,
        mean_frame_s=_mean_frame_s(before.mean_frame_s, frame_s, before.number),
        earlier_runs=earlier_runs,
        passed_over=passed_over,
    )


def _outage_s(before: TrackerPosition, now: TrackerPosition) -> float | None:
    """For how long nothing was seen, unless that is just the stream's pace."""
    elapsed_s = _elapsed_s(before.captured_at, now.captured_at)
    unusual = elapsed_s > _OUTAGE_IN_FRAMES * before.frame_s if before.frame_s else now.seq > before.seq + 1
    return elapsed_s if now.run != before.run or (unusual and elapsed_s >= OUTAGE_S) else None


def _elapsed_s(start: float | None, end: float | None) -> float:
    """Rounded, or the last bits of a Unix time would decide, and a recording would not always give the same."""
    return 0.0 if start is None or end is None else round(min(max(end - start, -1e9), 1e9), 5)
