"""What every simulated camera sees: one object that walks to and fro, through a zone and over a line."""

from collections.abc import Callable, Generator
from typing import TypeVar

from dualplane.ingest.recording_reader import Recording
from dualplane.media.files.reader import SourceFrame
from dualplane.media.frames.encoded import EncodedFrame
from dualplane.schemas.site.spec import LineSpec, ZoneSpec
from dualplane.schemas.wire.results import Detection

T = TypeVar("T")

WIDTH, HEIGHT = 1000, 100_000
ZONES = {"door": ZoneSpec(points=((0.34, 0), (1, 0), (1, 1), (0.34, 1)), anchor="centre", dwell=0.6)}
LINES = {"gate": LineSpec(points=((0.375, 0), (0.375, 1)), anchor="centre")}
FOOTAGE_FPS = 8
FOOTAGE_PICTURES = 73
"""The last is on a whole second, so every rate samples it."""

_STEPS_EACH_WAY = 6
_STEP = 35


def image_of(picture: int) -> bytes:
    return b"%d" % picture


def detection_in(picture: int) -> Detection:
    """The top of its box is the picture's number."""
    x = _STEP * (_STEPS_EACH_WAY - abs(picture % (2 * _STEPS_EACH_WAY) - _STEPS_EACH_WAY))
    return Detection(label="thing", score=0.9, box=(x, picture, x + 500, HEIGHT))


class SimulatedRecording(Recording):
    """Stands in for a video file."""

    def fingerprint(self) -> str:
        return str(self._path)

    def frames(self) -> Generator[SourceFrame, None, None]:
        for picture in range(FOOTAGE_PICTURES):
            yield _source_frame(picture)

    async def call(self, work: Callable[[], T]) -> T:
        return work()

    def close(self, last_work: Callable[[], None]) -> None:
        last_work()


def _source_frame(picture: int) -> SourceFrame:
    return SourceFrame(lambda _, offset_s: EncodedFrame(image_of(picture), offset_s), picture / FOOTAGE_FPS)
