"""Runs a batch, and gives each of its frames a result, or puts it off if its decoding needs another turn."""

import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from prometheus_client import Histogram

from dualplane.inference.decoding_process import DecodeRequest
from dualplane.inference.errors import DeviceError, DeviceFull
from dualplane.inference.model import ORDINARY_DECODE_S, Batch, Prediction
from dualplane.media.errors import BadFrame, DecodingDeferred, SlowImage
from dualplane.policy.batching.splitting import QUANTUM_S
from dualplane.runtime.service.timing import now_s
from dualplane.schemas.errors import DualplaneError
from dualplane.schemas.records.cluster import ModelRecord
from dualplane.schemas.wire.checkpoint import Box
from dualplane.schemas.wire.previews import FORMATS
from dualplane.schemas.wire.results import BAD_FRAME, FAILED, OK, Detection, Timings
from dualplane.vision.errors import ModelError
from dualplane.vision.preprocessing import ResizedImage
from dualplane.vision.tracking.tracker import WEAK_SCORE
from dualplane.worker.models.devices import Devices
from dualplane.worker.models.registry import LoadedModel
from dualplane.worker.models.replica import Replica
from dualplane.worker.models.watchdog import Watchdog
from dualplane.worker.scheduling.batching import DecodeSpacing
from dualplane.worker.scheduling.decoding_pool import DecodingPool
from dualplane.worker.streams.active_stream import PendingFrame, SlowDecoding, result_for

log = logging.getLogger(__name__)

MAX_CROPS = 32
"""The second stage is shown no more than this many of a frame's detections, the surest first."""

_LONG_DECODE_S = QUANTUM_S / 2
_PREVIEW_PX = max(each.side_px for each in FORMATS.values())


class BatchItem(NamedTuple):
    job: PendingFrame
    second: LoadedModel | None


class Inference:
    def __init__(self, worker: str, devices: Devices, watchdog: Watchdog, decoding: DecodingPool) -> None:
        self.inferred_s = -math.inf
        """When a batch last gave a real answer."""
        self.latency = Histogram(
            "dualplane_frame_latency_seconds", "From sending to an ok result.", ["tenant"], registry=None
        )
        self.spacing = DecodeSpacing()
        self._worker = worker
        self._devices = devices
        self._watchdog = watchdog
        self._decoding = decoding

    async def run(self, model: LoadedModel, device: str, tasks: Sequence[BatchItem], full: Sequence[str] = ()) -> None:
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
        self, job: PendingFrame, record: ModelRecord, status: str, track_above: float | None = None, **fields: Any
    ) -> None:
        named = {"model": job.flow.spec.model, "model_hash": record.sha256, "worker": self._worker}
        job.finish(result_for(job.flow, job.frame, status, **named, **fields), track_above)

    async def _run_on(self, model: Replica, tasks: Sequence[BatchItem]) -> None:
        """A device's fault or its lack of memory is no frame's doing, and is raised."""
        if (slow := tasks[0].job.slow) and not await self._prepare(tasks[0], slow, model):
            return
        started_s, tracked = now_s(), any(task.job.flow.spec.tracked for task in tasks)
        images: list[bytes | ResizedImage] = (
            [slow.fitted] if slow and slow.fitted else [t.job.frame.image for t in tasks]
        )
        try:
            with self._watchdog.watching(model.record.name, len(tasks) * model.service_s):
                batch = await model.predict(images, WEAK_SCORE if tracked else None)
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
        second_s = now_s() - predicted_s if not slow and any(task.second for task in tasks) else 0.0
        if inferred := batch.inferred:
            model.pace.note(inferred, batch.model_s + second_s, now_s())

    async def _prepare(self, task: BatchItem, slow: SlowDecoding, model: Replica) -> bool:
        """Gives a slow frame its turn at decoding. True if the model is to run on it now."""
        job, models = task.job, tuple(each.record.identity for each in (model, task.second) if each)
        if slow.models and slow.models != models:
            self._decoding.release(job)
            job.slow, job.is_put_off = SlowDecoding(slow.is_huge), True
            return False
        slow.models = models
        if slow.first_stage:
            await self._conclude(task, model, *slow.first_stage)
            return False
        if not slow.fitted and (inputs := await self._decode(job, slow, model)):
            slow.fitted, job.is_put_off = inputs[0], job.suspect
        return slow.fitted is not None and not job.is_put_off

    async def _decode(
        self, job: PendingFrame, slow: SlowDecoding, model: Replica, boxes: tuple[Box, ...] | None = None
    ) -> list[ResizedImage | None] | None:
        """One turn. None if the frame has been put off, or has failed."""
        preview_px = _PREVIEW_PX if job.flow.watched else None
        request = DecodeRequest(job.frame.image, model.preprocessor, boxes, preview_px, slow.is_huge)
        started_s = now_s()
        reply = await self._decoding.take_turn(job, request)
        self._note_decoding(job, now_s() - started_s)
        if reply is None or reply.cpu_s > _LONG_DECODE_S:
            job.flow.long_turn_s = now_s()
        if reply is None:
            job.is_put_off = True
            return None
        job.extra_decode_s += reply.cpu_s
        if isinstance(reply.inputs, SlowImage):
            self._decoding.release(job)
            slow.is_huge = job.is_put_off = True
            if self._decoding.has_room(job):
                self._decoding.reserve(job)
        elif isinstance(reply.inputs, BadFrame):
            self.finish(job, model.record, BAD_FRAME, reason=str(reply.inputs), device=model.device)
        elif isinstance(reply.inputs, DualplaneError):
            self._fail(job, model, reply.inputs)
        else:
            slow.preview = reply.preview or slow.preview
            return reply.inputs
        return None

    def _note_decoding(self, job: PendingFrame, extra_s: float) -> None:
        job.flow.tally.all_extra_decode_s += extra_s
        self.spacing.note(job.flow.tenant, extra_s, now_s())

    async def _answer(self, model: Replica, tasks: Sequence[BatchItem], batch: Batch, started_s: float) -> None:
        infer_ms, inferred = milliseconds(batch.infer_s), batch.inferred
        for task, item, decode_s in zip(tasks, batch.items, batch.each_decode_s, strict=True):
            job, before_s = task.job, task.job.extra_decode_s
            job.taken_s += decode_s
            if decode_s > ORDINARY_DECODE_S:
                job.extra_decode_s += decode_s - ORDINARY_DECODE_S
                self._note_decoding(job, decode_s - ORDINARY_DECODE_S)
                if decode_s > _LONG_DECODE_S:
                    job.flow.long_turn_s = now_s()
            if isinstance(item, DecodingDeferred):
                job.slow, job.is_put_off = SlowDecoding() if isinstance(item, SlowImage) else None, True
            elif isinstance(item, BadFrame):
                self.finish(job, model.record, BAD_FRAME, reason=str(item), device=model.device)
            else:
                job.taken_s += batch.infer_s / inferred
                queue_ms, decode_ms = milliseconds(started_s - job.sent_s - before_s), milliseconds(before_s + decode_s)
                timings = Timings(queue_ms=queue_ms, decode_ms=decode_ms, infer_ms=infer_ms)
                await self._conclude(task, model, item, timings)

    async def _conclude(self, task: BatchItem, model: Replica, item: Prediction, timings: Timings) -> None:
        if task.job.slow:
            task.job.slow.first_stage = item, timings
        try:
            await self._succeed(task, model, item, timings)
        except (DeviceError, DeviceFull):
            raise
        except Exception as error:  # noqa: BLE001 - A second stage that fails costs only this frame.
            self._fail(task.job, task.second.replicas[model.device] if task.second else model, error)

    async def _succeed(self, task: BatchItem, model: Replica, item: Prediction, timings: Timings) -> None:
        job, threshold, track = task.job, model.record.options.threshold, task.job.flow.spec.tracked
        detections = [each for each in item.detections if track or each.score >= threshold]
        if task.second:
            classified = await self._classify(job, task.second.replicas[model.device], detections, threshold)
            if classified is None:
                return
            detections = classified
        width, height = (job.frame.origin and job.frame.origin.size) or (item.width, item.height)
        if (width, height) != (item.width, item.height):
            detections = [_scaled(each, width / item.width, height / item.height) for each in detections]
        self.inferred_s = now_s()
        self.latency.labels(job.flow.tenant).observe(max(self.inferred_s - job.sent_s, 0.0))
        job.note_time(timings, self.inferred_s)
        fields = vars(item) | {"width": width, "height": height, "detections": detections, "timings": timings}
        self.finish(job, model.record, OK, threshold if track else None, device=model.device, **fields)

    async def _classify(
        self, job: PendingFrame, second: Replica, detections: list[Detection], threshold: float
    ) -> list[Detection] | None:
        """None if the frame has been put off, or has failed."""
        labels = job.flow.spec.classify.labels if job.flow.spec.classify else ()
        wanted = [
            n for n, each in enumerate(detections) if each.score >= threshold and each.label in (labels or [each.label])
        ]
        chosen = sorted(wanted, key=lambda n: -detections[n].score)[:MAX_CROPS]
        boxes, crops = tuple(detections[n].box for n in chosen), None
        if chosen and job.slow and not (crops := await self._decode(job, job.slow, second, boxes)):
            return None
        started_s, classes = now_s(), {}
        if chosen:
            with self._watchdog.watching(second.record.name, len(chosen) * second.service_s):
                answers = await (
                    second.classify_fitted(crops) if crops else second.classify_crops(job.frame.image, boxes)
                )
            classes = dict(zip(chosen, answers, strict=True))
        job.taken_s += now_s() - started_s
        job.flow.tally.note_second_stage(now_s() - started_s)
        return [
            each.model_copy(update={"classes": classes[n]}) if n in classes else each
            for n, each in enumerate(detections)
        ]

    def _fail(self, job: PendingFrame, model: Replica, error: Exception) -> None:
        if not isinstance(error, DualplaneError):
            log.error("model %s failed on a frame of %s", model.record.name, job.flow.stream, exc_info=error)
            # Its own words may hold a path on this machine, and the stream's tenant reads the result.
            error = ModelError(f"the model or its decoder failed with {type(error).__name__}; see the worker's log")
        self.finish(job, model.record, FAILED, reason=str(error), device=model.device)


def _unanswered(tasks: Sequence[BatchItem]) -> list[BatchItem]:
    return [task for task in tasks if not (task.job.slot.done or task.job.is_put_off)]


def milliseconds(seconds: float) -> float:
    return round(max(seconds, 0.0) * 1000, 2)


def _scaled(detection: Detection, across: float, down: float) -> Detection:
    box = tuple(round(edge * scale, 1) for edge, scale in zip(detection.box, (across, down) * 2, strict=True))
    return detection.model_copy(update={"box": box})
