"""A stream's final outcomes until they are published, and the checkpoint that goes with them. Pure."""

import itertools
import math
from collections import deque
from collections.abc import Set

from dualplane.schemas.site.cameras import is_camera
from dualplane.schemas.site.spec import StreamSpec
from dualplane.schemas.wire.checkpoint import Checkpoint, TrackerPosition, Tracking
from dualplane.schemas.wire.results import SUBSCRIPTION_FULL, Gap, Result, with_event_ids
from dualplane.worker.stages.base import OrderedFrame
from dualplane.worker.stages.plan import OrderedStages
from dualplane.worker.streams.active_stream import ActiveStream, PendingDelivery, Snapshot
from dualplane.worker.streams.pictures import (
    StreamPictures,
    WaitingPicture,
    events_without,
    is_dwell_near,
    outcome_without,
)

RUNS_REMEMBERED = 8
_RESENT_S = 2.0
"""About so much of a recording is sent again by the ingest service that takes it over."""

MOST_EMBEDDING_VALUES = 400_000
"""Nearly 4 MB. What is unpublished must fit one checkpoint, and twice that one message of results."""


class ResultQueue:
    """Makes outcomes final by running the ordered stages, and knows which must be saved before they are published.

    An event is saved, with the state that gave it, before anyone sees it. So no later owner gives it differently.
    A lossless stream that tracks, or is a recording, saves every outcome so. Others save the rest only now and then.
    An event's picture is published before that, so no checkpoint names a picture that the broker never had.
    """

    def __init__(self, stream: ActiveStream, saved: Checkpoint) -> None:
        self.stream = stream
        self.lag_s = saved.lag_s
        self.unpublished = deque([PendingDelivery(None, saved.unsent, done=True)] if saved.unsent else [])
        stream.held += len(self.unpublished)
        self.embedding_values = _embedding_values(saved.unsent)
        """In the detections of what is unpublished."""
        self.poison = saved.suspicion
        self.refused = {gap.run: gap for gap in saved.refused}
        self.is_blocked = False
        """A full subscription refuses the results of a lossless stream."""
        self.is_stale = True
        """The checkpoint is, and should be saved soon."""
        self.lacks_events = False
        """It lacks some that came through another broker. They are lost if that one and this worker both fail."""
        self.unsaved = 0
        """How many deliveries wait for it to be saved."""
        self._saved: list[PendingDelivery] = []
        """Those in the latest checkpoint."""
        self._answered = dict(saved.answered)
        self._stages = OrderedStages(saved.tracking)
        self.pictures = StreamPictures(stream)
        self.pictures.follow(saved.tracking)
        self._saved_as_complete = saved.complete
        self._inherited_all = saved.complete
        self._maybe_resent = 0 if saved.complete else _most_resent(stream.spec)

    def answered_before(self, run: str) -> int:
        return self._answered.get(run, 0)

    def next_seq(self, run: str) -> int | None:
        """Where the earlier owners stopped. None if one of them crashed, and may have come further than it saved."""
        return self.answered_before(run) if self._inherited_all or run not in self._answered else None

    def catch_up(self, tracking: Tracking) -> bool:
        """With what was tracked through another queue. False if that is nothing newer."""
        if self.stream.is_video_job and tracking.position and tracking.position.run in [*self._answered][:-1]:
            return False
        if is_newer := tracking.recency > (self._stages.number, self._stages.events):
            self.lacks_events |= tracking.events != self._stages.events
            self._stages = OrderedStages(tracking)
            self.pictures.follow(tracking)
            if position := tracking.position:
                for delivery in self.unpublished:
                    delivery.outcomes = [_unless_passed_over(each, position) for each in delivery.outcomes]
        return is_newer

    def finalize(self, delivery: PendingDelivery) -> None:
        """Takes each delivery once, in order."""
        stream, events, was_empty = self.stream, self._stages.events, self._stages.is_empty
        delivery.outcomes = [self._finalize(outcome, delivery) for outcome in delivery.outcomes]
        if delivery.outcomes:
            promised = _saves_all(stream.spec) or (stream.spec.tracked and self._saved_as_complete)
            delivery.unsaved |= promised or self._stages.events > events
            self.unsaved += delivery.unsaved
            self.is_stale |= not (was_empty and self._stages.is_empty)
        delivery.own_image = None
        if delivery.image and isinstance(result := delivery.outcomes[-1], Result):
            stream.snapshot, delivery.image = Snapshot(delivery.image, result, delivery.image_arrived_s), None
        for stage, taken_s in delivery.stage_s.items():
            stream.stats.stage_total_s[stage] += taken_s
        self.unpublished.append(delivery)
        self.embedding_values += _embedding_values(delivery.outcomes)

    @property
    def is_full(self) -> bool:
        return self.embedding_values >= MOST_EMBEDDING_VALUES

    @property
    def has_publishable(self) -> bool:
        return bool(self.unpublished) and not self.unpublished[0].unsaved

    @property
    def needs_saving(self) -> bool:
        """Also what waits for a full subscription, so that it is neither run again nor blamed if the lease ends."""
        return self.is_stale or (self.is_blocked and bool(self.unpublished) and self.unpublished[-1] not in self._saved)

    def publishable(self) -> list[PendingDelivery]:
        """Those before the first that waits to be saved."""
        return list(itertools.takewhile(lambda each: not each.unsaved, self.unpublished))

    def note_published(self, count: int) -> None:
        for _ in range(count):
            delivery = self.unpublished.popleft()
            self.embedding_values -= self.embedding_values and _embedding_values(delivery.outcomes)
            self.is_stale |= delivery.tag is None or delivery in self._saved  # Or the next owner repeats it.
        self.stream.held -= count
        self.stream.stats.has_published |= count > 0

    def refuse(self, outcomes: list[Result | Gap], full: Set[str] | None) -> None:
        """The `full` queues did not take these. If none is known, it may have been any."""
        for outcome in outcomes:
            first, before = _span(outcome)
            queues = sorted(full) if full else None
            if earlier := self.refused.get(outcome.run):
                first = earlier.first
                queues = sorted({*queues, *earlier.queues}) if queues and earlier.queues else None
            elif first is None:
                first = before
            gap = Gap(
                stream=outcome.stream,
                run=outcome.run,
                first=first,
                before=before,
                reason=SUBSCRIPTION_FULL,
                queues=queues,
            )
            self.refused[outcome.run] = gap
            self.is_stale = True
        _forget_oldest(self.refused, 8 * RUNS_REMEMBERED)

    def note_gaps_sent(self, but: Set[str] = frozenset()) -> None:
        """Every other queue has had the gaps."""
        left = {
            run: gap.model_copy(update={"queues": sorted(queues)})
            for run, gap in self.refused.items()
            if (queues := but & set(gap.queues or but))
        }
        self.is_stale |= left != self.refused
        self.refused = left

    def drop_picture(self, picture: WaitingPicture) -> None:
        """Its events go on without it."""
        self.pictures.waiting.remove(picture)
        for delivery in self.unpublished:
            delivery.outcomes = [outcome_without(each, picture.id) for each in delivery.outcomes]
        if (tracking := self._stages.state()).postponed:
            postponed = events_without(tracking.postponed, picture.id)
            self._stages = OrderedStages(tracking.model_copy(update={"postponed": postponed}))

    def prepare_release(self) -> None:
        spec = self.stream.spec
        if spec.motion and (spec.zones or spec.lines) and not self._stages.is_empty:
            self.pictures.leave_for_next_owner()

    def checkpoint(self, *, released: bool = False) -> Checkpoint:
        """One at a time, and only while no picture waits."""
        complete = released or _saves_all(self.stream.spec)
        self._saved_as_complete |= complete
        self._saved, self.is_stale, self.lacks_events = list(self.unpublished), False, False
        return Checkpoint(
            answered=self._answered,
            unsent=[outcome for delivery in self.unpublished for outcome in delivery.outcomes],
            refused=list(self.refused.values()),
            tracking=self._stages.state().model_copy(update={"picture": self.stream.last_image.picture}),
            complete=complete,
            released=released,
            suspicion=self.poison,
            lag_s=self.lag_s,
            fps=self.stream.stats.fps,
            bytes_per_s=self.stream.stats.bytes_per_s,
        )

    def note_saved(self, checkpoint: Checkpoint) -> None:
        self._saved_as_complete = checkpoint.complete
        for delivery in self._saved:
            self.unsaved -= delivery.unsaved
            delivery.unsaved = False

    def _finalize(self, outcome: Result | Gap, delivery: PendingDelivery) -> Result | Gap:
        if outcome.run not in self._answered:
            self.is_stale = True
            if self.stream.is_video_job and (at := self._stages.state().position) and at.run != outcome.run:
                self._stages = OrderedStages(Tracking())  # A job's new run goes back to where nothing was tracked.
        self._answered[outcome.run] = max(_span(outcome)[1], self._answered.pop(outcome.run, 0))
        _forget_oldest(self._answered, RUNS_REMEMBERED)
        if isinstance(outcome, Gap):
            return outcome
        frame = OrderedFrame(outcome, self.stream.spec, delivery.to_track, delivery.is_last, delivery.is_left_over)
        frame.timezone = self.stream.timezone
        frame.may_be_repeat = not self._inherited_all and (delivery.redelivered or self._maybe_resent > 0)
        if self._maybe_resent and delivery.ends_message and not delivery.redelivered:
            self._maybe_resent -= 1
        self.pictures.offer(frame, delivery.own_image)
        delivery.stage_s.update(self._stages.run(frame))
        delivery.unsaved |= self.pictures.take(frame, delivery.own_image, self._stages.number)
        if self.pictures.needs_review(frame) and is_dwell_near(self._stages.state().watching, frame.spec):
            delivery.unsaved |= self.pictures.leave_for_next_owner()  # In case we crash before the `dwell`.
        result = frame.result
        if result.leg and self.stream.spec.delivery == "live":  # So that no reader waits for what it left behind.
            result = result.model_copy(update={"leg": 0})
        return with_event_ids(result) if result.events or result.muted else result


def _unless_passed_over(outcome: Result | Gap, position: TrackerPosition) -> Result | Gap:
    """A broker may fail to confirm a save. Tracking then goes on without those results, and gives its own events."""
    if isinstance(outcome, Gap) or outcome.run != position.run or outcome.seq not in range(*position.passed_over):
        return outcome
    detections = [each.model_copy(update={"track_id": None}) for each in outcome.detections]
    events = [each for each in outcome.events if each.type == "camera"]
    return outcome.model_copy(update={"detections": detections, "events": events, "muted": []})


def _saves_all(spec: StreamSpec) -> bool:
    """A recording's frames may be sent again after they were acknowledged, and must be known as answered."""
    return spec.delivery == "lossless" and (spec.tracked or _is_recording(spec))


def _most_resent(spec: StreamSpec) -> int:
    """How many of the first messages may be second copies. Any producer repeats the one that was not confirmed."""
    return 1 + (math.ceil(_RESENT_S * (spec.declared_fps or 0)) if _is_recording(spec) else 0)


def _is_recording(spec: StreamSpec) -> bool:
    return spec.source is not None and not is_camera(spec.source)


def _embedding_values(outcomes: list[Result | Gap]) -> int:
    results = (each for each in outcomes if isinstance(each, Result))
    return sum(len(found.embedding) for result in results for found in result.detections if found.embedding)


def _span(outcome: Result | Gap) -> tuple[int | None, int]:
    return (outcome.first, outcome.before) if isinstance(outcome, Gap) else (outcome.seq, outcome.seq + 1)


def _forget_oldest(by_run: dict[str, int] | dict[str, Gap], most: int) -> None:
    while len(by_run) > most:
        del by_run[next(iter(by_run))]
