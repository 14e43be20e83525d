"""Turns workers' reports into the periods in which a stream was run, was watched, or lost its frames. Pure."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from dualplane.schemas.units import DAY_S
from dualplane.schemas.wire.history import LEAST_DOWN_S, OutcomeReport, OutcomeSpan, StreamOutcomes
from dualplane.schemas.wire.results import BAD_FRAME, DROPPED, FAILED, LATE, OK, STILL

StreamCondition = Literal["held", "watched", "behind", "overloaded", "failed"]
"""A worker ran the stream; its frames were looked at; those that were looked at then had an earlier time; they were
late or dropped; they were bad, or the model failed."""

LONGEST_PAUSE_S = 3600.0

_CONDITIONS: dict[str, StreamCondition] = {
    OK: "watched",
    STILL: "watched",
    LATE: "overloaded",
    DROPPED: "overloaded",
    BAD_FRAME: "failed",
    FAILED: "failed",
}
_FRAMES_A_PAUSE = 3
_MOST_AHEAD_S = 3600.0
_MOST_BEHIND_S = DAY_S


class Observed(NamedTuple):
    """A period in one condition. The next of its kind continues it if it starts within `pause_s`."""

    condition: StreamCondition
    reason: str
    start: float
    end: float
    pause_s: float

    @property
    def kind(self) -> tuple[StreamCondition, str]:
        return self.condition, self.reason


def observations(report: OutcomeReport, outcomes: StreamOutcomes) -> Iterator[Observed]:
    frame_s = min(outcomes.frame_s or 0.0, LONGEST_PAUSE_S / _FRAMES_A_PAUSE)
    pause_s = max(LEAST_DOWN_S, _FRAMES_A_PAUSE * frame_s)
    yield Observed("held", "", report.since, report.until, LEAST_DOWN_S)
    for span in outcomes.spans:
        if (condition := _CONDITIONS.get(span.status)) and span.first is not None and not span.frozen:
            reason = "" if condition == "watched" else span.reason or span.status
            times = list(_times_of(span, report, frame_s))
            yield from (Observed(condition, reason, start, end, pause_s) for start, end in times)
            if condition == "watched" and times[-1][1] < report.since - LEAST_DOWN_S:
                yield Observed("behind", "", report.since, report.until, pause_s)


def merged(observed: Iterable[Observed]) -> list[Observed]:
    joined: list[Observed] = []
    for each in sorted(observed):
        last = joined[-1] if joined else None
        if last and last.kind == each.kind and each.start <= last.end + max(last.pause_s, each.pause_s):
            joined[-1] = last._replace(end=each.end, pause_s=each.pause_s) if each.end > last.end else last
        else:
            joined.append(each)
    return joined


def _times_of(span: OutcomeSpan, report: OutcomeReport, frame_s: float) -> Iterator[tuple[float, float]]:
    """When the frames were captured, as events go by that. A stream whose clock is far off is also up as it runs."""
    first, last = span.captured or (0.0, 0.0)
    if is_past := 0 < first <= last <= report.until + _MOST_AHEAD_S:
        yield first, last + frame_s
    if not is_past or last < report.since - _MOST_BEHIND_S:
        yield report.since, report.until
