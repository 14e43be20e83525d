"""Why a frame was not `ok`, in a few fixed words that can be counted."""

from typing import Final

from dualplane.schemas.wire import results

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
    results.STILL: NO_MOTION,
    results.OFFLINE: CAMERA_DOWN,
    results.LATE: PAST_DEADLINE,
    results.DROPPED: SLOWED,
    results.BAD_FRAME: BAD_IMAGE,
    results.FAILED: MODEL_FAILED,
}


def short_reason(status: str, reason: str | None) -> str:
    """A result's own reason cannot be counted by, since it has figures and a producer's words in it."""
    was_full = reason in (results.SHED_BY_BROKER, results.SHED_BY_WORKER, results.SKIPPED)
    return QUEUE_FULL if was_full else _BY_STATUS[status]
