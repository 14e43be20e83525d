"""How far a stream has been answered, and which outcomes must be saved before they are published. Pure."""

import math
from collections.abc import Set

from dualplane.schemas.site.cameras import is_camera
from dualplane.schemas.site.spec import StreamSpec
from dualplane.schemas.wire.checkpoint import Checkpoint, Tracking
from dualplane.schemas.wire.results import SUBSCRIPTION_FULL, Gap, Result, with_event_ids
from dualplane.worker.stages.track import Follower
from dualplane.worker.streams.active_stream import PendingDelivery

_RUNS_REMEMBERED = 8
_RESENT_S = 2.0
"""About so much of a recording is sent again by the ingest service that takes it over."""


class Progress:
    """An event is saved, with the state that gave it, before anyone sees it. So no later owner gives it differently.

    A lossless stream that tracks, or is a recording, saves every outcome so. Others save the rest only now and then.
    """

    def __init__(self, saved: Checkpoint, spec: StreamSpec) -> None:
        self.suspicion = saved.suspicion
        self.refused = {gap.run: gap for gap in saved.refused}
        self.is_stale = True
        """There is news that is worth saving soon."""
        self._answered = dict(saved.answered)
        self._follower = Follower(saved.tracking)
        self._saved_as_complete = saved.complete
        self._inherited_all = saved.complete
        self._maybe_resent = 0 if saved.complete else _most_resent(spec)

    def answered_before(self, run: str) -> int:
        return self._answered.get(run, 0)

    def next_seq(self, run: str) -> int | None:
        """Where the earlier owners stopped. None if one of them crashed, and may have come further than it saved."""
        return self.answered_before(run) if self._inherited_all or run not in self._answered else None

    def catch_up(self, tracking: Tracking) -> bool:
        """With what was followed through another queue. False if that is no news."""
        if is_news := tracking.recency > self._follower.recency:
            self._follower = Follower(tracking)
        return is_news

    def settle(self, slot: PendingDelivery, spec: StreamSpec) -> None:
        """Takes each slot once, in order, and makes its outcomes final."""
        events, was_empty = self._follower.events, self._follower.is_empty
        slot.outcomes = [self._settle(outcome, slot, spec) for outcome in slot.outcomes]
        if slot.outcomes:
            promised = _saves_all(spec) or (spec.tracked and self._saved_as_complete)
            slot.unsaved = promised or self._follower.events > events
            self.is_stale |= not (was_empty and self._follower.is_empty)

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
        _forget_oldest(self.refused, 8 * _RUNS_REMEMBERED)

    def note_told(self, but: Set[str] = frozenset()) -> None:
        """Every other queue has had the gaps."""
        left = {
            run: gap.model_copy(update={"queues": sorted(queues)})
            for run, gap in self.refused.items()
            if (queues := but & set(gap.queues or but))
        }
        self.is_stale |= left != self.refused
        self.refused = left

    def checkpoint(self, spec: StreamSpec, unsent: list[Result | Gap], *, released: bool) -> Checkpoint:
        complete = released or _saves_all(spec)
        self._saved_as_complete |= complete
        self.is_stale = False
        return Checkpoint(
            answered=self._answered,
            unsent=unsent,
            refused=list(self.refused.values()),
            tracking=self._follower.state(),
            complete=complete,
            released=released,
            suspicion=self.suspicion,
        )

    def note_saved(self, checkpoint: Checkpoint) -> None:
        self._saved_as_complete = checkpoint.complete

    def _settle(self, outcome: Result | Gap, slot: PendingDelivery, spec: StreamSpec) -> Result | Gap:
        self.is_stale |= outcome.run not in self._answered
        self._answered[outcome.run] = max(_span(outcome)[1], self._answered.pop(outcome.run, 0))
        _forget_oldest(self._answered, _RUNS_REMEMBERED)
        if isinstance(outcome, Gap):
            return outcome
        sure = self._inherited_all or not (slot.returned or self._maybe_resent)
        if self._maybe_resent and not slot.returned:
            self._maybe_resent -= 1
        return with_event_ids(
            self._follower.follow(outcome, spec, slot.track_above, last=slot.last, sure=sure, left_over=slot.left_over)
        )


def _saves_all(spec: StreamSpec) -> bool:
    """A recording's frames may be sent again after they were acknowledged, and must be known as answered."""
    return spec.delivery == "lossless" and (spec.tracked or _is_recording(spec))


def _most_resent(spec: StreamSpec) -> int:
    """How many of the first frames may be second copies. Any producer repeats the one that was not confirmed."""
    return 1 + (math.ceil(_RESENT_S * (spec.declared_fps or 0)) if _is_recording(spec) else 0)


def _is_recording(spec: StreamSpec) -> bool:
    return spec.source is not None and not is_camera(spec.source)


def _span(outcome: Result | Gap) -> tuple[int | None, int]:
    return (outcome.first, outcome.before) if isinstance(outcome, Gap) else (outcome.seq, outcome.seq + 1)


def _forget_oldest(by_run: dict[str, int] | dict[str, Gap], most: int) -> None:
    while len(by_run) > most:
        del by_run[next(iter(by_run))]
