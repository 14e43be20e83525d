"""The models that a worker has loaded, or is loading."""

import asyncio
import logging
from collections.abc import Callable, Collection, Sequence

from dualplane.runtime.service import Spawn
from dualplane.runtime.timing import now_s
from dualplane.schemas.control import ModelReport
from dualplane.schemas.errors import DualplaneError, Unavailable
from dualplane.schemas.records import ModelRecord
from dualplane.schemas.results import Classification
from dualplane.schemas.zones import Box
from dualplane.vision.model import Batch
from dualplane.worker.engine import Engine, Predictor
from dualplane.worker.watchdog import Watchdog

log = logging.getLogger(__name__)

_IDLE_S = 60.0
_RETRY_UNAVAILABLE_S = 1.0
_UNAVAILABLE_FOR_S = 10.0
_RETRY_FAILED_S = 15.0
_SMOOTHING = 0.02


class ShelvedModel:
    def __init__(self, record: ModelRecord) -> None:
        self.record = record
        self.ready = asyncio.Event()
        self.failed = False
        self.reason: str | None = None
        self.service_s = 0.0
        self.max_batch = 1
        self.wanted_s = now_s()
        self._predictor: Predictor | None = None

    async def load(self, engine: Engine, watchdog: Watchdog, on_news: Callable[[], None]) -> None:
        give_up_s = now_s() + _UNAVAILABLE_FOR_S
        while self._predictor is None:
            try:
                await engine.fetch(self.record)
                with watchdog.watching(self.record.name, expected_s=watchdog.limit_s):
                    self._predictor = await engine.load(self.record)
            except DualplaneError as error:
                if str(error) != self.reason:
                    log.error("cannot load model %s: %s", self.record.name, error, extra={"model": self.record.name})
                passing = isinstance(error, Unavailable)
                self.failed, self.reason = not passing or now_s() > give_up_s, str(error)
                on_news()
                await asyncio.sleep(_RETRY_UNAVAILABLE_S if passing else _RETRY_FAILED_S)
        self.failed, self.reason = False, None
        self.service_s, self.max_batch = self._predictor.warm_s, self._predictor.max_batch
        log.info("model %s is warm, at %.1f ms a frame", self.record.name, self.service_s * 1000)
        self.ready.set()
        on_news()

    async def predict(self, images: Sequence[bytes], min_score: float | None) -> Batch:
        assert self._predictor is not None
        batch = await self._predictor.predict(images, min_score)
        self.service_s += _SMOOTHING * ((batch.decode_s + batch.infer_s) / len(images) - self.service_s)
        return batch

    async def classify_crops(self, image: bytes, boxes: Sequence[Box]) -> list[list[Classification]]:
        assert self._predictor is not None
        return await self._predictor.classify_crops(image, boxes)

    def report(self) -> ModelReport:
        if self.ready.is_set():
            return ModelReport(identity=self.record.identity, state="ready", service_s=self.service_s)
        state = "failed" if self.failed else "loading"
        return ModelReport(identity=self.record.identity, state=state, reason=self.reason)


class Shelf:
    def __init__(self, engine: Engine, watchdog: Watchdog, spawn: Spawn, on_news: Callable[[], None]) -> None:
        self._watchdog = watchdog
        self._engine = engine
        self._spawn = spawn
        self._on_news = on_news
        self._models: dict[str, tuple[ShelvedModel, asyncio.Task[None]]] = {}

    def get(self, record: ModelRecord) -> ShelvedModel:
        """Starts loading it if need be."""
        if record.identity not in self._models:
            model = ShelvedModel(record)
            self._models[record.identity] = (
                model,
                self._spawn(model.load(self._engine, self._watchdog, self._on_news)),
            )
        model, _ = self._models[record.identity]
        model.wanted_s = now_s()
        return model

    def unload_idle(self, in_use: Collection[ShelvedModel]) -> None:
        for identity, (model, loading) in list(self._models.items()):
            if model in in_use:
                model.wanted_s = now_s()
            elif now_s() - model.wanted_s > _IDLE_S:
                loading.cancel()
                del self._models[identity]

    def reports(self) -> list[ModelReport]:
        return [model.report() for model, _ in self._models.values()]
