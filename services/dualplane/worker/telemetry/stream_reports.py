"""Merges what a stream's consumers report, one for each broker, into the stream's one report. Pure."""

from collections import Counter
from collections.abc import Iterable

from dualplane.schemas.control.heartbeat import StreamReport, StreamState

_PRECEDENCE: tuple[StreamState, ...] = ("running", "failed", "standby", "starting")


def merge_reports(reports: Iterable[StreamReport]) -> list[StreamReport]:
    """One for each stream. Its frames come through one broker at a time, and that one's consumer speaks for it."""
    merged: dict[str, StreamReport] = {}
    for report in reports:
        merged[report.stream] = _merge(merged[report.stream], report) if report.stream in merged else report
    return list(merged.values())


def _merge(*both: StreamReport) -> StreamReport:
    main = min(both, key=lambda report: (_PRECEDENCE.index(report.state), -report.fps))
    outcomes = sum((Counter(report.outcomes) for report in both), Counter[str]())
    reasons = sum((Counter(report.reasons) for report in both), Counter[str]())
    # A broker that is out of reach is told of once, as the worker's problem.
    reason = next((each.reason for each in (main, *both) if each.reason and each.state != "starting"), main.reason)
    summed = {"held": sum(report.held for report in both), "outcomes": dict(outcomes), "reasons": dict(reasons)}
    quiet_s = min((report.quiet_s for report in both if report.quiet_s is not None), default=None)
    return main.model_copy(update=summed | {"reason": reason, "quiet_s": quiet_s})
