"""Where models run: threads beside the event loop. ONNX Runtime and the JPEG decoder release the GIL."""

import asyncio
import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from dualplane.schemas.control import DeviceReport
from dualplane.schemas.records import ModelRecord
from dualplane.schemas.results import Classification
from dualplane.schemas.zones import Box
from dualplane.vision.devices import Device, usable_cores
from dualplane.vision.model import Batch, Model
from dualplane.vision.probe import Probe
from dualplane.worker.model_cache import ModelCache

_GPU_SLOTS = 2  # One batch is decoded while the other computes.


class Predictor(Protocol):
    max_batch: int
    warm_s: float
    """The time for one frame, as measured in the warm-up."""

    async def predict(self, images: Sequence[bytes], min_score: float | None) -> Batch: ...

    async def classify_crops(self, image: bytes, boxes: Sequence[Box]) -> list[list[Classification]]: ...


class Engine(Protocol):
    device: DeviceReport

    async def fetch(self, record: ModelRecord) -> None:
        """Raises `Unavailable` when it is worth trying again soon."""

    async def load(self, record: ModelRecord) -> Predictor:
        """Returns a model that was fetched, warm."""

    async def probe(self) -> None:
        """Runs a real inference in one of the slots, or raises."""

    async def close(self) -> None: ...


class OnnxEngine:
    """On a CPU, one single-threaded slot for each core: more frames a second than any split of one frame."""

    def __init__(self, device: Device, slots: int | None, cache: ModelCache) -> None:
        slots = slots or (usable_cores() if device.kind == "cpu" else _GPU_SLOTS)
        self.device = DeviceReport(id=device.id, name=device.name, slots=slots)
        self._device = device
        self._cache = cache
        self._probe: Probe | None = None
        self._slots = ThreadPoolExecutor(slots, thread_name_prefix="slot")
        # One at a time, so that no warm-up is timed beside another load.
        self._loader = ThreadPoolExecutor(1, thread_name_prefix="loader")

    async def fetch(self, record: ModelRecord) -> None:
        await self._cache.fetch(record.sha256)

    async def load(self, record: ModelRecord) -> Predictor:
        path = await self._cache.fetch(record.sha256)

        def load_and_warm() -> _ThreadedModel:
            model = Model(path, record.options, self._device, threads=1)
            return _ThreadedModel(model, model.warm_up(), self._slots)

        return await asyncio.get_running_loop().run_in_executor(self._loader, load_and_warm)

    async def probe(self) -> None:
        def run() -> None:
            self._probe = self._probe or Probe(self._device)
            self._probe.run()

        await asyncio.get_running_loop().run_in_executor(self._slots, run)

    async def close(self) -> None:
        self._slots.shutdown(wait=False, cancel_futures=True)
        self._loader.shutdown(wait=False, cancel_futures=True)


class _ThreadedModel:
    def __init__(self, model: Model, warm_s: float, slots: ThreadPoolExecutor) -> None:
        self.max_batch = model.max_batch
        self.warm_s = warm_s
        self._model = model
        self._slots = slots

    async def predict(self, images: Sequence[bytes], min_score: float | None) -> Batch:
        predict = functools.partial(self._model.predict, images, min_score=min_score)
        return await asyncio.get_running_loop().run_in_executor(self._slots, predict)

    async def classify_crops(self, image: bytes, boxes: Sequence[Box]) -> list[list[Classification]]:
        return await asyncio.get_running_loop().run_in_executor(self._slots, self._model.classify_crops, image, boxes)
