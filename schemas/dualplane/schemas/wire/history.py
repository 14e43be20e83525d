"""What workers send to the history service, beside the results that have events."""

from typing import Annotated, ClassVar, Final

from pydantic import Field, StrictBytes

from dualplane.schemas.codec import Message, Value

PICTURES_KEY: Final = "history.pictures"
REPORTS_KEY: Final = "history.reports"
"""Routing keys. No subscription or output can be bound to one of this shape."""

REPORT_PERIOD_S: Final = 5.0
"""Reports end at multiples of this in Unix time, so each lies within one minute."""
IDLE_REPORT_PERIOD_S: Final = 30.0
"""The same, while none of a tenant's streams on the worker has frames."""
LEAST_DOWN_S: Final = 5.0
"""A shorter pause between two frames is no spell of being down."""

PictureId = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]


class EventPicture(Message):
    """A frame in which something happened. The broker has it before any event names it, and may have it twice."""

    kind: ClassVar[str] = "picture"
    id: PictureId
    """The `picture` of those events."""
    stream: str
    image: StrictBytes = Field(repr=False)
    """A JPEG."""


class OutcomeSpan(Value):
    """Frames of one run that follow each other, and had the same outcome."""

    run: str
    first: int | None
    """None after a crash, if it is not known where a gap starts."""
    before: int
    status: str
    reason: str | None = None
    """The short one, unless they were `ok`."""
    captured: tuple[float, float] | None = None
    """The `captured_at` of the first and the last. Between them it never goes back, or skips `LEAST_DOWN_S`."""
    frozen: bool = False
    """Their camera was, so nothing that happened is in them."""


class StreamOutcomes(Value):
    """What became of one stream's frames. A stream that the worker runs and that had none has no spans."""

    spans: list[OutcomeSpan] = []
    frame_s: float | None = None
    """The usual time from one of its frames to the next."""


class OutcomeReport(Message):
    """What one worker has published for one tenant in some seconds. Frames may be in several, after a crash."""

    kind: ClassVar[str] = "outcomes"
    since: float
    until: float
    """Both in Unix time."""
    streams: dict[str, StreamOutcomes]
