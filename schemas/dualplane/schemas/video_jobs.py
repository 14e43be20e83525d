"""What the gateway and the ingest service say to each other about a video job."""

from typing import Self

from pydantic import ValidationError

from dualplane.schemas.codec import Value
from dualplane.schemas.results import Result

_SOURCE_PREFIX = "~job:"


def job_source(job: str, take: str | None) -> str:
    return f"{_SOURCE_PREFIX}{job}:{take or ''}"


class Cue(Value):
    skip: int
    """So many frames have their results already."""
    fps: float | None
    size_bytes: int
    starts_at: float = 0.0
    """The Unix time that the video's start is given, which is the same whenever it is read."""


class Mark(Value):
    """A frame's `meta`. After the last frame comes one without an image, which is the end."""

    frame: int
    offset_s: float = 0.0
    expected: int | None = None
    is_end: bool = False
    failure: str | None = None

    @classmethod
    def of(cls, result: Result) -> Self | None:
        """None for an outcome that only reports a gap."""
        try:
            return cls.model_validate(result.meta)
        except ValidationError:
            return None
