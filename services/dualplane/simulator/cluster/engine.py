"""Stand-ins for video files and ONNX Runtime. An image is only its picture's number.

Every picture shows one object that walks to and fro, through a zone and over a line.
"""

import asyncio
import random
from collections.abc import Callable, Container, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from dualplane.inference.errors import DeviceError
from dualplane.inference.model import DecodedBatch, Prediction
from dualplane.inference.sessions.batch_buffer import BatchBuffers
from dualplane.ingest.recording_reader import Recording
from dualplane.media.errors import BadFrame
from dualplane.media.files.reader import SourceFrame
from dualplane.media.frames.encoded import EncodedFrame
from dualplane.media.images.codec import DecodedImage
from dualplane.schemas.control.heartbeat import DeviceHealth, DeviceReport
from dualplane.schemas.records.cluster import ModelRecord
from dualplane.schemas.records.profiles import Cost, Measurement, Sample, Workload
from dualplane.schemas.site.spec import LineSpec, ZoneSpec
from dualplane.schemas.wire.results import Classification, Detection
from dualplane.vision.preprocessing import Preprocessing, Preprocessor, ResizedImage
from dualplane.worker.models.engine import WarmModel
from dualplane.worker.models.watchdog import Watching
from dualplane.worker.streams.pictures import WaitingPicture

T = TypeVar("T")

WIDTH, HEIGHT = 1000, 100_000
ZONES = {"door": ZoneSpec(points=((0.34, 0), (1, 0), (1, 1), (0.34, 1)), anchor="centre", dwell=0.6)}
LINES = {"gate": LineSpec(points=((0.375, 0), (0.375, 1)), anchor="centre")}
FOOTAGE_FPS = 8
FOOTAGE_PICTURES = 73
"""The last is on a whole second, so every rate samples it."""
BROKEN = b"broken"
DEADLY = b"deadly"
"""Crashes the process that runs it."""

_BLACK = DecodedImage.of(np.zeros((HEIGHT, WIDTH, 3), np.uint8))
_STEPS_EACH_WAY = 6
_STEP = 35
_MOST_DIGITS = 16


def image_of(picture: int, size_bytes: int = 0) -> bytes:
    """Padded to the size, so that it weighs on links and queues as a real one does."""
    return (b"%d" % picture).ljust(size_bytes)


async def picture_of(tenant: str, picture: WaitingPicture) -> bytes:
    """An event's picture is its image as it came."""
    return picture.image


def detection_in(picture: int) -> Detection:
    """The top of its box is the picture's number."""
    x = _STEP * (_STEPS_EACH_WAY - abs(picture % (2 * _STEPS_EACH_WAY) - _STEPS_EACH_WAY))
    return Detection(label="thing", score=0.9, box=(x, picture, x + 500, HEIGHT))


class SimulatedRecording(Recording):
    """Stands in for a video file."""

    def fingerprint(self) -> str:
        return str(self._path)

    def frames(self) -> Generator[SourceFrame, None, None]:
        yield from map(_source_frame, range(FOOTAGE_PICTURES))

    async def call(self, work: Callable[[], T]) -> T:
        return work()

    def close(self, last_work: Callable[[], None]) -> None:
        last_work()


def _source_frame(picture: int) -> SourceFrame:
    return SourceFrame(lambda _, offset_s: EncodedFrame(image_of(picture), offset_s), picture / FOOTAGE_FPS)


@dataclass(frozen=True)
class _SimulatedBatch(DecodedBatch):
    pictures: dict[int, int] = field(default_factory=dict)
    taken_s: float = 0.0


@dataclass
class SimulatedDevice:
    """A host's CPU or GPU. It outlasts the host's workers."""

    id: str = "cpu"
    speed: float = 1.0
    """Models take their cost divided by this. Devices that are equally quick share their name, and so their profile."""
    throttle: float = 1.0
    """The share of that speed that it has now."""
    slots: int | None = None
    """By default two on a CPU, and one on a GPU."""
    jitter: float = 0.7
    """A batch takes up to this share more or less than its usual time."""
    costs: Mapping[str, Cost] = field(default_factory=dict)
    """By the model's name. Any other takes 30 ms a frame on a CPU, and 20 on a GPU."""


class SimulatedEngine:
    """A device and every model on it. Work is done at once, and its virtual time is slept afterwards."""

    max_batch = 8
    decoder_name = "classify"
    preprocessor = Preprocessor(Preprocessing(), None)

    def __init__(self, rng: random.Random, crash: Callable[[], None], device: SimulatedDevice | None = None) -> None:
        self.hardware = device = device or SimulatedDevice()
        name = f"simulated {device.id}" + (f" at {device.speed:g}x" if device.speed != 1 else "")
        self.device = DeviceReport(id=device.id, name=name, slots=device.slots or (2 if device.id == "cpu" else 1))
        self.warm_s = 0.03 if device.id == "cpu" else 0.02
        self.hangs = False
        self.is_broken = False
        self._rng = rng
        self._crash = crash
        self._clock_s = self._busy_s = 0.0
        self._is_deadly = False

    async def fetch(self, record: ModelRecord) -> None:
        pass

    async def load(self, record: ModelRecord, watching: Watching) -> WarmModel:
        with watching():
            await asyncio.sleep(self._rng.uniform(0.05, 0.4))
            if self.hangs:
                await asyncio.Event().wait()
        cost = self.hardware.costs.get(record.name)
        return WarmModel(_ModelWithCost(self, cost) if cost else self, self._time_s(cost, 1))

    async def run(self, work: Callable[[], object]) -> None:
        self._clock_s, self._busy_s, self._is_deadly = 0.0, 0.0, False
        work()
        is_deadly = self._is_deadly
        await asyncio.sleep(self._busy_s)
        if is_deadly:
            self._crash()
        if self.hangs or is_deadly:
            await asyncio.Event().wait()
        if self.is_broken:
            raise DeviceError("it fell off the bus")

    def clock(self) -> float:
        return self._clock_s

    def decode(
        self, images: Sequence[bytes | ResizedImage], keep: Container[int], extra_s: float, cost: Cost | None = None
    ) -> DecodedBatch:
        jitter = self.hardware.jitter
        taken_s = self._time_s(cost, len(images)) * self._rng.uniform(1 - jitter, 1 + jitter)
        self._busy_s, self._is_deadly = self._busy_s + taken_s, DEADLY in images
        batch = _SimulatedBatch(BatchBuffers(self.preprocessor, 0, 1), [0.0] * len(images), taken_s=taken_s)
        for position, image in enumerate(images):
            if image in (BROKEN, DEADLY):
                batch.errors[position] = BadFrame("the image is broken")
            else:
                batch.pictures[position] = int(image[:_MOST_DIGITS]) if isinstance(image, bytes) else 0
                batch.kept[position] = _BLACK
        return batch

    def infer(self, batch: DecodedBatch, min_score: float | None, least_shown: float = 0.0) -> dict[int, Prediction]:
        assert isinstance(batch, _SimulatedBatch)
        self._clock_s += batch.taken_s
        return {n: Prediction(WIDTH, HEIGHT, [detection_in(picture)]) for n, picture in batch.pictures.items()}

    def predict_decoded(
        self, images: Sequence[DecodedImage | ResizedImage], cost: Cost | None = None
    ) -> Iterator[Prediction]:
        taken_s = self._time_s(cost, len(images))
        self._clock_s += taken_s
        self._busy_s += taken_s
        return (Prediction(1, 1, classes=[Classification(label="kind", score=1.0)]) for _ in images)

    async def measure(self, record: ModelRecord) -> Measurement:
        await asyncio.sleep(self._rng.uniform(0.2, 1.0))
        frame = Workload(operations=1e9, input_bytes=1e5)
        cost = self.hardware.costs.get(record.name)
        timed = [Sample(workload=frame, count=n, transfer_s=0.0, compute_s=self._time_s(cost, n)) for n in (1, 2, 4)]
        return Measurement(samples=timed)

    async def read_health(self) -> DeviceHealth:
        """Only a GPU says that it is throttled."""
        return DeviceHealth(throttled=None if self.device.id == "cpu" else self.hardware.throttle < 1)

    async def probe(self) -> None:
        await self.run(lambda: self.decode([b"0"], (), 0.0))

    async def close(self) -> None:
        pass

    def _time_s(self, cost: Cost | None, frames: int) -> float:
        return (cost.of(frames) if cost else frames * self.warm_s) / (self.hardware.speed * self.hardware.throttle)


class _ModelWithCost:
    max_batch = SimulatedEngine.max_batch
    decoder_name = SimulatedEngine.decoder_name
    preprocessor = SimulatedEngine.preprocessor

    def __init__(self, engine: SimulatedEngine, cost: Cost) -> None:
        self._engine = engine
        self._cost = cost

    def decode(self, images: Sequence[bytes | ResizedImage], keep: Container[int], extra_s: float) -> DecodedBatch:
        return self._engine.decode(images, keep, extra_s, self._cost)

    def infer(self, batch: DecodedBatch, min_score: float | None, least_shown: float = 0.0) -> dict[int, Prediction]:
        return self._engine.infer(batch, min_score, least_shown)

    def predict_decoded(self, images: Sequence[DecodedImage | ResizedImage]) -> Iterator[Prediction]:
        return self._engine.predict_decoded(images, self._cost)
