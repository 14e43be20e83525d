"""Counts each frame of a run once, in whatever order and however often it is reported. Pure."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from dualplane.schemas.wire.history import OutcomeSpan

UNKNOWN: Final = "unknown"
_UNREPORTED = "not reported"
_MOST_HOLES = 64


class OutcomeKey(NamedTuple):
    """What frames are counted by. An `ok` frame has an empty reason."""

    minute: int
    status: str
    reason: str


class UnreportedFrames(NamedTuple):
    """They are counted as unknown in that minute, until their report comes."""

    first: int
    before: int
    minute: int | None
    """None for those from before the history began, which are not counted so."""


@dataclass
class CountedRun:
    """Every frame below `before` is counted."""

    before: int = 0
    holes: list[UnreportedFrames] = field(default_factory=list)

    @classmethod
    def joined_at(cls, span: OutcomeSpan) -> "CountedRun":
        """For a run that is older than the history."""
        first = _first_of(span)
        return cls(first, [UnreportedFrames(0, first, None)])

    def count(self, span: OutcomeSpan, minute: int, changes: Counter[OutcomeKey]) -> None:
        first = _first_of(span)
        key = OutcomeKey(minute, span.status, span.reason or "")
        if first > self.before:
            self.holes = [*self.holes, UnreportedFrames(self.before, first, minute)][-_MOST_HOLES:]
            changes[OutcomeKey(minute, UNKNOWN, _UNREPORTED)] += first - self.before
        elif first < self.before:
            self._fill_holes(first, span.before, key, changes)
        changes[key] += max(span.before - max(first, self.before), 0)
        self.before = max(self.before, span.before)

    def _fill_holes(self, first: int, before: int, key: OutcomeKey, changes: Counter[OutcomeKey]) -> None:
        left = []
        for hole in self.holes:
            if (filled := min(hole.before, before) - max(hole.first, first)) <= 0:
                left.append(hole)
                continue
            changes[key] += filled
            if hole.minute is not None:
                changes[OutcomeKey(hole.minute, UNKNOWN, _UNREPORTED)] -= filled
            ends = (hole._replace(before=first), hole._replace(first=before))
            left += [each for each in ends if each.first < each.before]
        self.holes = left[-_MOST_HOLES:]


def _first_of(span: OutcomeSpan) -> int:
    """A gap with no known start may hold frames that a dead worker had answered, so it tells of none."""
    return span.before if span.first is None else min(span.first, span.before)
