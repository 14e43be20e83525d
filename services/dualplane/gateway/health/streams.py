"""Each stream's status, from its assignment and the last heartbeats, and what is wrong with it. Pure."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dualplane.gateway.fixes import delete_command
from dualplane.gateway.health.progress import Inactivity, WaitingPlace, reporting_worker, source_report
from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.placement.pool import BEING_MEASURED, without_figures
from dualplane.schemas.api import causes
from dualplane.schemas.api.status import DeadlineMisses, Latency, Problem, StreamStatus
from dualplane.schemas.control.heartbeat import RECENT_S, RecentLosses, SpoolReport, StreamReport
from dualplane.schemas.errors import cause_and_fix
from dualplane.schemas.limits import MIB
from dualplane.schemas.names import tenant_of
from dualplane.schemas.records.bookmarks import BookmarkRecord
from dualplane.schemas.records.cluster import Assignment, StreamRecord
from dualplane.schemas.wire.reasons import BAD_IMAGE, MODEL_FAILED, PAST_DEADLINE, QUEUE_FULL

_WITHOUT = {
    "scheduler": "it needs a worker, but no scheduler is running; run `dualplane serve scheduler`",
    "worker": "no worker is running; start one",
    "ingest": "no ingest service is running to read its source; run `dualplane serve ingest`",
}
_NOTABLE_SHARE = 0.05
_NOTABLE_FRAMES = 3
"""Fewer than these are nothing to fix."""
_NOTABLE_SPOOLED = 10
_SEE_LOGS = "if this lasts, see the logs of its worker and its ingest service"
_STALLS: dict[WaitingPlace, tuple[str, str]] = {
    "queue": ("its queue on RabbitMQ does not answer", "see RabbitMQ's log, and restart it"),
    "busy_worker": (
        "frames wait while {worker} answers other streams",
        "add capacity, or raise priority or the tenant's share; if that worker has time to spare, restart it",
    ),
    "worker": ("{worker} holds frames and answers none", "see that worker's log, and restart it"),
    "broker": ("frames do not get from the broker to {worker}", "restart that worker, and if that fails RabbitMQ"),
    "ingest": ("the broker does not confirm the frames of its source", "see RabbitMQ's log, and restart it"),
    "producer": ("the broker does not take its producer's frames", "check the producer's link to RabbitMQ"),
}


class StreamCondition(NamedTuple):
    """A stream's status, with what else it takes to name its problems."""

    status: StreamStatus
    cause: str
    """The kind of fault that the status's `reason` describes."""
    lacks: str | None
    """The role that it needs, and of which none is running."""
    losses: RecentLosses | None
    inactivity: Inactivity | None
    camera_fault: str | None
    """It lasts, also while the `reason` tells of something else."""


def stream_condition(
    stream: StreamRecord, records: Records, membership: Membership, inactivity: Inactivity | None = None
) -> StreamCondition:
    assignment = records.assignment(stream.name)
    source = source_report(stream.name, records, membership)
    if source and source.state == "failed" and source.epoch < (records.revision(StreamRecord, stream.name) or 0):
        source = None  # It failed before an edit, which may be the fix.
    worker = reporting_worker(stream.name, records, membership)
    report = worker.streams[stream.name] if worker else None
    state, (cause, reason) = _state(stream, assignment, report), _reason(stream, records, report, source)
    if _awaits_verdict(assignment, records, membership):  # The edit may be the fix.
        state, reason = "starting" if assignment.worker else "waiting", None
    if lacks := _lacking_role(stream, state, report, membership):
        reason = _WITHOUT[lacks]
    since = None
    if state == "finished" and inactivity and inactivity.waits_at in ("queue", "broker"):
        state = "running"  # All of it was sent, but not all was answered.
    if state == "running" and inactivity and (inactivity.waits_at or not reason):
        state, since = "stalled" if inactivity.waits_at else "idle", round(inactivity.since, 1)
    if state == "running" and assignment.on_trial and not reason:
        state = "starting"  # It may yet be refused.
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
        decoded_on=source.decoded_on if source else None,
        spool=source.spool if source else None,
        fps=report.fps if report else 0.0,
        allowed_fps=report.allowed_fps if report else None,
        at_limit=report.at_limit if report else False,
        outcomes=report.outcomes if report else {},
        reasons=(report.reasons if report else None) or {},
        deadline_ms=round(1000 * stream.spec.deadline, 3) if stream.spec.delivery == "live" else None,
        latency_ms=Latency(p50=latency_ms[0], p99=latency_ms[1]) if latency_ms else None,
        missed=_misses(report.losses) if report and report.losses and stream.spec.delivery == "live" else None,
    )
    camera_fault = source.reason if source and source.camera and source.state != "failed" else None
    return StreamCondition(status, cause, lacks, report.losses if report else None, inactivity, camera_fault)


def _misses(losses: RecentLosses) -> DeadlineMisses | None:
    skipped = losses.lost.get(PAST_DEADLINE, 0) + losses.lost.get(QUEUE_FULL, 0)
    overdue = min(round(losses.overdue * losses.frames), losses.frames - skipped)
    return DeadlineMisses(frames=losses.frames, skipped=skipped, overdue=overdue) if skipped or overdue else None


def _state(stream: StreamRecord, assignment: Assignment, report: StreamReport | None) -> str:
    if assignment.worker is None:
        return "paused" if assignment.paused else "refused" if assignment.refused else "waiting"
    if report is None or report.state != "running":
        return "starting"
    return "finished" if _was_played(stream, assignment) and not report.held else "running"


def _awaits_verdict(assignment: Assignment, records: Records, membership: Membership) -> bool:
    """A refusal is always written again after an edit."""
    is_edited = records.is_edited_since_assigned(assignment.name)
    return assignment.refused and not assignment.paused and is_edited and bool(membership.alive("scheduler"))


def _reason(
    stream: StreamRecord, records: Records, report: StreamReport | None, source: StreamReport | None
) -> tuple[str, str | None]:
    """The cause, and the reason in words."""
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


class StreamProblem(NamedTuple):
    """One thing that is wrong with one stream."""

    cause: str
    message: str
    fix: str
    shared: str | None = None
    """The message for several streams, if `message` has figures that are this one's alone."""
    since: float | None = None
    shared_fix: str | None = None


def group_problems(problems: Iterable[tuple[str, StreamProblem]]) -> list[Problem]:
    """Each comes with its stream. A tenant's streams with one cause make one problem, and the widest is first."""
    groups = defaultdict[tuple[str, ...], list[tuple[str, StreamProblem]]](list)
    for stream, each in problems:
        message, fix = each.shared or without_figures(each.message), each.shared_fix or each.fix
        groups[tenant_of(stream), each.cause, message, fix].append((stream, each))
    return [_as_one(group) for group in sorted(groups.values(), key=len, reverse=True)]


def stream_problems(condition: StreamCondition, *, for_tenants: bool = False) -> Iterator[StreamProblem]:
    stream, losses = condition.status, condition.losses
    if condition.camera_fault and (condition.lacks or condition.cause != causes.CAMERA):
        yield StreamProblem(causes.CAMERA, *cause_and_fix(condition.camera_fault, _SEE_LOGS))
    if condition.lacks:  # That is the cluster's problem.
        return
    if stream.reason and not stream.reason.endswith(BEING_MEASURED):
        message, fix = cause_and_fix(stream.reason, _SEE_LOGS)
        refusal = "not admitted: " if stream.state == "refused" else ""
        yield StreamProblem(condition.cause, refusal + message, fix)
    elif condition.inactivity:
        needs_admin = for_tenants and condition.inactivity.waits_at not in (None, "producer")
        for problem in _stalled_or_idle(stream, condition.inactivity):
            yield problem._replace(fix="tell the cluster's admin") if needs_admin else problem
    if stream.spool:
        yield from _spooling(stream, stream.spool)
    if stream.allowed_fps is not None and stream.allowed_fps < stream.fps:
        yield _slowed(stream, stream.allowed_fps)
    elif losses:  # Else they would only repeat that it is overloaded.
        yield from _lateness(stream, losses)
    if losses:
        yield from _faults(stream, losses)


def _as_one(group: list[tuple[str, StreamProblem]]) -> Problem:
    (stream, first), is_alone = group[0], len(group) == 1
    return Problem(
        subject=f"stream {stream}" if is_alone else f"{len(group)} streams of {tenant_of(stream)}",
        message=first.message if is_alone else first.shared or first.message,
        fix=first.fix if is_alone else first.shared_fix or first.fix,
        cause=first.cause,
        since=min((each.since for _, each in group if each.since), default=None),
        tenant=tenant_of(stream),
        streams=[name for name, _ in group],
    )


def _stalled_or_idle(stream: StreamStatus, inactivity: Inactivity) -> Iterator[StreamProblem]:
    since, waits_at, is_overdue = inactivity
    if waits_at and stream.state in ("waiting", "starting"):
        message = "frames wait while its model is loaded and measured, or its worker takes it over"
        yield StreamProblem(causes.STALLED, message, "if this lasts, see its worker's log", since=since)
    elif waits_at and stream.state == "stalled":
        message, fix = _STALLS[waits_at]
        yield StreamProblem(causes.STALLED, message.format(worker=stream.worker), fix, since=since)
    elif is_overdue and stream.state == "idle" and stream.ingest:
        fix = "check the source, and see the log of its ingest service"
        yield StreamProblem(causes.IDLE, "the source gives no frames", fix, since=since)
    elif is_overdue and stream.state == "idle":
        fix = f"start its producer, or remove it, from the site file or with {delete_command('stream', stream.name)}"
        shared_fix = "start their producers, or remove them, from the site file or with `dualplane stream delete`"
        yield StreamProblem(causes.IDLE, "no frames are sent", fix, since=since, shared_fix=shared_fix)


def _spooling(stream: StreamStatus, spool: SpoolReport) -> Iterator[StreamProblem]:
    if spool.trouble:
        cause, fix = cause_and_fix(spool.trouble, "see the log of its ingest service")
        yield StreamProblem(causes.SPOOLING, f"frames that the broker does not take in time are dropped: {cause}", fix)
    if spool.frames >= _NOTABLE_SPOOLED and stream.state == "running" and not stream.reason:  # Else we know why.
        cause = f"frames wait on the disk of {stream.ingest}, because the broker has not taken them"
        message = f"{spool.frames} {cause} ({spool.size_bytes / MIB:.0f} of {spool.max_bytes / MIB:.0f} MiB)"
        yield StreamProblem(causes.SPOOLING, message, "check RabbitMQ, and whatever holds the stream back", cause)


def _slowed(stream: StreamStatus, allowed_fps: float) -> StreamProblem:
    cause, fix = (
        ("the tenant is at its ceiling or its max_bandwidth", "raise that, or lower some rates")
        if stream.at_limit
        else (f"{stream.worker} is overloaded", "add capacity, or raise priority or the tenant's guarantee")
    )
    message = f"it is slowed to {allowed_fps:.1f} of {stream.fps:.1f} frames/s, because {cause}"
    return StreamProblem(causes.SLOWED, message, fix, f"they are slowed to less than they send, because {cause}")


def _lateness(stream: StreamStatus, losses: RecentLosses) -> Iterator[StreamProblem]:
    missed = stream.missed.skipped + stream.missed.overdue if stream.missed else 0
    if share := _notable(missed, losses):
        counts = f"{missed} of {losses.frames} in the last {RECENT_S:g} s"
        yield StreamProblem(
            causes.LATE,
            f"{share:.0%} of its frames miss the deadline of {stream.deadline_ms:g} ms on {stream.worker} ({counts})",
            "raise the deadline, or shorten the longest stage that `dualplane explain` shows",
            f"frames miss their deadline on {stream.worker}",
        )


def _faults(stream: StreamStatus, losses: RecentLosses) -> Iterator[StreamProblem]:
    last = f" (last: {losses.fault})" if losses.fault else ""
    if share := _notable(losses.lost.get(BAD_IMAGE, 0), losses):
        message = f"{share:.0%} of its frames are bad images{last}"
        yield StreamProblem(
            causes.BAD_IMAGES, message, "check what the camera or the producer sends", "frames are bad images"
        )
    if failed := losses.lost.get(MODEL_FAILED, 0):
        cause, fix = f"model {stream.model} fails on {stream.worker}", "try it with `dualplane model try`"
        yield StreamProblem(causes.MODEL, f"{cause}, for {failed} of its last {losses.frames} frames{last}", fix, cause)


def _notable(frames: float, losses: RecentLosses) -> float:
    """Their share of all, or 0 if they are too few to matter."""
    return min(frames / losses.frames, 1.0) if frames >= max(_NOTABLE_FRAMES, _NOTABLE_SHARE * losses.frames) else 0.0
