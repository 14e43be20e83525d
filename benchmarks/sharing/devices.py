"""A device of a set speed, so that unequal workers can share one machine without slowing one another.

A CPU quota cannot do that: on two hyperthreads, a frame takes up to twice the CPU time while the other one is busy.
"""

import random
import time
from typing import cast

from dualplane.inference.devices import choose_device
from dualplane.inference.model import DecodedBatch, Prediction
from dualplane.schemas.records.cluster import ModelRecord
from dualplane.schemas.records.profiles import Measurement, Sample, Workload
from dualplane.worker.models.engine import ModelCache, OnnxEngine, RunnableModel, WarmModel
from dualplane.worker.models.watchdog import Watching

_SPREAD = 0.2
"""A batch takes up to this much more or less than the mean."""


class _PacedModel:
    """Runs the real model, and keeps its slot until the frames' time is up. Decoding takes its real time on top."""

    def __init__(self, model: RunnableModel, frame_s: float) -> None:
        self._model = model
        self._frame_s = frame_s
        self._rng = random.Random(0)

    def __getattr__(self, name: str) -> object:
        return getattr(self._model, name)

    def infer(self, batch: DecodedBatch, min_score: float | None, least_shown: float = 0.0) -> dict[int, Prediction]:
        started_s = time.perf_counter()
        predictions = self._model.infer(batch, min_score, least_shown)
        whole_s = len(predictions) * self._frame_s * self._rng.uniform(1 - _SPREAD, 1 + _SPREAD)
        time.sleep(max(started_s + whole_s - time.perf_counter(), 0.0))
        return predictions


class PacedEngine(OnnxEngine):
    """One slot, whose model does `fps` frames a second."""

    def __init__(self, fps: float, cache: ModelCache) -> None:
        super().__init__(choose_device("cpu"), 1, cache)
        self.device = self.device.model_copy(update={"name": f"CPU at {fps:g} frames/s", "runtimes": ()})
        self._frame_s = 1 / fps

    async def load(self, record: ModelRecord, watching: Watching) -> WarmModel:
        warm = await super().load(record, watching)
        return WarmModel(cast(RunnableModel, _PacedModel(warm.model, self._frame_s)), self._frame_s)

    async def measure(self, record: ModelRecord) -> Measurement:
        frame = Workload(operations=1e8, input_bytes=1e4)
        return Measurement(
            samples=[Sample(workload=frame, count=n, transfer_s=0.0, compute_s=n * self._frame_s) for n in (1, 2, 4)]
        )
