"""What a stream's owner keeps on the broker, so that the next owner goes on as if it were the same one."""

from typing import Annotated, ClassVar, Final

from pydantic import AfterValidator, Field

from dualplane.schemas.codec import Message, Value, decode
from dualplane.schemas.wire.results import Detection, Event, Gap, Result, without_embeddings

MAX_TRACKS: Final = 500
"""A model reports at most 300 detections, which leaves room for lost tracks."""
MAX_LABEL_LENGTH: Final = 64
IDS_PER_FRAME: Final = 1000
MAX_TRACKED_SEQ: Final = 2**53 // IDS_PER_FRAME - 1
"""Keeps ids exact in readers of JSON that hold numbers as doubles."""

_Seq = Annotated[int, Field(ge=0, le=MAX_TRACKED_SEQ)]
_Id = Annotated[int, Field(ge=0, lt=2**53)]
_Axes = tuple[float, float, float, float]
Box = tuple[float, float, float, float]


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


class Occupant(Value):
    """An object in a zone, or about to count as in it."""

    zone: str
    track_id: int
    """The id that its events carry: the one that it came in with."""
    followed_id: int
    """The id that the tracker gives it now."""
    label: str
    box: Box
    rest_box: Box
    """Where it has been since `rest_since`."""
    rest_since: float
    since: float
    seen_at: float
    times_inside: int = 0
    times_outside: int = 0
    """In a row."""
    times_missed: int = 0
    """In a row."""
    entered: bool = False
    dwelt: bool = False
    interrupted: bool = False
    """There has been an outage since it was last seen inside."""
    unwatched_s: float = 0.0
    """Of the time since `seen_at`, how much went by in outages."""


class LineSide(Value):
    """Where an object last stood clear of a line."""

    line: str
    track_id: int
    x: float
    y: float
    seen_at: float


class RegionState(Value):
    """Which objects are in a stream's zones, and on which side of its lines."""

    clock_s: float = 0.0
    captured_at: float | None = None
    occupants: list[Occupant] = []
    sides: list[LineSide] = []


class Scene(Value):
    """What the model last saw, weak detections included. It holds for the `still` frames that follow."""

    detections: Annotated[list[Detection], AfterValidator(without_embeddings)]
    threshold: float
    width: int | None
    height: int | None


class TrackerPosition(Value):
    """The last frame that the tracker saw."""

    run: str
    seq: int
    number: int
    """The tracker's own count of frames, which goes on from one run to the next."""
    captured_at: float | None = None
    frame_s: float | None = None
    """The time from one frame to the next, of late."""
    earlier_runs: tuple[str, ...] = ()
    passed_over: tuple[int, int] = (0, 0)
    """From and before which `seq` it last went on without this run's frames, since they were on a failed broker."""


class Tracking(Value):
    """The state of tracking and events, which carries over from frame to frame."""

    position: TrackerPosition | None = None
    tracker: TrackerState | None = None
    scene: Scene | None = None
    watching: RegionState = RegionState()
    postponed: list[Event] = []
    """Events that wait for a frame which no earlier owner can have answered."""
    events: int = 0
    """How many it has given so far."""

    @property
    def recency(self) -> tuple[int, int]:
        """Of two states of one stream, the later has the higher."""
        return (self.position.number if self.position else -1, self.events)


class PoisonFrameRecord(Message):
    """Saved before a frame is run alone, and withdrawn after. If the next owner finds it, the frame killed this one."""

    kind: ClassVar[str] = "suspicion"
    run: str
    seq: int
    deaths: int


class Checkpoint(Message):
    """How far a stream is answered, its tracks, and the outcomes that may not have been published."""

    kind: ClassVar[str] = "checkpoint"
    answered: dict[str, int] = {}
    """For the last few runs: every frame below this `seq` has its outcome, published or in `unsent`."""
    unsent: list[Result | Gap] = []
    """Outcomes that may not have been published. The next owner sends these, and does not compute them again."""
    refused: list[Gap] = []
    """What a full subscription has lost of a live stream, and is yet to be told."""
    tracking: Tracking = Tracking()
    complete: bool = True
    """Its owner has published nothing that lies beyond it."""
    released: bool = False
    """Its owner let go in good order."""
    suspicion: PoisonFrameRecord | None = None
    lag_s: float = 0.0
    """How long after its `sent_at` the quickest recent frame arrived, in Unix time. A wrong clock shows here."""
    fps: float = 0.0
    bytes_per_s: float = 0.0


class HandoverState(Message):
    """What version 0.1 stored in place of a checkpoint, when an owner let go in good order."""

    kind: ClassVar[str] = "baton"
    run: str | None = None
    next_seq: int = 0
    tracker: TrackerState | None = None
    scene: Scene | None = None
    watching: RegionState = RegionState()
    fps: float = 0.0
    bytes_per_s: float = 0.0


def read_checkpoint(data: bytes) -> Checkpoint:
    """Version 0.1 stored a `HandoverState` or a `PoisonFrameRecord` alone."""
    stored: Message = decode(data, Checkpoint, HandoverState, PoisonFrameRecord)
    if isinstance(stored, PoisonFrameRecord):
        return Checkpoint(suspicion=stored, complete=False)
    if isinstance(stored, Checkpoint):
        return stored
    assert isinstance(stored, HandoverState)
    position = None
    if stored.run and stored.tracker and (seq := stored.tracker.seq) is not None:
        position = TrackerPosition(run=stored.run, seq=seq, number=seq, captured_at=stored.watching.captured_at)
    return Checkpoint(
        answered={stored.run: stored.next_seq} if stored.run else {},
        tracking=Tracking(position=position, tracker=stored.tracker, scene=stored.scene, watching=stored.watching),
        released=True,
        fps=stored.fps,
        bytes_per_s=stored.bytes_per_s,
    )
