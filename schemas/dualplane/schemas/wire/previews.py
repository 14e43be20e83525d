"""Small pictures of what a stream sees. A gateway asks on the control plane, and workers answer on the data plane."""

from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import Field, StrictBytes

from dualplane.schemas.codec import Message
from dualplane.schemas.wire.results import Classification, Detection

WATCH_LEASE_S = 3.0
MAX_BOXES = 100

PreviewSize = Literal["small", "large"]


class PreviewFormat(NamedTuple):
    """A preview's longest side, and the time from one to the next."""

    side_px: int
    period_s: float


FORMATS: dict[PreviewSize, PreviewFormat] = {"small": PreviewFormat(384, 1.0), "large": PreviewFormat(960, 0.25)}


class WatchPreviews(Message):
    """A gateway asks for previews for `WATCH_LEASE_S`. It asks every worker, since a stream may move."""

    kind: ClassVar[str] = "watch-previews"
    key: Annotated[str, Field(pattern=r"^preview\.[0-9a-f]{32}$")]
    """The routing key of the gateway's queue. No subscription can be bound to one of this shape."""
    tenant: str
    streams: dict[str, PreviewSize]
    """All that this gateway wants of the tenant now."""


class Preview(Message):
    """One frame, shrunk, with what the model found in that very frame."""

    kind: ClassVar[str] = "preview"
    stream: str
    seq: int
    worker: str | None
    width: int
    height: int
    """Of the frame, which the boxes refer to."""
    detections: list[Detection]
    classes: list[Classification]
    age_s: float = 0.0
    """How long ago the frame reached the worker."""
    image: StrictBytes = Field(repr=False)
    """A JPEG."""
