"""A camera's spool: what the ingest service stores beside the frames that it could not send, and what it reports."""

from typing import ClassVar

from dualplane.schemas.codec import Message, Value
from dualplane.schemas.site.spec import Delivery
from dualplane.schemas.wire.frames import Run, Seq


class SpoolState(Message):
    kind: ClassVar[str] = "spool"
    stream: str
    run: Run
    delivery: Delivery
    opened_at: float
    """Unix time. A stream's runs are sent in this order."""
    sent: Seq = 0
    sampled: Seq = 0
    """The frames from `sent` up to here are owed an outcome. Those that have no file were skipped."""
    sampled_at: float = 0.0
    """When the last of them was captured."""


class SpoolReport(Value):
    """What waits on disk for one lossless camera."""

    frames: int
    size_bytes: int
    max_bytes: int
    trouble: str | None = None
    """Why it takes no more."""
