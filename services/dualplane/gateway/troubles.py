"""What is wrong with streams. Those of a tenant that suffer from one cause make one problem. Pure."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dualplane.policy.placement import BEING_MEASURED, gist
from dualplane.schemas.errors import cause_and_fix
from dualplane.schemas.heartbeat import Losses
from dualplane.schemas.limits import MIB
from dualplane.schemas.names import tenant_of
from dualplane.schemas.reasons import BAD_IMAGE, MODEL_FAILED, PAST_DEADLINE, QUEUE_FULL
from dualplane.schemas.spool import SpoolReport
from dualplane.schemas.status import Problem, StreamStatus

_NOTABLE_SHARE = 0.05
_NOTABLE_FRAMES = 3
"""Fewer are a hiccup, and nothing to mend."""
_NOTABLE_SPOOLED = 10


class Trouble(NamedTuple):
    stream: str
    message: str
    fix: str
    shared: str | None = None
    """The message for several streams, if `message` has figures that are this one's alone."""


def gathered(troubles: Iterable[Trouble]) -> list[Problem]:
    """The widest first."""
    causes = defaultdict[tuple[str, str, str], list[Trouble]](list)
    for trouble in troubles:
        causes[tenant_of(trouble.stream), trouble.shared or gist(trouble.message), trouble.fix].append(trouble)
    return [_problem(alike) for alike in sorted(causes.values(), key=len, reverse=True)]


def troubles_of(stream: StreamStatus, losses: Losses | None) -> Iterator[Trouble]:
    if stream.reason and not stream.reason.endswith(BEING_MEASURED):
        message, fix = cause_and_fix(stream.reason, "if this lasts, see the logs of its worker and its ingest service")
        yield Trouble(stream.name, f"not admitted: {message}" if stream.state == "refused" else message, fix)
    if stream.spool:
        yield from _spooling(stream, stream.spool)
    if stream.allowed_fps is not None and stream.allowed_fps < stream.fps:
        yield _slowed(stream, stream.allowed_fps)
    elif losses:  # Else they would only repeat that it is overloaded.
        yield from _lateness(stream, losses)
    if losses:
        yield from _faults(stream, losses)


def _problem(alike: list[Trouble]) -> Problem:
    first, streams = alike[0], [trouble.stream for trouble in alike]
    if len(alike) == 1:
        return Problem(subject=f"stream {first.stream}", message=first.message, fix=first.fix, streams=streams)
    subject = f"{len(alike)} streams of {tenant_of(first.stream)}"
    return Problem(subject=subject, message=first.shared or first.message, fix=first.fix, streams=streams)


def _spooling(stream: StreamStatus, spool: SpoolReport) -> Iterator[Trouble]:
    if spool.trouble:
        cause, fix = cause_and_fix(spool.trouble, "see the log of its ingest service")
        yield Trouble(stream.name, f"frames that the broker does not take in time are dropped: {cause}", fix)
    if spool.frames >= _NOTABLE_SPOOLED:
        cause = f"frames wait on the disk of {stream.ingest}, because the broker has not taken them"
        message = f"{spool.frames} {cause} ({spool.size_bytes / MIB:.0f} of {spool.max_bytes / MIB:.0f} MiB)"
        yield Trouble(stream.name, message, "check RabbitMQ, and whatever holds the stream back", cause)


def _slowed(stream: StreamStatus, allowed_fps: float) -> Trouble:
    cause, fix = (
        ("the tenant is at its ceiling or its max_bandwidth", "raise that, or lower some rates")
        if stream.at_limit
        else (f"{stream.worker} is overloaded", "add capacity, or raise priority or the tenant's guarantee")
    )
    message = f"it is slowed to {allowed_fps:.1f} of {stream.fps:.1f} frames/s, because {cause}"
    return Trouble(stream.name, message, fix, f"they are slowed to less than they send, because {cause}")


def _lateness(stream: StreamStatus, losses: Losses) -> Iterator[Trouble]:
    shed = losses.lost.get(PAST_DEADLINE, 0) + losses.lost.get(QUEUE_FULL, 0)
    ran = losses.frames - sum(losses.lost.values())
    if stream.deadline_ms and (share := _notable(shed + losses.overdue * ran, losses)):
        yield Trouble(
            stream.name,
            f"{share:.0%} of its frames miss the deadline of {stream.deadline_ms:g} ms on {stream.worker}",
            "raise the deadline, or shorten the longest stage that `dualplane explain` shows",
            f"frames miss their deadline on {stream.worker}",
        )


def _faults(stream: StreamStatus, losses: Losses) -> Iterator[Trouble]:
    last = f" (last: {losses.fault})" if losses.fault else ""
    if share := _notable(losses.lost.get(BAD_IMAGE, 0), losses):
        message = f"{share:.0%} of its frames are bad images{last}"
        yield Trouble(stream.name, message, "check what the camera or the producer sends", "frames are bad images")
    if failed := losses.lost.get(MODEL_FAILED, 0):
        cause, fix = f"model {stream.model} fails on {stream.worker}", "try it with `dualplane model try`"
        yield Trouble(stream.name, f"{cause}, for {failed} of its last {losses.frames} frames{last}", fix, cause)


def _notable(frames: float, losses: Losses) -> float:
    """Their share of all, or 0 if they are too few to matter."""
    return min(frames / losses.frames, 1.0) if frames >= max(_NOTABLE_FRAMES, _NOTABLE_SHARE * losses.frames) else 0.0
