"""What is wrong with streams. Those of a tenant that suffer from one cause make one problem. Pure."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dualplane.gateway.fixes import delete_command
from dualplane.gateway.health.conditions import StreamCondition
from dualplane.gateway.health.progress import Place, Standstill
from dualplane.policy.placement.pool import BEING_MEASURED, without_figures
from dualplane.schemas.api import causes
from dualplane.schemas.api.status import Problem, StreamStatus
from dualplane.schemas.control.heartbeat import RecentLosses
from dualplane.schemas.control.spool import SpoolReport
from dualplane.schemas.errors import cause_and_fix
from dualplane.schemas.limits import MIB
from dualplane.schemas.names import tenant_of
from dualplane.schemas.wire.reasons import BAD_IMAGE, MODEL_FAILED, PAST_DEADLINE, QUEUE_FULL

_NOTABLE_SHARE = 0.05
_NOTABLE_FRAMES = 3
"""Fewer are a hiccup, and nothing to mend."""
_NOTABLE_SPOOLED = 10
_SEE_LOGS = "if this lasts, see the logs of its worker and its ingest service"
_STALLS: dict[Place, tuple[str, str]] = {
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


class Trouble(NamedTuple):
    stream: str
    cause: str
    message: str
    fix: str
    shared: str | None = None
    """The message for several streams, if `message` has figures that are this one's alone."""
    since: float | None = None
    shared_fix: str | None = None


def gathered(troubles: Iterable[Trouble]) -> list[Problem]:
    """The widest first."""
    alike = defaultdict[tuple[str, ...], list[Trouble]](list)
    for each in troubles:
        key = (
            tenant_of(each.stream),
            each.cause,
            each.shared or without_figures(each.message),
            each.shared_fix or each.fix,
        )
        alike[key].append(each)
    return [_problem(group) for group in sorted(alike.values(), key=len, reverse=True)]


def troubles_of(condition: StreamCondition, *, for_tenants: bool = False) -> Iterator[Trouble]:
    stream, losses = condition.status, condition.losses
    if condition.camera_fault and (condition.lacks or condition.cause != causes.CAMERA):
        yield Trouble(stream.name, causes.CAMERA, *cause_and_fix(condition.camera_fault, _SEE_LOGS))
    if condition.lacks:  # That is the cluster's problem.
        return
    if stream.reason and not stream.reason.endswith(BEING_MEASURED):
        message, fix = cause_and_fix(stream.reason, _SEE_LOGS)
        refusal = "not admitted: " if stream.state == "refused" else ""
        yield Trouble(stream.name, condition.cause, refusal + message, fix)
    elif condition.standstill:
        needs_admin = for_tenants and condition.standstill.waits_at not in (None, "producer")
        for trouble in _standing_still(stream, condition.standstill):
            yield trouble._replace(fix="tell the cluster's admin") if needs_admin else trouble
    if stream.spool:
        yield from _spooling(stream, stream.spool)
    if stream.allowed_fps is not None and stream.allowed_fps < stream.fps:
        yield _slowed(stream, stream.allowed_fps)
    elif losses:  # Else they would only repeat that it is overloaded.
        yield from _lateness(stream, losses)
    if losses:
        yield from _faults(stream, losses)


def _problem(alike: list[Trouble]) -> Problem:
    first, is_alone = alike[0], len(alike) == 1
    tenant = tenant_of(first.stream)
    return Problem(
        subject=f"stream {first.stream}" if is_alone else f"{len(alike)} streams of {tenant}",
        message=first.message if is_alone else first.shared or first.message,
        fix=first.fix if is_alone else first.shared_fix or first.fix,
        cause=first.cause,
        since=min((each.since for each in alike if each.since), default=None),
        tenant=tenant,
        streams=[each.stream for each in alike],
    )


def _standing_still(stream: StreamStatus, still: Standstill) -> Iterator[Trouble]:
    if still.waits_at and stream.state in ("waiting", "starting"):
        message = "frames wait while its model is loaded and measured, or its worker takes it over"
        yield Trouble(stream.name, causes.STALLED, message, "if this lasts, see its worker's log", since=still.since)
    elif still.waits_at and stream.state == "stalled":
        message, fix = _STALLS[still.waits_at]
        yield Trouble(stream.name, causes.STALLED, message.format(worker=stream.worker), fix, since=still.since)
    elif still.is_overdue and stream.state == "idle" and stream.ingest:
        fix = "check the source, and see the log of its ingest service"
        yield Trouble(stream.name, causes.IDLE, "the source gives no frames", fix, since=still.since)
    elif still.is_overdue and stream.state == "idle":
        fix = f"start its producer, or remove it, from the site file or with {delete_command('stream', stream.name)}"
        shared_fix = "start their producers, or remove them, from the site file or with `dualplane stream delete`"
        yield Trouble(stream.name, causes.IDLE, "no frames are sent", fix, since=still.since, shared_fix=shared_fix)


def _spooling(stream: StreamStatus, spool: SpoolReport) -> Iterator[Trouble]:
    if spool.trouble:
        cause, fix = cause_and_fix(spool.trouble, "see the log of its ingest service")
        yield Trouble(
            stream.name, causes.SPOOLING, f"frames that the broker does not take in time are dropped: {cause}", fix
        )
    if spool.frames >= _NOTABLE_SPOOLED and stream.state == "running" and not stream.reason:  # Else we know why.
        cause = f"frames wait on the disk of {stream.ingest}, because the broker has not taken them"
        message = f"{spool.frames} {cause} ({spool.size_bytes / MIB:.0f} of {spool.max_bytes / MIB:.0f} MiB)"
        yield Trouble(
            stream.name, causes.SPOOLING, message, "check RabbitMQ, and whatever holds the stream back", cause
        )


def _slowed(stream: StreamStatus, allowed_fps: float) -> Trouble:
    cause, fix = (
        ("the tenant is at its ceiling or its max_bandwidth", "raise that, or lower some rates")
        if stream.at_limit
        else (f"{stream.worker} is overloaded", "add capacity, or raise priority or the tenant's guarantee")
    )
    message = f"it is slowed to {allowed_fps:.1f} of {stream.fps:.1f} frames/s, because {cause}"
    return Trouble(stream.name, causes.SLOWED, message, fix, f"they are slowed to less than they send, because {cause}")


def _lateness(stream: StreamStatus, losses: RecentLosses) -> Iterator[Trouble]:
    shed = losses.lost.get(PAST_DEADLINE, 0) + losses.lost.get(QUEUE_FULL, 0)
    ran = losses.frames - sum(losses.lost.values())
    if stream.deadline_ms and (share := _notable(shed + losses.overdue * ran, losses)):
        yield Trouble(
            stream.name,
            causes.LATE,
            f"{share:.0%} of its frames miss the deadline of {stream.deadline_ms:g} ms on {stream.worker}",
            "raise the deadline, or shorten the longest stage that `dualplane explain` shows",
            f"frames miss their deadline on {stream.worker}",
        )


def _faults(stream: StreamStatus, losses: RecentLosses) -> Iterator[Trouble]:
    last = f" (last: {losses.fault})" if losses.fault else ""
    if share := _notable(losses.lost.get(BAD_IMAGE, 0), losses):
        message = f"{share:.0%} of its frames are bad images{last}"
        yield Trouble(
            stream.name,
            causes.BAD_IMAGES,
            message,
            "check what the camera or the producer sends",
            "frames are bad images",
        )
    if failed := losses.lost.get(MODEL_FAILED, 0):
        cause, fix = f"model {stream.model} fails on {stream.worker}", "try it with `dualplane model try`"
        yield Trouble(
            stream.name, causes.MODEL, f"{cause}, for {failed} of its last {losses.frames} frames{last}", fix, cause
        )


def _notable(frames: float, losses: RecentLosses) -> float:
    """Their share of all, or 0 if they are too few to matter."""
    return min(frames / losses.frames, 1.0) if frames >= max(_NOTABLE_FRAMES, _NOTABLE_SHARE * losses.frames) else 0.0
