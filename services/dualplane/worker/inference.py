"""Runs a batch, and gives each of its frames a result."""

import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from prometheus_client import Histogram

from dualplane.runtime.timing import now_s
from dualplane.schemas.errors import DualplaneError
from dualplane.schemas.records import ModelRecord
from dualplane.schemas.results import BAD_FRAME, FAILED, OK, Detection, Timings
from dualplane.vision.errors import BadFrame, DeviceError, DeviceFull, ModelError
from dualplane.vision.model import Batch, Prediction
from dualplane.vision.tracking import WEAK_SCORE
from dualplane.worker.devices import Devices
from dualplane.worker.job import Job, result_for
from dualplane.worker.replica import Replica
from dualplane.worker.shelf import ShelvedModel
from dualplane.worker.watchdog import Watchdog

log = logging.getLogger(__name__)

MAX_CROPS = 32
"""The second stage is shown no more than this many of a frame's detections, the surest first."""


class Task(NamedTuple):
    job: Job
    second: ShelvedModel | None


class Inference:
    def __init__(self, worker: str, devices: Devices, watchdog: Watchdog) -> None:
        self.inferred_s = -math.inf
        """When a batch last gave a real answer."""
        self.latency = Histogram(
            "dualplane_frame_latency_seconds", "From sending to an ok result.", ["tenant"], registry=None
        )
        self._worker = worker
        self._devices = devices
        self._watchdog = watchdog

    async def run(self, model: ShelvedModel, device: str, tasks: Sequence[Task], full: Sequence[str] = ()) -> None:
        """`full` are the devices that have had no memory for these frames."""
        try:
            await self._run_on(model.replicas[device], tasks)
        except DeviceError as fault:
            self._devices.fail(device, fault)
            if unanswered := _unanswered(tasks):
                await self.run(model, await self._devices.stand_in(), unanswered, full)
        except DeviceFull as error:
            self._devices.note_lack_of_memory()
            full = [*full, device]
            if other := next((each for each in self._devices.working if each not in full), None):
                await self.run(model, other, _unanswered(tasks), full)
            for task in _unanswered(tasks):
                self._fail(task.job, model.replicas[device], error)

    def finish(
        self, job: Job, record: ModelRecord, status: str, track_above: float | None = None, **fields: Any
    ) -> None:
        named = {"model": job.flow.spec.model, "model_hash": record.sha256, "worker": self._worker}
        job.finish(result_for(job.flow, job.frame, status, **named, **fields), track_above)

    async def _run_on(self, model: Replica, tasks: Sequence[Task]) -> None:
        """A device's fault or its lack of memory is no frame's doing, and is raised."""
        started_s, tracked = now_s(), any(task.job.flow.spec.tracked for task in tasks)
        try:
            with self._watchdog.watching(model.record.name, len(tasks) * model.service_s):
                batch = await model.predict([t.job.frame.image for t in tasks], WEAK_SCORE if tracked else None)
        except DeviceError:
            raise
        except Exception as error:
            if len(tasks) > 1:
                for task in tasks:
                    await self._run_on(model, [task])
            elif isinstance(error, DeviceFull):
                raise
            else:
                self._fail(tasks[0].job, model, error)
            return
        predicted_s = now_s()
        await self._answer(model, tasks, batch, started_s)
        # The second stage keeps the slot busy too, and so decides which deadlines this device can meet.
        second_s = now_s() - predicted_s if any(task.second for task in tasks) else 0.0
        model.pace.note(len(tasks), batch.decode_s + batch.infer_s + second_s, now_s())

    async def _answer(self, model: Replica, tasks: Sequence[Task], batch: Batch, started_s: float) -> None:
        decode_ms, infer_ms = milliseconds(batch.decode_s / len(tasks)), milliseconds(batch.infer_s)
        decode_s_per_byte = batch.decode_s / (sum(len(task.job.frame.image) for task in tasks) or 1)
        for task, item in zip(tasks, batch.items, strict=True):
            task.job.taken_s += batch.infer_s / len(tasks) + decode_s_per_byte * len(task.job.frame.image)
            if isinstance(item, BadFrame):
                self.finish(task.job, model.record, BAD_FRAME, reason=str(item), device=model.device)
                continue
            queue_ms = milliseconds(started_s - task.job.sent_s)
            timings = Timings(queue_ms=queue_ms, decode_ms=decode_ms, infer_ms=infer_ms)
            try:
                await self._succeed(task, model, item, timings)
            except (DeviceError, DeviceFull):
                raise
            except Exception as error:  # noqa: BLE001 - likewise for the second stage.
                self._fail(task.job, task.second.replicas[model.device] if task.second else model, error)

    async def _succeed(self, task: Task, model: Replica, item: Prediction, timings: Timings) -> None:
        job, threshold, track = task.job, model.record.options.threshold, task.job.flow.spec.tracked
        detections = [each for each in item.detections if track or each.score >= threshold]
        if task.second:
            detections = await self._classify(job, task.second.replicas[model.device], detections, threshold)
        width, height = (job.frame.origin and job.frame.origin.size) or (item.width, item.height)
        if (width, height) != (item.width, item.height):
            detections = [_scaled(each, width / item.width, height / item.height) for each in detections]
        self.inferred_s = now_s()
        self.latency.labels(job.flow.tenant).observe(max(self.inferred_s - job.sent_s, 0.0))
        job.note_time(timings, self.inferred_s)
        fields = vars(item) | {"width": width, "height": height, "detections": detections, "timings": timings}
        self.finish(job, model.record, OK, threshold if track else None, device=model.device, **fields)

    async def _classify(
        self, job: Job, second: Replica, detections: list[Detection], threshold: float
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
        job.taken_s += now_s() - started_s
        job.flow.tally.note_second_stage(now_s() - started_s)
        return [
            each.model_copy(update={"classes": classes[n]}) if n in classes else each
            for n, each in enumerate(detections)
        ]

    def _fail(self, job: Job, model: Replica, error: Exception) -> None:
        if not isinstance(error, DualplaneError):
            log.error("model %s failed on a frame of %s", model.record.name, job.flow.stream, exc_info=error)
            # Its own words may hold a path on this machine, and the stream's tenant reads the result.
            error = ModelError(f"the model or its decoder failed with {type(error).__name__}; see the worker's log")
        self.finish(job, model.record, FAILED, reason=str(error), device=model.device)


def _unanswered(tasks: Sequence[Task]) -> list[Task]:
    return [task for task in tasks if not task.job.slot.done]


def milliseconds(seconds: float) -> float:
    return round(max(seconds, 0.0) * 1000, 2)


def _scaled(detection: Detection, across: float, down: float) -> Detection:
    box = tuple(round(edge * scale, 1) for edge, scale in zip(detection.box, (across, down) * 2, strict=True))
    return detection.model_copy(update={"box": box})
