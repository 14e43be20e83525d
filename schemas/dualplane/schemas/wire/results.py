"""What travels from workers to subscribers."""

import hashlib
import json
import operator
from typing import ClassVar, Final

from pydantic import Field, JsonValue

from dualplane.schemas.codec import Message, Value

OK: Final = "ok"
STILL: Final = "still"
OFFLINE: Final = "offline"
LATE: Final = "late"
DROPPED: Final = "dropped"
BAD_FRAME: Final = "bad_frame"
FAILED: Final = "failed"
RECOVERED: Final = "recovered"

SHED_BY_BROKER: Final = "the broker shed it before a worker took it"
SHED_BY_WORKER: Final = "more of its tenant's frames were waiting than its max_queued allows"
WITHHELD: Final = "the producer withheld it, because the stream's worker is overloaded"
SKIPPED: Final = "its producer skipped it, because the broker did not take its frames in time"
SUBSCRIPTION_FULL: Final = "the durable subscription was full"

MAX_OUTLINE_POINTS: Final = 64
MAX_KEYPOINTS: Final = 256


def _is_none(value: object) -> bool:
    return value is None


class Classification(Value):
    """A class, with the model's score for it."""

    label: str
    score: float


class Detection(Value):
    """An object that a model found in a frame."""

    label: str
    score: float
    box: tuple[float, float, float, float]
    """x1, y1, x2, y2 in pixels of the upright frame."""
    track_id: int | None = None
    classes: list[Classification] = []
    """What the stream's `classify` stage made of it."""
    embedding: list[float] | None = Field(None, exclude_if=operator.not_)
    """What the stream's embedding model made of its crop. Left out if there is none."""
    outline: tuple[tuple[float, float], ...] = Field((), max_length=MAX_OUTLINE_POINTS, exclude_if=operator.not_)
    """The x and y of each corner of its mask or its rotated box, in the pixels of `box`. Left out if empty."""
    keypoints: tuple[tuple[float, float, float], ...] = Field((), max_length=MAX_KEYPOINTS, exclude_if=operator.not_)
    """The x, y and score of each point of a pose, in the model's order and the pixels of `box`. Left out if empty."""


def without_embeddings(detections: list[Detection]) -> list[Detection]:
    """For checkpoints and previews. An embedding is a hundred times as large as the rest of its detection."""
    return [each.model_copy(update={"embedding": None}) if each.embedding else each for each in detections]


class Event(Value):
    """Something that happened in a zone, at a line or to a camera."""

    type: str
    """`enter`, `leave`, `dwell`, `cross` or `camera`. The list may grow."""
    id: str | None = None
    """The same however often the event is computed or sent."""
    zone: str | None = None
    line: str | None = None
    direction: str | None = None
    """Of a crossing: `left_to_right` or `right_to_left`, as seen from the line's first point."""
    label: str | None = None
    track_id: int | None = None
    seconds: float | None = None
    """For how long the object has been in the zone."""
    seen: bool | None = None
    """Of a `leave`: whether the visit's end was seen. If not, `reason` says why, and `seconds` is the least it was."""
    state: str | None = None
    """The camera's new state."""
    reason: str | None = None
    box: tuple[float, float, float, float] | None = Field(None, exclude_if=_is_none)
    """Where the object is, or was last seen: x1, y1, x2, y2 in pixels of the frame."""
    occupancy: int | None = Field(None, exclude_if=_is_none)
    """Of an event in a zone: how many objects are in it afterwards."""
    picture: str | None = Field(None, exclude_if=_is_none)
    """The id of the picture of its frame."""
    seq: int | None = Field(None, exclude_if=_is_none)
    captured_at: float | None = Field(None, exclude_if=_is_none)
    """Both of the frame in which it happened, and only if that is not its result's, as just after a crash."""


class Tensor(Value):
    """One of a model's outputs, as it came."""

    shape: tuple[int, ...]
    values: list[float]
    """Flat, with the last dimension running fastest."""


class Timings(Value):
    """Milliseconds by stage. Frames that ran in one batch share `infer_ms`."""

    queue_ms: float = 0.0
    decode_ms: float = 0.0
    infer_ms: float = 0.0


class Result(Value):
    """The one outcome of the frame `(stream, run, seq)`."""

    stream: str
    run: str
    seq: int
    status: str
    """`ok`, `still`, `offline`, `late`, `dropped`, `bad_frame`, `failed` or `recovered`. The list may grow."""
    reason: str | None = None
    """Why the status is not `ok`."""
    leg: int = 0
    """On a lossless stream, the `seq` at which the producer last changed brokers. Order holds within a leg."""
    captured_at: float | None = None
    """Unix time, as the producer gave it."""
    frozen: bool = Field(False, exclude_if=operator.not_)
    """The frame is from a camera whose picture is stuck. Left out if false."""
    width: int | None = None
    height: int | None = None
    detections: list[Detection] = []
    classes: list[Classification] = []
    embedding: list[float] | None = None
    tensors: dict[str, Tensor] = {}
    """The model's outputs, with the decoder `raw`."""
    events: list[Event] = []
    muted: list[Event] = Field([], exclude_if=operator.not_)
    """Events that a zone's cool-down holds back. The history counts them, and no output sends them."""
    meta: dict[str, JsonValue] = {}
    model: str | None = None
    model_hash: str | None = None
    """SHA-256 of the ONNX file."""
    worker: str | None = None
    device: str | None = None
    timings: Timings | None = None


def picture_id(result: Result) -> str:
    """That of its frame's picture."""
    return _id(result, -1, "picture")


def event_id(result: Result, index: int) -> str:
    return _id(result, index, result.events[index].type)


def result_id(result: Result) -> str:
    return _id(result, -1, "result")


def with_event_ids(result: Result) -> Result:
    """Fills in those that are missing. A queue may hold results from before events had ids."""
    if all(event.id for event in (*result.events, *result.muted)):
        return result
    events = [each.model_copy(update={"id": each.id or event_id(result, n)}) for n, each in enumerate(result.events)]
    muted = [each.model_copy(update={"id": each.id or _id(result, n, "muted")}) for n, each in enumerate(result.muted)]
    return result.model_copy(update={"events": events, "muted": muted})


def _id(result: Result, index: int, kind: str) -> str:
    return hashlib.sha256(json.dumps([result.stream, result.run, result.seq, index, kind]).encode()).hexdigest()[:32]


class Gap(Value):
    """Every frame of the run below `before` that has no outcome yet was dropped."""

    stream: str
    run: str
    before: int
    first: int | None = None
    """Where the gap starts. A worker cannot know after the crash of the last, or a change of brokers."""
    reason: str
    queues: list[str] | None = None
    """If given, only the queues of these names lack the results, and a reader of any other skips the gap."""


class ResultBatch(Message):
    """The envelope on the results exchange. It may mix streams; each one's outcomes are in order."""

    kind: ClassVar[str] = "results"
    outcomes: list[Result | Gap]


class RunNotice(Message):
    """Tells subscribers where a run starts and ends, so that they can account for its first and last frames."""

    kind: ClassVar[str] = "run"
    stream: str
    run: str
    count: int | None = None
    """How many frames the run had. Absent when it opens."""
