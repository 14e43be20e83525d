"""A device of a stated speed. It takes its time by sleeping, on virtual time and on the testbed alike."""

import asyncio
import random
from collections.abc import Callable, Container, Sequence

from benchmarks.placing.sites import MODELS_S, WorkerPlan
from dualplane.inference.model import DecodedBatch, Prediction
from dualplane.inference.sessions.batch_buffer import BatchBuffers
from dualplane.runtime.control.plane import ControlPlane, Subject
from dualplane.runtime.data.brokers import DataPlanes
from dualplane.runtime.service.settings import Settings
from dualplane.schemas.control.heartbeat import DeviceHealth, DeviceReport
from dualplane.schemas.records.cluster import ModelRecord
from dualplane.schemas.records.profiles import Sample, Workload
from dualplane.vision.preprocessing import Preprocessing, Preprocessor
from dualplane.worker.models.engine import WarmModel
from dualplane.worker.models.watchdog import Watching
from dualplane.worker.service import Worker

_LOAD_S = 0.5
_NOISE = (0.85, 1.15)


def throttling_of(worker: str) -> Subject:
    """On which a device is told the share of its speed that it has left."""
    return ("throttling", worker)


def device_name(plan: WorkerPlan) -> str:
    return f"{plan.speed} cores"


def profile_samples(plan: WorkerPlan, model: str) -> list[Sample]:
    """What the predictor would measure."""
    workload, frame_s = Workload(operations=MODELS_S[model] * 1e11, input_bytes=1e5), MODELS_S[model] / plan.speed
    return [Sample(workload=workload, count=count, transfer_s=0, compute_s=count * frame_s) for count in (1, 2, 4)]


async def run_worker(plan: WorkerPlan, control: ControlPlane, planes: DataPlanes) -> None:
    engine = SleepingEngine(plan)
    await control.subscribe(throttling_of(plan.name), engine.throttle)
    await Worker(Settings.model_construct(name=plan.name), control, planes, [engine]).run()


class SleepingEngine:
    """It has one slot, and does not report that it throttles. Only a predictor would ask it to measure a model."""

    def __init__(self, plan: WorkerPlan) -> None:
        self.device = DeviceReport(id="cpu", name=device_name(plan), slots=1)
        self._full_speed = self._speed = plan.speed
        self._rng = random.Random(plan.name)
        self._worked_s = 0.0

    def throttle(self, share: bytes) -> None:
        self._speed = self._full_speed * float(share)

    def spend(self, core_s: float) -> None:
        self._worked_s += core_s / self._speed * self._rng.uniform(*_NOISE)

    async def fetch(self, record: ModelRecord) -> None:
        pass

    async def load(self, record: ModelRecord, watching: Watching) -> WarmModel:
        await asyncio.sleep(_LOAD_S)
        return WarmModel(_TimedModel(self, MODELS_S[record.name]), MODELS_S[record.name] / self._speed)

    async def run(self, work: Callable[[], None]) -> None:
        before_s = self._worked_s
        work()
        await asyncio.sleep(self._worked_s - before_s)

    def clock(self) -> float:
        return self._worked_s

    async def read_health(self) -> DeviceHealth:
        return DeviceHealth()


class _TimedModel:
    """Looks at no image, and finds nothing."""

    max_batch = 1
    decoder_name = "classify"
    preprocessor = Preprocessor(Preprocessing(), None)

    def __init__(self, engine: SleepingEngine, core_s: float) -> None:
        self._engine = engine
        self._core_s = core_s
        self._buffers = BatchBuffers(self.preprocessor, 0, 1)

    def decode(self, images: Sequence[bytes], keep: Container[int], extra_s: float) -> DecodedBatch:
        return DecodedBatch(self._buffers, [0.0] * len(images))

    def infer(self, batch: DecodedBatch, min_score: float | None, least_shown: float = 0.0) -> dict[int, Prediction]:
        self._engine.spend(len(batch.each_s) * self._core_s)
        return {position: Prediction(1, 1) for position in range(len(batch.each_s))}
