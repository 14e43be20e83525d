"""What passes between a service and the process that reads one camera."""

from typing import ClassVar

from pydantic import Field, StrictBytes

from dualplane.media.frames.sizing import FrameSizing
from dualplane.schemas.codec import Message, encode
from dualplane.schemas.records.bookmarks import PlayedMark
from dualplane.schemas.site.cameras import CameraState, Polygon, SourceOptions

LENGTH_BYTES = 4


class ReaderConfig(Message):
    """Tells a reader which camera to read, and how."""

    kind: ClassVar[str] = "order"
    options: SourceOptions
    fps: float | None = None
    """Without it, every frame is taken."""
    motion_masks: tuple[Polygon, ...] = ()
    frozen: bool = False
    """The camera was frozen, and connecting again is no proof that this is over."""
    sizing: FrameSizing | None = None
    """Without it, `max_side` or its default decides."""
    played: PlayedMark | None = None
    """The last that an earlier connection reported."""


class ReaderSizing(Message):
    """Changes the size of a reader's frames, which takes no new connection."""

    kind: ClassVar[str] = "sizing"
    sizing: FrameSizing


class ReaderHeartbeat(Message):
    """The camera is sending, though there is no frame to pass on."""

    kind: ClassVar[str] = "pulse"
    cpu_s: float
    """The processor time that the reader has used so far."""


class ReaderFrame(ReaderHeartbeat):
    """A sampled frame, ready to publish. It also counts as a heartbeat."""

    kind: ClassVar[str] = "picture"
    image: StrictBytes = Field(repr=False)
    """Empty if the motion gate held it back."""
    size: tuple[int, int] | None
    """The camera's own width and height. A damaged picture has none."""
    captured_at: float
    format: str
    """Such as `H.264 over RTSP`."""
    frozen: str | None = None
    """Why the camera counts as frozen."""
    decoded_on: str = "cpu"


class ReaderStills(ReaderHeartbeat):
    """Sampled frames that the motion gate held back. The camera is as the last `ReaderFrame` said."""

    kind: ClassVar[str] = "stills"
    captured_at: list[float]


class ReaderLag(ReaderHeartbeat):
    """The reader has fallen behind its camera, or has caught up."""

    kind: ClassVar[str] = "lag"
    is_behind: bool


class ReaderProgress(ReaderHeartbeat):
    """The reader has come this far in a stream that its server keeps."""

    kind: ClassVar[str] = "progress"
    played: PlayedMark


class ReaderFailure(Message):
    """Why the connection ended. A reader's last message."""

    kind: ClassVar[str] = "trouble"
    state: CameraState
    reason: str


ReaderReport = ReaderHeartbeat | ReaderFailure


def length_prefixed(message: Message) -> bytes:
    data = encode(message)
    return len(data).to_bytes(LENGTH_BYTES) + data
