"""Works out when a stream was down, and why. Pure.

A stream is down whenever it exists and no frame of that time was looked at. So nothing has to be running to note an
outage, and an outage of the history itself leaves no trace once the reports have been read.
"""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from dualplane.history.store.periods import Period, union, within, without
from dualplane.history.store.uptime.observations import Observed, StreamCondition
from dualplane.schemas.api.history import DownCause
from dualplane.schemas.wire.history import IDLE_REPORT_PERIOD_S, LEAST_DOWN_S, REPORT_PERIOD_S

REPORT_DELAY_S = 2 * REPORT_PERIOD_S
"""What happened longer ago has been reported, unless something is wrong."""
NOTICE_S = 30.0
"""A camera that fails is known to have failed within this time."""

ONLINE: Final = "online"
_NOT_RUN = "no worker ran the stream"
_NOT_READ = "the camera was not being read"
_NONE_SENT = "no frames were sent"


class CameraChange(NamedTuple):
    """The camera was in this state from then until the next change."""

    at: float
    state: str
    reason: str


class Spell(NamedTuple):
    """A period of being down for one cause."""

    period: Period
    cause: DownCause
    reason: str


class Coverage(NamedTuple):
    """When a stream existed, and the parts of that in which it was down."""

    existed: list[Period]
    down: list[Period]


@dataclass
class StreamPast:
    """What is known of one stream in and around the period that is asked about."""

    is_camera: bool = False
    lifetimes: list[Period] = field(default_factory=list)
    observed: list[Observed] = field(default_factory=list)
    changes: list[CameraChange] = field(default_factory=list)
    """Oldest first."""

    def coverage(self, asked: Period, now: float) -> Coverage:
        asked = Period(asked.start, min(asked.end, now))
        watched = self._periods("watched", now)
        if not self.is_camera and any(each.end >= now for each in self._periods("behind", now)):
            # Its producer's clock is slow or it has a backlog, so the frames of the latest time are still to come.
            asked = Period(asked.start, min(asked.end, watched[-1].end if watched else asked.start))
        # Reports also tell of the streams that came and went while the history was not running.
        held = [Period(each.start, each.end) for each in self.observed if each.condition == "held"]
        existed = union([*self.lifetimes, *held, *watched])
        down = [each for each in without(existed, watched) if _is_known_outage(each, now)]
        return Coverage(within(existed, asked), within(down, asked))

    def spells(self, down: Sequence[Period], now: float) -> list[Spell]:
        held = self._periods("held", now)
        losses = sorted({each.kind for each in self.observed if each.condition in ("overloaded", "failed")})
        lost = {(condition, reason): self._periods(condition, now, reason) for condition, reason in losses}
        found = []
        for period in down:
            left = within(held, period)
            found += [Spell(each, "dualplane", _NOT_RUN) for each in without([period], left)]
            for (condition, reason), periods in lost.items():
                cause: DownCause = "failed" if condition == "failed" else "overloaded"
                found += [Spell(each, cause, reason) for part in left for each in within(periods, part)]
                left = without(left, periods)
            found += [spell for part in left for spell in self._without_frames(part)]
        return _joined(sorted(found))

    def _periods(self, condition: StreamCondition, now: float, reason: str = "") -> list[Period]:
        """The latest goes on for as long as its next report is not overdue."""
        delay_s = REPORT_DELAY_S + (IDLE_REPORT_PERIOD_S if condition == "held" else 0.0)
        return union(
            Period(each.start, max(each.end, now) if now <= each.end + each.pause_s + delay_s else each.end)
            for each in self.observed
            if each.kind == (condition, reason)
        )

    def _without_frames(self, period: Period) -> Iterator[Spell]:
        """A failure is noticed some seconds after the last frame, and is the cause of those too."""
        first = bisect.bisect_right(self.changes, period.start, key=lambda each: each.at)
        before = bisect.bisect_left(self.changes, period.end, key=lambda each: each.at)
        state = self.changes[first - 1] if first else CameraChange(period.start, ONLINE, "")
        start = period.start
        for change in self.changes[first:before]:
            if state.state != ONLINE or change.at - start > NOTICE_S:
                yield self._spell(Period(start, change.at), state)
                start = change.at
            state = change
        yield self._spell(Period(start, period.end), state)

    def _spell(self, period: Period, camera: CameraChange) -> Spell:
        if camera.state != ONLINE:
            return Spell(period, "camera", f"{camera.state}: {camera.reason}" if camera.reason else camera.state)
        return Spell(period, "dualplane", _NOT_READ) if self.is_camera else Spell(period, "no_frames", _NONE_SENT)


def _is_known_outage(period: Period, now: float) -> bool:
    """The first frames of a new stream may be waiting for their report."""
    is_too_recent = period.end > now and period.start >= now - REPORT_DELAY_S - LEAST_DOWN_S
    return period.seconds >= LEAST_DOWN_S and not is_too_recent


def _joined(spells: Sequence[Spell]) -> list[Spell]:
    joined: list[Spell] = []
    for spell in spells:
        last = joined[-1] if joined and joined[-1].period.end == spell.period.start else None
        if last and _are_one(last, spell):
            longer = max(last, spell, key=lambda each: each.period.seconds)
            joined[-1] = longer._replace(period=Period(last.period.start, spell.period.end))
        else:
            joined.append(spell)
    return joined


def _are_one(first: Spell, second: Spell) -> bool:
    """Reports are too coarse to tell the cause of a few seconds, so those go to the spell beside them."""
    is_short = min(first.period.seconds, second.period.seconds) <= REPORT_PERIOD_S
    return is_short or (first.cause, first.reason) == (second.cause, second.reason)
