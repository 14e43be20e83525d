"""The interface of a stage. A batch stage runs in a device's slot; an ordered stage sees a stream's frames in order."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, tzinfo
from typing import Any, NamedTuple

from pydantic import JsonValue

from dualplane.inference.decoding_process import DecodeReply, DecodeRequest
from dualplane.inference.model import DecodedBatch
from dualplane.inference.tiling import TILE_SCORE, TileCache
from dualplane.media.images.codec import DecodedImage
from dualplane.schemas.site.spec import OTHER_LABELS, StreamSpec
from dualplane.schemas.wire.checkpoint import Tracking
from dualplane.schemas.wire.results import Detection, Event, Result, picture_id
from dualplane.vision.detections import DetectionArrays
from dualplane.vision.preprocessing import ResizedImage
from dualplane.vision.tracking.candidates import WEAK_SCORE
from dualplane.vision.tracking.sightings import Sighting
from dualplane.worker.models.registry import LoadedModel, Replica


class StagePlan(NamedTuple):
    """The batch stages of one stream, in order, each with the model that it is given."""

    spec: StreamSpec
    model: LoadedModel
    stages: Mapping["BatchStage", LoadedModel]
    needs_pixels: bool
    tile_cache: TileCache | None = None
    """Only with moving tiles. It is no state of the stream: an empty one gives the same results."""
    timezone: tzinfo = UTC

    @property
    def max_batch(self) -> int:
        """Of its later models. Frames go together for their sake, even if the stream's model takes one at a time."""
        later = (model for model in self.stages.values() if model is not self.model)
        return max((each.model.max_batch for model in later for each in model.replicas.values()), default=1)

    @property
    def threshold(self) -> float:
        """For the labels that `spec.thresholds` does not name."""
        return self.spec.thresholds.get(OTHER_LABELS, self.model.record.options.threshold)

    @property
    def least_shown(self) -> float:
        """Nothing lower is in this stream's results. With tiles, a weak box may get the score of a surer piece."""
        return min([self.threshold, TILE_SCORE if self.spec.tiles else 1.0, *self.spec.thresholds.values()])

    @property
    def least_score(self) -> float:
        """The model need not report anything lower for this stream."""
        return min(self.least_shown, WEAK_SCORE if self.spec.tracked else 1.0)

    def kept(self, detections: Sequence[Detection]) -> DetectionArrays:
        """What this stream wants of them: those that reach its thresholds and, if it is tracked, the weak ones."""
        found, most = DetectionArrays.of(detections), WEAK_SCORE if self.spec.tracked else 1.0
        by_label = {label: min(score, most) for label, score in self.spec.thresholds.items()}
        return found.select(found.reaching(min(self.threshold, most), by_label))


@dataclass(eq=False, slots=True)
class BatchFrame:
    """What the batch stages have made of one frame so far, which becomes its result."""

    plan: StagePlan
    image: bytes
    pixels: DecodedImage | None = None
    """Only if a stage `needs_pixels`. At full size, unless the image is slow: those pixels stay in a child process."""
    resized: ResizedImage | None = None
    """Only of a slow image: the model's input, as the child process made it."""
    batch: DecodedBatch | None = None
    position: int = 0
    """In `batch`."""
    detections: Sequence[Detection] = ()
    """In pixels of the image. A tracked stream's include weak ones, below its thresholds."""
    tile_inputs: list[ResizedImage] = field(default_factory=list)
    """Only of a slow image."""
    tiles_run: int | None = None
    crops: dict[int, DecodedImage | ResizedImage] = field(default_factory=dict)
    """By position in `detections`."""
    meta: dict[str, JsonValue] = field(default_factory=dict)
    """Added to the producer's."""
    fields: dict[str, Any] = field(default_factory=dict)
    """What a model may fill in of the `Result`, such as `classes`. Only an ordered stage adds events."""
    stage_s: dict[str, float] = field(default_factory=dict)
    gpu_s: dict[str, float] = field(default_factory=dict)
    """The part of `stage_s` that was a GPU's own time."""
    error: Exception | None = None
    """Once it is set, the remaining stages skip the frame."""


class BatchStage(ABC):
    """Works on a batch of frames from any streams and tenants, in several threads at once. So it keeps no state."""

    name: str
    """Its label in metrics and in `dualplane explain`."""
    setting: str | None = None
    """The field of `StreamSpec` that turns it on. With None, every stream has it."""
    needs_pixels = False

    @abstractmethod
    def run(self, frames: Sequence[BatchFrame], replica: Replica) -> None:
        """`replica` is the model that its setting names, or else the stream's. If it raises, each frame runs alone."""

    def is_on(self, spec: StreamSpec) -> bool:
        return self.setting is None or ((value := getattr(spec, self.setting)) is not None and value is not False)

    def weight(self, frame: BatchFrame) -> float:
        """The frame's part in the batch's time, by which its stream is charged."""
        return 1.0

    def child_request(self, frame: BatchFrame, replica: Replica) -> DecodeRequest | None:
        """Only for a slow image: what the child process that decodes it must do before `run`."""
        return None

    def take_reply(self, frame: BatchFrame, reply: DecodeReply) -> None:
        raise NotImplementedError


class TrackerInput(NamedTuple):
    """A frame's detections, with the weak ones. Those that reach the model's threshold become the result's."""

    detections: Sequence[Detection]
    threshold: float


@dataclass(slots=True)
class OrderedFrame:
    """A frame's result, of any status, on its way through the ordered stages. A stage replaces `result` with a copy."""

    result: Result
    spec: StreamSpec
    to_track: TrackerInput | None = None
    is_last: bool = False
    """It ends a recording."""
    is_left_over: bool = False
    """It comes from an ended run's spool."""
    may_be_repeat: bool = False
    """An earlier owner may have answered it, and then subscribers drop this result."""
    is_stranded: bool = False
    """It was stuck on a broker or in a spool, and later frames have been tracked since."""
    has_tracker: bool = False
    sightings: list[Sighting] | None = None
    """None unless the tracker saw the frame. For a `still` one, these are the last frame's objects."""
    departures: list[Sighting] = field(default_factory=list)
    """At the end of a recording: where the objects that were under way went."""
    number: int | None = None
    """The tracker's own count of frames."""
    after_outage: bool = False
    timezone: tzinfo = UTC
    """The one that the zones' schedules go by."""
    has_image: bool = False
    """A picture can be made of it."""
    earlier_picture: str | None = None
    """If not: an earlier owner's picture of the last image that ran."""
    is_picture_named: bool = False

    def with_picture(self, events: list[Event]) -> list[Event]:
        """The events that happened in this frame, each naming its picture. Only then is one made."""
        if not events or not (picture := picture_id(self.result) if self.has_image else self.earlier_picture):
            return events
        self.is_picture_named = self.has_image
        return [each.model_copy(update={"picture": picture}) for each in events]


class OrderedStage(ABC):
    """Works on one stream's results, one by one, on the event loop. So it must be quick, and must not raise."""

    name: str

    def __init__(self, saved: Tracking) -> None:  # noqa: B027 - A stage without state has nothing to restore.
        """Goes on from the stream's checkpoint."""

    @abstractmethod
    def wants(self, frame: OrderedFrame) -> bool: ...

    @abstractmethod
    def run(self, frame: OrderedFrame) -> None:
        """A result to which it adds events is saved, with every stage's state, before it is published."""

    def state(self) -> dict[str, Any]:
        """Its own fields of `Tracking`, for the checkpoint."""
        return {}

    @property
    def is_empty(self) -> bool:
        """Whether nothing would be lost with its state. While it is false, the checkpoint is saved every second."""
        return True
