"""Why a frame was not `ok`, in a few fixed words that can be counted."""

from typing import Final

from dualplane.schemas.wire.results import (
    BAD_FRAME,
    DROPPED,
    FAILED,
    LATE,
    OFFLINE,
    SHED_BY_BROKER,
    SHED_BY_WORKER,
    SKIPPED,
    STILL,
)

NO_MOTION: Final = "no motion"
CAMERA_DOWN: Final = "camera down"
PAST_DEADLINE: Final = "past deadline"
QUEUE_FULL: Final = "queue full"
SLOWED: Final = "slowed"
BAD_IMAGE: Final = "bad image"
MODEL_FAILED: Final = "model failed"

_FIND_IT = "find that with `dualplane subscription list`"
HELD_BACK: Final = f"a durable subscription is full and holds it back; {_FIND_IT}"
"""This and the next are not a frame's reasons but a stream's."""
LOSES_RESULTS: Final = f"a durable subscription is full and loses its results; {_FIND_IT}"

SHED: Final = (PAST_DEADLINE, QUEUE_FULL, SLOWED)
FAULTS: Final = (BAD_IMAGE, MODEL_FAILED)

_BY_STATUS: dict[str, str] = {
    STILL: NO_MOTION,
    OFFLINE: CAMERA_DOWN,
    LATE: PAST_DEADLINE,
    DROPPED: SLOWED,
    BAD_FRAME: BAD_IMAGE,
    FAILED: MODEL_FAILED,
}


def short_reason(status: str, reason: str | None) -> str:
    """A result's own reason has figures and producers' words in it, and so no end of variety."""
    return QUEUE_FULL if reason in (SHED_BY_BROKER, SHED_BY_WORKER, SKIPPED) else _BY_STATUS[status]
