"""Stands in for ONNX Runtime: takes virtual time, and sees the picture whose number is written in the image."""

import asyncio
import random
from collections.abc import Callable, Sequence

from dualplane.inference.errors import DeviceError
from dualplane.inference.model import Batch, Prediction
from dualplane.media.errors import BadFrame
from dualplane.schemas.control.heartbeat import DeviceHealth, DeviceReport
from dualplane.schemas.records.cluster import ModelRecord
from dualplane.schemas.records.profiles import Sample, Workload
from dualplane.schemas.wire.checkpoint import Box
from dualplane.schemas.wire.results import Classification
from dualplane.simulator.cluster.scene import HEIGHT, WIDTH, detection_in
from dualplane.vision.preprocessing import Preprocessing, Preprocessor, ResizedImage

BROKEN = b"broken"
DEADLY = b"deadly"
"""Crashes the process that runs it."""


class SimulatedEngine:
    max_batch = 8
    memory_bytes: int | None = None
    preprocessor = Preprocessor(Preprocessing(), None)

    def __init__(self, chance: random.Random, crash: Callable[[], None], device: str = "cpu") -> None:
        self.device = DeviceReport(id=device, name=f"simulated {device}", slots=2 if device == "cpu" else 1)
        self.warm_s = 0.03 if device == "cpu" else 0.02
        self.hangs = False
        self.is_broken = False
        self._chance = chance
        self._crash = crash

    async def fetch(self, record: ModelRecord) -> None:
        pass

    async def load(self, record: ModelRecord) -> "SimulatedEngine":
        await asyncio.sleep(self._chance.uniform(0.05, 0.4))
        if self.hangs:
            await asyncio.Event().wait()
        return self

    async def predict(self, images: Sequence[bytes | ResizedImage], min_score: float | None) -> Batch:
        taken_s = len(images) * self.warm_s * self._chance.uniform(0.3, 1.7)
        await asyncio.sleep(taken_s)
        if DEADLY in images:
            self._crash()
        if self.hangs or DEADLY in images:
            await asyncio.Event().wait()
        if self.is_broken:
            raise DeviceError("it fell off the bus")
        return Batch([_see(image) for image in images], 0.0, taken_s, [0.0] * len(images))

    async def classify_crops(self, image: bytes, boxes: Sequence[Box]) -> list[list[Classification]]:
        return await self.classify_fitted([None] * len(boxes))

    async def classify_fitted(self, crops: Sequence[ResizedImage | None]) -> list[list[Classification]]:
        await asyncio.sleep(self.warm_s)
        return [[Classification(label="kind", score=1.0)] for _ in crops]

    async def measure(self, record: ModelRecord) -> list[Sample]:
        await asyncio.sleep(self._chance.uniform(0.2, 1.0))
        frame = Workload(operations=1e9, input_bytes=1e5)
        return [Sample(workload=frame, count=n, transfer_s=n * 0.001, compute_s=n * self.warm_s) for n in (1, 2, 4)]

    async def read_health(self) -> DeviceHealth:
        return DeviceHealth()

    async def probe(self) -> None:
        await self.predict([b"0"], None)

    async def close(self) -> None:
        pass


def _see(image: bytes | ResizedImage) -> Prediction | BadFrame:
    if image == BROKEN:
        return BadFrame("the image is broken")
    return Prediction(WIDTH, HEIGHT, [detection_in(0 if isinstance(image, ResizedImage) else int(image))], [])
