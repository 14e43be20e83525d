"""One stream's status, from its assignment and what its worker and its ingest service last said. Pure."""

from dualplane.policy.records import Records
from dualplane.policy.roster import Member, Roster
from dualplane.schemas.bookmarks import BookmarkRecord
from dualplane.schemas.heartbeat import Losses, StreamReport
from dualplane.schemas.records import StreamRecord
from dualplane.schemas.status import Latency, StreamStatus

NO_INGEST = "no ingest service is running to read its source; run `dualplane serve ingest`"


def holder_of(stream: str, records: Records, roster: Roster) -> Member | None:
    """The worker that speaks for it. In a move that is the target, as soon as it runs the stream."""
    assignment = records.assignment(stream)
    target = roster.find("worker", assignment.move.target) if assignment.move else None
    worker = target if target and target.runs(stream) else roster.find("worker", assignment.worker)
    return worker if worker and roster.is_heard(worker) and stream in worker.streams else None


def stream_status(stream: StreamRecord, records: Records, roster: Roster) -> tuple[StreamStatus, Losses | None]:
    assignment = records.assignment(stream.name)
    ingest = roster.find("ingest", assignment.ingest)
    source = ingest.streams.get(stream.name) if ingest and roster.is_heard(ingest) else None
    worker = holder_of(stream.name, records, roster)
    report = worker.streams[stream.name] if worker else None
    if assignment.worker is None:
        state = "paused" if assignment.paused else "refused" if assignment.refused else "waiting"
        reason = assignment.reason
    elif report is None or report.state != "running":
        state, reason = "starting", report.reason if report else None
    elif stream.spec.source is not None and stream.spec.source == assignment.finished_source:
        state, reason = "running" if report.held else "finished", report.reason or _fault(stream, records)
    else:
        state, reason = "running", report.reason or assignment.reason or _source_trouble(stream, source, roster)
    if report is None and reason is None and roster.none_left("scheduler"):
        reason = "it needs a worker, but no scheduler is running; run `dualplane serve scheduler`"
    latency_ms = report.latency_ms if report else None
    status = StreamStatus(
        name=stream.name,
        model=stream.spec.model,
        delivery=stream.spec.delivery,
        state=state,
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
    return status, report.losses if report else None


def _fault(stream: StreamRecord, records: Records) -> str | None:
    bookmark = records.of(BookmarkRecord).get(stream.name)
    return bookmark.playhead.fault if bookmark else None


def _source_trouble(stream: StreamRecord, report: StreamReport | None, roster: Roster) -> str | None:
    if stream.spec.source is not None and not roster.alive("ingest"):
        return NO_INGEST
    return report.reason if report else None
