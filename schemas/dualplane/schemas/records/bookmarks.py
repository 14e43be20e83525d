"""What an ingest service saves, so that it or another can go on with a recording or a spool in the same run."""

import hashlib
from typing import ClassVar, Self

from dualplane.schemas.codec import Message, Value
from dualplane.schemas.records.base import Record
from dualplane.schemas.site.spec import Delivery
from dualplane.schemas.wire.frames import Run, SendPosition, Seq


class PicturePosition(Value):
    """One picture of a recording."""

    lap_s: float = 0.0
    """How much footage had been played when the recording last began again."""
    offset_s: float = 0.0
    file: bytes | None = None
    """An image's name, as the file system has it."""

    @property
    def elapsed_s(self) -> float:
        return self.lap_s + self.offset_s


class GateTimes(Value):
    """What the motion gate remembers, beside the picture that it compares with."""

    moved_s: float
    passed_s: float
    frames_since_motion: int


class GateState(Value):
    """The motion gate of a recording: the picture that it compares with, and its times."""

    reference: PicturePosition
    times: GateTimes


class Sampling(Value):
    """The options that decide which picture a `seq` stands for."""

    fps: float | None
    loop: bool


class Playhead(Value):
    """How far a recording has been played."""

    place: PicturePosition = PicturePosition()
    """The next picture to send."""
    gate: GateState | None = None
    background: PicturePosition | None = None
    """With moving tiles: the last picture that was sent whole, on which those that follow it build."""
    finished: bool = False
    """The last picture has been sent as the last. `place` is where it would go on if it were told to loop."""
    fault: str | None = None
    """What is missing from the recording, once that is known."""


class PlayedMark(Value):
    """How far a stream was played, where a server would send the same video to the next connection again."""

    digest: str
    """Of a segment, or of a file's version."""
    packets: int | None = None
    """How many of its packets may have been played. None stands for all."""
    tries: int = 0
    """How many connections in a row have asked for this segment, and played nothing of it."""

    @classmethod
    def of(cls, *place: object) -> Self:
        return cls(digest=hashlib.sha256(repr(place).encode()).hexdigest())

    def resumed(self, played: Self | None) -> Self:
        """Where to go on in this segment or file: at `played` if that lies in it, and otherwise at its start."""
        return played if played and played.digest == self.digest else self.after(0)

    def after(self, packets: int) -> Self:
        return self.model_copy(update={"packets": packets})


class BookmarkRecord(Record):
    """Where the recording of the stream of this name stands. The ingest service with its lease writes it."""

    kind: ClassVar[str] = "bookmark"
    source: str
    fingerprint: str
    writer: str
    saved_at: float
    started_at: float
    """Both in Unix time. The second is when the recording's first picture counts as captured."""
    position: SendPosition
    playhead: Playhead = Playhead()
    sampling: Sampling
    horizon: int = 0
    """A frame below this `seq` may have been sent with `sampling`, and is the same frame when it is sent again."""
    stopped: bool = False
    """The writer sent nothing after it wrote this."""
    played: PlayedMark | None = None
    """In place of the playhead, for a source on a web server."""


class SpoolState(Message):
    """Stored in a camera's spool, beside the frames that could not be sent yet."""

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
