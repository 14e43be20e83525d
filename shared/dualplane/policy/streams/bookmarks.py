"""How a recording goes on from its bookmark, so that a `seq` means one picture, whoever sends it.

A bookmark is older than the last frame that was sent. It bounds how far its writer can have come, and until
there the next writer samples as that one did.
"""

import hashlib
import math

from dualplane.schemas.records.bookmarks import BookmarkRecord, Sampling
from dualplane.schemas.site.spec import StreamSpec
from dualplane.schemas.wire.frames import SendPosition

SAVE_PERIOD_S = 1.0
_UNPACED_AHEAD = 256
_UNPACED_FPS = 30.0
"""The pace of a recording that has none, once it has reached its horizon and cannot save."""
_MOST_UNSAVED_S = 600.0
"""Or after a night without power, an edit of `fps` would wait for a night's frames."""
_CLOCK_SKEW_S = 1.0


def sampling_of(spec: StreamSpec) -> Sampling:
    return Sampling(fps=spec.declared_fps, loop=spec.loops)


def run_id(*origin: object) -> str:
    return hashlib.sha256(repr(origin).encode()).hexdigest()[:16]


def is_finished(stored: BookmarkRecord, spec: StreamSpec) -> bool:
    return stored.source == spec.source and stored.playhead.finished and not spec.loops


def take_over(
    stored: BookmarkRecord | None, stream: str, spec: StreamSpec, fingerprint: str, writer: str, now: float
) -> BookmarkRecord:
    """The bookmark to play from. Its sampling may change once its position has reached its horizon."""
    if stored is None or (stored.source, stored.fingerprint) != (spec.source, fingerprint):
        return BookmarkRecord(
            name=stream,
            source=spec.source or "",
            fingerprint=fingerprint,
            writer=writer,
            saved_at=now,
            started_at=now,
            position=SendPosition(run=run_id(stream, writer, now)),
            sampling=sampling_of(spec),
        )
    horizon = stored.horizon if stored.stopped else _reach(stored, now + _CLOCK_SKEW_S)
    return stored.model_copy(update={"writer": writer, "horizon": horizon})


def while_playing(bookmark: BookmarkRecord, now: float) -> BookmarkRecord:
    """As it is stored: with room to send until the next save."""
    horizon = max(bookmark.horizon, bookmark.position.next_seq + _ahead(bookmark.sampling))
    return bookmark.model_copy(update={"horizon": horizon, "saved_at": now, "stopped": False})


def at_rest(bookmark: BookmarkRecord, sent: int, now: float) -> BookmarkRecord:
    """`sent` includes a frame that the broker has not confirmed."""
    return bookmark.model_copy(update={"horizon": max(bookmark.horizon, sent), "saved_at": now, "stopped": True})


def is_due(saved: BookmarkRecord, position: SendPosition, now: float) -> bool:
    return (
        not 0 <= now - saved.saved_at < SAVE_PERIOD_S
        or position.next_seq - saved.position.next_seq > _ahead(saved.sampling) / 2
        or position.leg != saved.position.leg
    )


def may_send(saved: BookmarkRecord, seq: int, now: float) -> bool:
    """Frames keep flowing while NATS is down, but no faster than a successor expects."""
    return seq < _reach(saved, now) or now - saved.saved_at > _MOST_UNSAVED_S


def _ahead(sampling: Sampling) -> int:
    return _UNPACED_AHEAD if sampling.fps is None else math.ceil(2 * SAVE_PERIOD_S * sampling.fps) + 1


def _reach(saved: BookmarkRecord, now: float) -> int:
    unsaved_s = min(max(now - saved.saved_at, 0.0), _MOST_UNSAVED_S)
    return saved.horizon + int(unsaved_s * (saved.sampling.fps or _UNPACED_FPS))
