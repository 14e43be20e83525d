"""One stream's status, from its assignment and what its worker and its ingest service last said. Pure."""

from typing import NamedTuple

from dualplane.gateway.health.progress import Standstill, holder_of, source_report
from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.schemas.api import causes
from dualplane.schemas.api.status import Latency, StreamStatus
from dualplane.schemas.control.heartbeat import RecentLosses, StreamReport
from dualplane.schemas.records.bookmarks import BookmarkRecord
from dualplane.schemas.records.cluster import Assignment, StreamRecord

_WITHOUT = {
    "scheduler": "it needs a worker, but no scheduler is running; run `dualplane serve scheduler`",
    "worker": "no worker is running; start one",
    "ingest": "no ingest service is running to read its source; run `dualplane serve ingest`",
}


class StreamCondition(NamedTuple):
    """A stream's status, with what else it takes to name its problems."""

    status: StreamStatus
    cause: str
    """Of the status's `reason`."""
    lacks: str | None
    """The role that it needs, and of which none is running."""
    losses: RecentLosses | None
    standstill: Standstill | None
    camera_fault: str | None
    """It lasts, also while the `reason` tells of something else."""


def stream_condition(
    stream: StreamRecord, records: Records, membership: Membership, standstill: Standstill | None = None
) -> StreamCondition:
    assignment = records.assignment(stream.name)
    source = source_report(stream.name, records, membership)
    if source and source.state == "failed" and source.epoch < (records.revision(StreamRecord, stream.name) or 0):
        source = None  # It failed before an edit, which may be the fix.
    worker = holder_of(stream.name, records, membership)
    report = worker.streams[stream.name] if worker else None
    state, (cause, reason) = _state(stream, assignment, report), _reason(stream, records, report, source)
    if lacks := _lacking_role(stream, state, report, membership):
        reason = _WITHOUT[lacks]
    since = None
    if state == "finished" and standstill and standstill.waits_at in ("queue", "broker"):
        state = "running"  # All of it was sent, but not all was answered.
    if state == "running" and standstill and (standstill.waits_at or not reason):
        state, since = "stalled" if standstill.waits_at else "idle", round(standstill.since, 1)
    latency_ms = report.latency_ms if report else None
    status = StreamStatus(
        name=stream.name,
        model=stream.spec.model,
        delivery=stream.spec.delivery,
        state=state,
        since=since,
        reason=reason,
        worker=assignment.worker,
        moving_to=assignment.move.target if assignment.move else None,
        moves=list(assignment.moves),
        ingest=assignment.ingest,
        camera=source.camera if source else None,
        spool=source.spool if source else None,
        fps=report.fps if report else 0.0,
        allowed_fps=report.allowed_fps if report else None,
        at_limit=report.at_limit if report else False,
        outcomes=report.outcomes if report else {},
        reasons=(report.reasons if report else None) or {},
        deadline_ms=round(1000 * stream.spec.deadline, 3) if stream.spec.delivery == "live" else None,
        latency_ms=Latency(p50=latency_ms[0], p99=latency_ms[1]) if latency_ms else None,
    )
    camera_fault = source.reason if source and source.camera and source.state != "failed" else None
    return StreamCondition(status, cause, lacks, report.losses if report else None, standstill, camera_fault)


def _state(stream: StreamRecord, assignment: Assignment, report: StreamReport | None) -> str:
    if assignment.worker is None:
        return "paused" if assignment.paused else "refused" if assignment.refused else "waiting"
    if report is None or report.state != "running":
        return "starting"
    return "finished" if _was_played(stream, assignment) and not report.held else "running"


def _reason(
    stream: StreamRecord, records: Records, report: StreamReport | None, source: StreamReport | None
) -> tuple[str, str | None]:
    """With its cause."""
    assignment = records.assignment(stream.name)
    if assignment.worker is None:
        return causes.UNPLACED, assignment.reason
    if report is None:
        return causes.NOT_RUNNING, None
    if report.state != "running" or report.reason:
        return causes.MODEL if report.state == "failed" else causes.NOT_RUNNING, report.reason
    if _was_played(stream, assignment):
        bookmark = records.of(BookmarkRecord).get(stream.name)
        return causes.SOURCE, bookmark.playhead.fault if bookmark else None
    if assignment.reason or source is None:
        return causes.UNPLACED, assignment.reason
    if stream.sealed and source.state == "failed" and not source.camera:
        return causes.SEALED, source.reason
    return causes.CAMERA if source.camera and source.state != "failed" else causes.SOURCE, source.reason


def _lacking_role(stream: StreamRecord, state: str, report: StreamReport | None, membership: Membership) -> str | None:
    if report is None and not membership.alive("worker") and state != "paused":
        return "worker"
    if report is None and state in ("waiting", "starting") and membership.none_left("scheduler"):
        return "scheduler"
    if state == "running" and stream.spec.source is not None and not membership.alive("ingest"):
        return "ingest"
    return None


def _was_played(stream: StreamRecord, assignment: Assignment) -> bool:
    return stream.spec.source is not None and stream.spec.source == assignment.finished_source
