"""Sums up a tenant's published outcomes as spans, and cuts those into reports for the history. Pure."""

import math
import statistics
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from dualplane.schemas.wire.history import (
    IDLE_REPORT_PERIOD_S,
    LEAST_DOWN_S,
    REPORT_PERIOD_S,
    OutcomeReport,
    OutcomeSpan,
    StreamOutcomes,
)
from dualplane.schemas.wire.reasons import short_reason
from dualplane.schemas.wire.results import DROPPED, OFFLINE, OK, Gap, Result
from dualplane.worker.streams.active_stream import ActiveStream

MOST_SPANS = 5000
"""A report is cut early when it has so many, which keeps its message small."""
_FRAMES_IN_MEDIAN = 15


@dataclass(slots=True)
class _OpenSpan:
    run: str
    first: int | None
    before: int
    status: str
    reason: str | None
    frozen: bool = False
    first_at: float | None = None
    last_at: float | None = None

    def closed(self) -> OutcomeSpan:
        return OutcomeSpan(
            run=self.run,
            first=self.first,
            before=self.before,
            status=self.status,
            reason=self.reason,
            captured=None if self.first_at is None or self.last_at is None else (self.first_at, self.last_at),
            frozen=self.frozen,
        )


class _StreamSpans:
    """Of one stream on one broker."""

    def __init__(self, *, is_running: bool) -> None:
        self.is_running = is_running
        self.spans: list[_OpenSpan] = []
        self.frame_s = deque[float](maxlen=_FRAMES_IN_MEDIAN)
        self._last: _OpenSpan | None = None
        """Also when it has been reported."""

    def add(self, outcomes: Iterable[Result | Gap]) -> int:
        """Runs for every frame. Returns how many spans it began."""
        spans, last, had = self.spans, self._last, len(self.spans)
        for each in outcomes:
            if type(each) is not Result:
                assert isinstance(each, Gap)
                spans.append(_OpenSpan(each.run, each.first, each.before, DROPPED, short_reason(DROPPED, each.reason)))
                continue
            status, seq, at = each.status, each.seq, each.captured_at
            reason = None if status == OK else short_reason(status, each.reason)
            if status == OFFLINE:
                spans.append(_OpenSpan(each.run, seq, seq + 1, status, reason, False, at, at))
                last = None
                continue
            if last and last.run == each.run and seq >= last.before and at is not None and last.last_at is not None:
                step_s = at - last.last_at
                self.frame_s.append(step_s / (seq - last.before + 1))
                is_next = seq == last.before and 0 <= step_s < LEAST_DOWN_S
                is_alike = status == last.status and reason == last.reason and each.frozen == last.frozen
                if is_next and is_alike and spans and spans[-1] is last:
                    last.before, last.last_at = seq + 1, at
                    continue
            last = _OpenSpan(each.run, seq, seq + 1, status, reason, each.frozen, at, at)
            spans.append(last)
        self._last = last
        return len(spans) - had


class TenantOutcomes:
    """What one worker has published for one tenant since its last report."""

    def __init__(self, now: float) -> None:
        """All times are Unix time."""
        self._since = now
        self._streams: dict[ActiveStream, _StreamSpans] = {}
        self._spans = 0

    @property
    def is_empty(self) -> bool:
        return not self._streams

    def start(self, stream: ActiveStream, now: float) -> OutcomeReport | None:
        """Ends a long report first, which would say that the stream had been here without frames."""
        if stream in self._streams:
            return None
        report = self.cut(now) if now - self._since > REPORT_PERIOD_S else None
        self._streams[stream] = _StreamSpans(is_running=True)
        return report

    def add(self, stream: ActiveStream, outcomes: Iterable[Result | Gap]) -> bool:
        """True if a report should be cut now. A confirm can come after the stream has ended."""
        spans = self._streams.get(stream) or self._streams.setdefault(stream, _StreamSpans(is_running=False))
        self._spans += spans.add(outcomes)
        return self._spans >= MOST_SPANS

    def end(self, stream: ActiveStream, now: float) -> OutcomeReport | None:
        """A report of that stream alone."""
        spans = self._streams.pop(stream, None)
        self._spans -= len(spans.spans) if spans else 0
        return self._report({stream: spans}, now) if spans else None

    def tick(self, now: float) -> OutcomeReport | None:
        """`now` is a multiple of the period."""
        return self.cut(now) if self._spans or now % IDLE_REPORT_PERIOD_S == 0 else None

    def cut(self, now: float) -> OutcomeReport | None:
        report = self._report(self._streams, now) if self._streams else None
        self._streams = {stream: each for stream, each in self._streams.items() if each.is_running}
        self._since, self._spans = now, 0
        return report

    def _report(self, streams: dict[ActiveStream, _StreamSpans], now: float) -> OutcomeReport:
        outcomes: dict[str, StreamOutcomes] = {}
        for stream, each in streams.items():
            spans, frame_s = [span.closed() for span in each.spans], _usual_frame_s(stream, each.frame_s)
            each.spans = []
            if other := outcomes.get(stream.name):  # The same stream on another broker.
                spans, frame_s = other.spans + spans, frame_s if spans else other.frame_s
            outcomes[stream.name] = StreamOutcomes(spans=spans, frame_s=frame_s)
        # A worker that was frozen, or whose clock has jumped, does not claim the time in between.
        earliest = (math.ceil(now / IDLE_REPORT_PERIOD_S) - 1) * IDLE_REPORT_PERIOD_S
        return OutcomeReport(since=min(max(self._since, earliest), now), until=now, streams=outcomes)


def _usual_frame_s(stream: ActiveStream, measured_s: deque[float]) -> float | None:
    """A camera may be slower than the stream's `fps`, and is never faster."""
    declared_s = 1 / fps if (fps := stream.spec.declared_fps) else 0.0
    usual_s = max(statistics.median_low(measured_s) if measured_s else 0.0, declared_s)
    return round(usual_s, 4) if 0 < usual_s < math.inf else None
