"""Where models run: threads beside the event loop. ONNX Runtime and the JPEG decoder release the GIL."""

import asyncio
import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from dualplane.inference.devices import Device
from dualplane.inference.gpu.health import read_health
from dualplane.inference.model import Batch, Model
from dualplane.inference.probe import DeviceProbe
from dualplane.inference.profiles.process import measure
from dualplane.policy.batching.splitting import QUANTUM_S
from dualplane.schemas.control.heartbeat import DeviceHealth, DeviceReport
from dualplane.schemas.records.cluster import ModelRecord
from dualplane.schemas.records.profiles import Sample
from dualplane.schemas.wire.checkpoint import Box
from dualplane.schemas.wire.results import Classification
from dualplane.vision.preprocessing import Preprocessor, ResizedImage
from dualplane.worker.models.file_cache import ModelCache


class DeviceModelRunner(Protocol):
    max_batch: int
    warm_s: float
    """The time for one frame, as measured in the warm-up."""
    memory_bytes: int | None
    preprocessor: Preprocessor

    async def predict(self, images: Sequence[bytes | ResizedImage], min_score: float | None) -> Batch:
        """An image that would keep the slot for too long is not run, and its item is `DecodingDeferred`."""

    async def classify_fitted(self, crops: Sequence[ResizedImage | None]) -> list[list[Classification]]: ...

    async def classify_crops(self, image: bytes, boxes: Sequence[Box]) -> list[list[Classification]]: ...


class Engine(Protocol):
    """One device. Anything that runs on it raises `DeviceError` once it has a fault."""

    device: DeviceReport

    async def fetch(self, record: ModelRecord) -> None:
        """Raises `Unavailable` when it is worth trying again soon."""

    async def load(self, record: ModelRecord) -> DeviceModelRunner:
        """Returns a model that was fetched, warm."""

    async def measure(self, record: ModelRecord) -> list[Sample]:
        """Times a model that was fetched, for its profile. It keeps a deadline of its own."""

    async def read_health(self) -> DeviceHealth: ...

    async def probe(self) -> None:
        """Runs a real inference in one of the slots, or raises."""

    async def close(self) -> None: ...


class OnnxEngine:
    """A slot is a thread that decodes a batch and then runs it.

    On a CPU that gives more frames a second than any split of one frame. On a GPU, some slots decode and copy
    while another's batch is computed.
    """

    def __init__(self, device: Device, slots: int, cache: ModelCache) -> None:
        self.device = DeviceReport(id=device.id, name=device.name, slots=slots)
        self._device = device
        self._cache = cache
        self._probe: DeviceProbe | None = None
        self._slots = ThreadPoolExecutor(slots, thread_name_prefix="slot")
        # One at a time, so that no warm-up is timed beside another load.
        self._loader = ThreadPoolExecutor(1, thread_name_prefix="loader")
        self._sensor = ThreadPoolExecutor(1, thread_name_prefix="sensor")

    async def fetch(self, record: ModelRecord) -> None:
        await self._cache.fetch(record.sha256)

    async def load(self, record: ModelRecord) -> DeviceModelRunner:
        path = await self._cache.fetch(record.sha256)

        def load_and_warm() -> _ThreadedModel:
            before = read_health(self._device).memory_used_bytes
            model = Model(path, record.options, self._device, threads=1)
            warm_s, after = model.warm_up(), read_health(self._device).memory_used_bytes
            memory_bytes = None if before is None or after is None else max(after - before, 0)
            return _ThreadedModel(model, warm_s, memory_bytes, self._slots)

        return await asyncio.get_running_loop().run_in_executor(self._loader, load_and_warm)

    async def measure(self, record: ModelRecord) -> list[Sample]:
        return await measure(await self._cache.fetch(record.sha256), record.options, self._device)

    async def read_health(self) -> DeviceHealth:
        return await asyncio.get_running_loop().run_in_executor(self._sensor, read_health, self._device)

    async def probe(self) -> None:
        def run() -> None:
            self._probe = self._probe or DeviceProbe(self._device)
            self._probe.run()

        await asyncio.get_running_loop().run_in_executor(self._slots, run)

    async def close(self) -> None:
        for threads in (self._slots, self._loader, self._sensor):
            threads.shutdown(wait=False, cancel_futures=True)


class _ThreadedModel:
    def __init__(self, model: Model, warm_s: float, memory_bytes: int | None, slots: ThreadPoolExecutor) -> None:
        self.max_batch = model.max_batch
        self.warm_s = warm_s
        self.memory_bytes = memory_bytes
        self.preprocessor = model.preprocessor
        self._model = model
        self._slots = slots

    async def predict(self, images: Sequence[bytes | ResizedImage], min_score: float | None) -> Batch:
        predict = functools.partial(self._model.predict, images, min_score=min_score, extra_decode_s=QUANTUM_S)
        return await asyncio.get_running_loop().run_in_executor(self._slots, predict)

    async def classify_crops(self, image: bytes, boxes: Sequence[Box]) -> list[list[Classification]]:
        return await asyncio.get_running_loop().run_in_executor(self._slots, self._model.classify_crops, image, boxes)

    async def classify_fitted(self, crops: Sequence[ResizedImage | None]) -> list[list[Classification]]:
        return await asyncio.get_running_loop().run_in_executor(self._slots, self._model.classify_fitted, crops)
