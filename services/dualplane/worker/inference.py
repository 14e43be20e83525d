"""Runs a batch, and gives each of its frames a result."""

import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from prometheus_client import Histogram

from dualplane.runtime.timing import now_s
from dualplane.schemas.errors import DualplaneError
from dualplane.schemas.names import tenant_of
from dualplane.schemas.results import BAD_FRAME, FAILED, OK, Detection, Timings
from dualplane.vision.errors import BadFrame
from dualplane.vision.model import Prediction
from dualplane.vision.tracking import WEAK_SCORE
from dualplane.worker.flow import Job, result_for
from dualplane.worker.shelf import ShelvedModel
from dualplane.worker.watchdog import Watchdog

log = logging.getLogger(__name__)

MAX_CROPS = 32
"""The second stage is shown no more than this many of a frame's detections, the surest first."""


class Task(NamedTuple):
    job: Job
    second: ShelvedModel | None


class Inference:
    def __init__(self, worker: str, device: str, watchdog: Watchdog) -> None:
        self.inferred_s = -math.inf
        """When a batch last gave a real answer."""
        self.latency = Histogram(
            "dualplane_frame_latency_seconds", "From sending to an ok result.", ["tenant"], registry=None
        )
        self._signature = {"worker": worker, "device": device}
        self._watchdog = watchdog

    async def run(self, model: ShelvedModel, tasks: Sequence[Task]) -> None:
        started_s, tracked = now_s(), [task.job.flow.spec.tracked for task in tasks]
        try:
            with self._watchdog.watching(model.record.name, len(tasks) * model.service_s):
                batch = await model.predict([t.job.frame.image for t in tasks], WEAK_SCORE if any(tracked) else None)
        except Exception as error:  # noqa: BLE001 - whatever a model does with one frame must not stop the others.
            if len(tasks) == 1:
                self._fail(tasks[0].job, model, error)
                return
            for task in tasks:
                await self.run(model, [task])
            return
        for task, item, track in zip(tasks, batch.items, tracked, strict=True):
            if isinstance(item, BadFrame):
                self.finish(task.job, model, BAD_FRAME, reason=str(item))
                continue
            timings = Timings(
                queue_ms=milliseconds(started_s - task.job.sent_s),
                decode_ms=milliseconds(batch.decode_s / len(tasks)),
                infer_ms=milliseconds(batch.infer_s),
            )
            try:
                await self._succeed(task, model, item, timings, track=track)
            except Exception as error:  # noqa: BLE001 - likewise for the second stage.
                self._fail(task.job, task.second or model, error)

    def finish(
        self, job: Job, model: ShelvedModel, status: str, track_above: float | None = None, **fields: Any
    ) -> None:
        named = {"model": job.flow.spec.model, "model_hash": model.record.sha256, **self._signature}
        job.finish(result_for(job.flow.stream, job.frame, status, **named, **fields), track_above)

    async def _succeed(
        self, task: Task, model: ShelvedModel, item: Prediction, timings: Timings, *, track: bool
    ) -> None:
        job, threshold = task.job, model.record.options.threshold
        detections = [each for each in item.detections if track or each.score >= threshold]
        if task.second:
            detections = await self._classify(job, task.second, detections, threshold)
        width, height = (job.frame.origin and job.frame.origin.size) or (item.width, item.height)
        if (width, height) != (item.width, item.height):
            detections = [_scaled(each, width / item.width, height / item.height) for each in detections]
        self.inferred_s = now_s()
        self.latency.labels(tenant_of(job.flow.stream)).observe(max(self.inferred_s - job.sent_s, 0.0))
        fields = vars(item) | {"width": width, "height": height, "detections": detections, "timings": timings}
        self.finish(job, model, OK, threshold if track else None, **fields)

    async def _classify(
        self, job: Job, second: ShelvedModel, detections: list[Detection], threshold: float
    ) -> list[Detection]:
        labels = job.flow.spec.classify.labels if job.flow.spec.classify else ()
        wanted = [
            n for n, each in enumerate(detections) if each.score >= threshold and each.label in (labels or [each.label])
        ]
        chosen = sorted(wanted, key=lambda n: -detections[n].score)[:MAX_CROPS]
        started_s, classes = now_s(), {}
        if chosen:
            with self._watchdog.watching(second.record.name, len(chosen) * second.service_s):
                answers = await second.classify_crops(job.frame.image, [detections[n].box for n in chosen])
            classes = dict(zip(chosen, answers, strict=True))
        job.flow.tally.note_second_stage(now_s() - started_s)
        return [
            each.model_copy(update={"classes": classes[n]}) if n in classes else each
            for n, each in enumerate(detections)
        ]

    def _fail(self, job: Job, model: ShelvedModel, error: Exception) -> None:
        if not isinstance(error, DualplaneError):
            log.error("model %s failed on a frame of %s", model.record.name, job.flow.stream, exc_info=error)
        self.finish(job, model, FAILED, reason=str(error) or type(error).__name__)


def milliseconds(seconds: float) -> float:
    return round(max(seconds, 0.0) * 1000, 2)


def _scaled(detection: Detection, across: float, down: float) -> Detection:
    box = tuple(round(edge * scale, 1) for edge, scale in zip(detection.box, (across, down) * 2, strict=True))
    return detection.model_copy(update={"box": box})
