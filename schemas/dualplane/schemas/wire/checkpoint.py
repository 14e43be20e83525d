"""What a stream's owner keeps on the broker, so that the next owner goes on as if it were the same one."""

from typing import Annotated, ClassVar, Final

from pydantic import Field

from dualplane.schemas.codec import Message, Value, decode
from dualplane.schemas.wire.results import Detection, Event, Gap, Result

MAX_TRACKS: Final = 500
"""A model reports at most 300 detections, which leaves room for lost tracks."""
MAX_LABEL_LENGTH: Final = 256
"""Tracking cuts a longer label short."""
MAX_VOTES: Final = 6
FIRST_PATIENCE_S: Final = 30.0
IDS_PER_FRAME: Final = 1000
MAX_TRACKED_SEQ: Final = 2**53 // IDS_PER_FRAME - 1
"""Keeps ids exact in readers of JSON that hold numbers as doubles."""

_Seq = Annotated[int, Field(ge=0, le=MAX_TRACKED_SEQ)]
_Id = Annotated[int, Field(ge=0, lt=2**53)]
_Axes = tuple[float, float, float, float]
Box = tuple[float, float, float, float]


class Track(Value):
    """One object. Each group of four is centre x, centre y, width and height, in pixels and frames."""

    id: _Id | None
    """None while it is tentative: no detection of it has reached the threshold."""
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
    votes: dict[str, float] = Field(default={}, max_length=MAX_VOTES)
    """The sum of its detections' scores, for the labels that lead."""
    doubt_s: float = 0.0
    """For how much longer it must be detected to be confirmed."""
    is_reported: bool = True
    """Zones and lines know of it."""
    is_hidden: bool = False
    """By a mask or a limit on size for its label."""
    origin: Box | None = None
    """Where it was first detected, as shares of the frame. None once it has moved."""
    has_appeared: bool = False
    """It was not in the frame before its first."""
    age_s: float = 0.0
    misses: int = 0
    """How many frames in a row had no detection of it."""
    unseen_s: float = 0.0
    weak_s: float = 0.0
    """For how long its detections have been below the threshold."""
    odd_s: tuple[float, float] = (0.0, 0.0)
    """For how long its boxes have been too wide, and too tall. Negative while they are too small."""
    patience_s: float = FIRST_PATIENCE_S
    """For how long its legs may be hidden. It grows while they are seen."""


class TrackerState(Value):
    """At most `MAX_TRACKS` tracks: about 250 kB of msgpack when full, with labels of the usual length."""

    seq: _Seq | None = None
    """The last frame that the tracker saw."""
    frame_size: tuple[int, int] = (1, 1)
    ids: tuple[_Id, ...] = Field(default=(), max_length=IDS_PER_FRAME)
    """Only from version 0.1: its answer to that frame."""
    tracks: tuple[Track, ...] = Field(default=(), max_length=MAX_TRACKS)


class Occupant(Value):
    """An object in a zone."""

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
    times_missed: int = 0
    """In a row."""
    dwelt: bool = False
    interrupted: bool = False
    """There has been an outage since it was last seen inside."""
    unwatched_s: float = 0.0
    """Of the time since `seen_at`, how much went by in outages."""
    muted: bool = False
    """Its `enter` was, and so its `leave` will be."""
    last_box: Box | None = None
    """Only if it came in out of sight: where it was seen before. Then `box` is where it went."""
    entered: bool = True
    """Only version 0.1 kept objects that were yet to enter, with the two counts below."""
    times_inside: int = 0
    times_outside: int = 0


class LineSide(Value):
    """Where an object last stood clear of a line."""

    line: str
    track_id: int
    x: float
    y: float
    seen_at: float


class LastAlarm(Value):
    """A zone's last `enter` or `dwell` that was not muted, for as long as its cool-down lasts."""

    zone: str
    type: str
    at: float
    """The `captured_at` of its frame."""


class RegionState(Value):
    """Which objects are in a stream's zones, and on which side of its lines."""

    clock_s: float = 0.0
    captured_at: float | None = None
    occupants: list[Occupant] = []
    sides: list[LineSide] = []
    alarms: list[LastAlarm] = []
    scheduled_at: float | None = None
    """The `captured_at` of the last frame, of any status, that the zones' schedules were held against."""


class Scene(Value):
    """What the model last saw, as version 0.1 stored it."""

    detections: list[Detection]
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
    """The time from the frame before it."""
    mean_frame_s: float | None = None
    """A moving average of `frame_s`, without outages."""
    earlier_runs: tuple[str, ...] = ()
    passed_over: tuple[int, int] = (0, 0)
    """From and before which `seq` it last went on without this run's frames, since they were on a failed broker."""


class Tracking(Value):
    """The state of tracking and events, which carries over from frame to frame."""

    position: TrackerPosition | None = None
    tracker: TrackerState | None = None
    watching: RegionState = RegionState()
    postponed: list[Event] = []
    """Events that wait for a frame which no earlier owner can have answered."""
    postponed_muted: list[Event] = []
    events: int = 0
    """How many it has given so far, muted or not."""
    picture: str | None = None
    """The id of a picture of the last image that ran, if there is one. It serves an owner that has seen no image."""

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
    return Checkpoint(
        answered={stored.run: stored.next_seq} if stored.run else {},
        tracking=_tracking_of(stored),
        released=True,
        fps=stored.fps,
        bytes_per_s=stored.bytes_per_s,
    )


def _tracking_of(stored: HandoverState) -> Tracking:
    """Its tracks count as confirmed, so an object that was yet to enter does so when it is next seen."""
    watching = stored.watching.model_copy(update={"occupants": [o for o in stored.watching.occupants if o.entered]})
    if not (stored.run and stored.tracker and (seq := stored.tracker.seq) is not None):
        return Tracking(watching=watching)
    tracks = tuple(each.model_copy(update={"misses": seq - each.seen_seq}) for each in stored.tracker.tracks)
    frame_size = (stored.scene.width or 1, stored.scene.height or 1) if stored.scene else (1, 1)
    return Tracking(
        position=TrackerPosition(run=stored.run, seq=seq, number=seq, captured_at=watching.captured_at),
        tracker=TrackerState(seq=seq, frame_size=frame_size, tracks=tracks),
        watching=watching,
    )
