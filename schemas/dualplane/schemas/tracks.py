"""What a tracker remembers. It travels with a stream that moves, so that the ids stay the same."""

from typing import Annotated, Final

from pydantic import Field

from dualplane.schemas.codec import Value

MAX_TRACKS: Final = 500
"""A model reports at most 300 detections, which leaves room for lost tracks."""
MAX_LABEL_LENGTH: Final = 64
IDS_PER_FRAME: Final = 1000
MAX_TRACKED_SEQ: Final = 2**53 // IDS_PER_FRAME - 1
"""Keeps ids exact in readers of JSON that hold numbers as doubles."""

_Seq = Annotated[int, Field(ge=0, le=MAX_TRACKED_SEQ)]
_Id = Annotated[int, Field(ge=0, lt=2**53)]
_Axes = tuple[float, float, float, float]


class Track(Value):
    """One object. Each group of four is centre x, centre y, width and height, in pixels and frames."""

    id: _Id
    label: str = Field(max_length=MAX_LABEL_LENGTH)
    seen_seq: _Seq
    """The last frame with a detection of it. The estimate below is for that frame."""
    hits: int = Field(ge=1, le=MAX_TRACKED_SEQ + 1)
    """How many frames had a detection of it."""
    position: _Axes
    velocity: _Axes
    position_variance: _Axes
    covariance: _Axes
    velocity_variance: _Axes


class TrackerState(Value):
    """At most `MAX_TRACKS` tracks: about 150 kB of msgpack when full, with labels of the usual length."""

    seq: _Seq | None = None
    """The last frame that the tracker saw."""
    ids: tuple[_Id, ...] = Field(default=(), max_length=IDS_PER_FRAME)
    """Its answer to that frame, in case the frame comes again."""
    tracks: tuple[Track, ...] = Field(default=(), max_length=MAX_TRACKS)
