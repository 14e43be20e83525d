"""One model on one device, and how it has run there."""

from collections.abc import Sequence

from dualplane.inference.model import Batch
from dualplane.policy.batching.splitting import DeviceSpeed
from dualplane.schemas.control.heartbeat import DeviceReport, ModelTiming
from dualplane.schemas.records.cluster import ModelRecord
from dualplane.schemas.records.profiles import Cost
from dualplane.schemas.wire.checkpoint import Box
from dualplane.schemas.wire.results import Classification
from dualplane.vision.preprocessing import ResizedImage
from dualplane.worker.models.engine import DeviceModelRunner

_SMOOTHING = 0.02


class Replica:
    """Its pace follows the last few batches, for the split. Its usage is far steadier, for placement."""

    def __init__(self, record: ModelRecord, device: DeviceReport, predictor: DeviceModelRunner) -> None:
        self.record = record
        self.device = device.id
        self.slots = device.slots
        self.pace = DeviceSpeed(Cost(each_s=predictor.warm_s), predictor.max_batch)
        self.service_s = predictor.warm_s
        self.preprocessor = predictor.preprocessor
        self._batch = 1.0
        self._frames = 0
        self._predictor = predictor

    async def predict(self, images: Sequence[bytes | ResizedImage], min_score: float | None) -> Batch:
        batch = await self._predictor.predict(images, min_score)
        if count := batch.inferred:
            self.service_s += _SMOOTHING * (batch.model_s / count - self.service_s)
            self._batch += _SMOOTHING * (count - self._batch)
            self._frames += count
        return batch

    async def classify_crops(self, image: bytes, boxes: Sequence[Box]) -> list[list[Classification]]:
        return await self._predictor.classify_crops(image, boxes)

    async def classify_fitted(self, crops: Sequence[ResizedImage | None]) -> list[list[Classification]]:
        return await self._predictor.classify_fitted(crops)

    def usage(self) -> ModelTiming:
        memory_bytes = self._predictor.memory_bytes
        return ModelTiming(service_s=self.service_s, batch=self._batch, frames=self._frames, memory_bytes=memory_bytes)
