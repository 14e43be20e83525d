"""Runs a batch's stages on a device, and gives each frame its result, or defers it if it needs another turn."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any

from prometheus_client import Histogram

from dualplane.inference.decoding_process import DecodeReply, DecodeRequest
from dualplane.inference.errors import DeviceError, DeviceFull
from dualplane.inference.model import ORDINARY_DECODE_S
from dualplane.media.errors import BadFrame, DecodingDeferred, SlowImage
from dualplane.policy.batching.splitting import QUANTUM_S
from dualplane.runtime.service.timing import now_s
from dualplane.schemas.errors import DualplaneError
from dualplane.schemas.wire.previews import FORMATS
from dualplane.schemas.wire.results import BAD_FRAME, FAILED, OK, Timings
from dualplane.vision.detections import DetectionArrays
from dualplane.vision.errors import ModelError
from dualplane.worker.models.devices import Devices
from dualplane.worker.models.watchdog import Watchdog
from dualplane.worker.scheduling.batching import DecodeSpacing
from dualplane.worker.scheduling.decoding_pool import DecodingPool
from dualplane.worker.stages.base import BatchFrame, BatchStage, StagePlan, TrackerInput
from dualplane.worker.stages.decode import DecodeStage
from dualplane.worker.stages.detect import DetectStage
from dualplane.worker.stages.plan import BATCH_STAGES, SharedFailure, run_batch_stages
from dualplane.worker.stages.tiles import TileStage
from dualplane.worker.streams.active_stream import PendingFrame, SlowDecoding
from dualplane.worker.telemetry.slowdown import SlowdownMeter

log = logging.getLogger(__name__)

_LONG_DECODE_S = QUANTUM_S / 2
_PREVIEW_PX = max(each.side_px for each in FORMATS.values())
_DECODE, _DETECT, _TILES = DecodeStage.name, DetectStage.name, TileStage.name


class BatchExecutor:
    """All of a batch's stages run in one call to a slot. Only a slow image, which runs alone, goes stage by stage."""

    def __init__(self, worker: str, devices: Devices, watchdog: Watchdog, decoding: DecodingPool) -> None:
        self.inferred_s = -math.inf
        """When a batch last gave a real answer."""
        self.latency = Histogram(
            "dualplane_frame_latency_seconds", "From sending to an ok result.", ["tenant"], registry=None
        )
        self.slowdown = SlowdownMeter()
        self.spacing = DecodeSpacing()
        self._latency_of = cache(self.latency.labels)
        self._worker = worker
        self._devices = devices
        self._watchdog = watchdog
        self._decoding = decoding

    async def run(self, batch: Mapping[PendingFrame, StagePlan], device: str, full: Sequence[str] = ()) -> None:
        """The frames have one model in common. `full` are the devices that have had no memory for them."""
        try:
            await self._run_on(device, batch)
        except DeviceError as fault:
            self._devices.fail(device, fault)
            if unanswered := _unanswered(batch):
                await self.run(unanswered, await self._devices.replacement(), full)
        except DeviceFull as error:
            self._devices.note_lack_of_memory()
            full = [*full, device]
            if other := next((each for each in self._devices.working if each not in full), None):
                await self.run(_unanswered(batch), other, full)
            for frame, plan in _unanswered(batch).items():
                self._fail(frame, plan, device, error)

    def finish(self, frame: PendingFrame, plan: StagePlan, status: str, **fields: Any) -> None:
        names = {"model": plan.spec.model, "model_hash": plan.model.record.sha256, "worker": self._worker}
        frame.finish(frame.stream.result_for(frame.message, status, **names, **fields))

    async def _run_on(self, device: str, batch: Mapping[PendingFrame, StagePlan]) -> None:
        """A device's fault or its lack of memory is no frame's doing, and is raised."""
        first, plan = next(iter(batch.items()))
        if not first.slow:
            frames = {frame: BatchFrame(plan, frame.image) for frame, plan in batch.items()}
            started_s = now_s()
            await self._run_in_slot(device, BATCH_STAGES, list(frames.values()))
        elif data := await self._run_slow(device, first, first.slow, plan):
            frames, started_s = {first: data}, now_s() - sum(data.stage_s.values())
        else:
            return
        self._answer(device, frames, started_s)
        for frame, plan in _unanswered(batch).items():  # After a `SharedFailure`.
            await self._run_on(device, {frame: plan})

    async def _run_in_slot(self, device: str, stages: Iterable[BatchStage], frames: Sequence[BatchFrame]) -> None:
        engine, replica = self._devices.engines[device], frames[0].plan.model.replicas[device]
        with self._watchdog.watching(replica.record.name, len(frames) * replica.service_s) as watch:
            await engine.run(partial(run_batch_stages, stages, frames, device, engine.clock, watch))

    async def _run_slow(
        self, device: str, frame: PendingFrame, slow: SlowDecoding, plan: StagePlan
    ) -> BatchFrame | None:
        """Goes on from where its last turn ended. None if it has been deferred again, or its decoding has failed."""
        data = slow.data = slow.data or BatchFrame(plan, frame.image)
        if data.plan.stages != plan.stages:
            self._decoding.release(frame)
            frame.slow, frame.is_deferred = SlowDecoding(slow.is_huge), True
            return None
        for stage, model in list(plan.stages.items())[slow.stages_done :]:
            if request := stage.child_request(data, model.replicas[device]):
                if not (reply := await self._ask_child(device, frame, slow, plan, request)):
                    return None
                stage.take_reply(data, reply)
                if frame.maybe_poison and not slow.stages_done:  # From here on, it must run alone.
                    frame.is_deferred = True
                    return None
            await self._run_in_slot(device, [stage], [data])
            if data.error:
                break
            slow.stages_done += 1
        return data

    async def _ask_child(
        self, device: str, frame: PendingFrame, slow: SlowDecoding, plan: StagePlan, request: DecodeRequest
    ) -> DecodeReply | None:
        """One turn. None if the frame has been deferred, or has failed."""
        request = request._replace(preview_px=_PREVIEW_PX if frame.stream.watched else None, may_be_huge=slow.is_huge)
        started_s = now_s()
        reply = await self._decoding.take_turn(frame, request)
        self._note_decoding(frame, now_s() - started_s, is_long=reply is None or reply.cpu_s > _LONG_DECODE_S)
        if reply is None:
            frame.is_deferred = True
            return None
        frame.extra_decode_s += reply.cpu_s
        slow.preview = reply.preview or slow.preview
        if isinstance(reply.error, SlowImage):
            self._decoding.release(frame)
            slow.is_huge = frame.is_deferred = True
            if self._decoding.has_room(frame):
                self._decoding.reserve(frame)
        elif reply.error:
            self._fail(frame, plan, device, reply.error)
        return None if reply.error else reply

    def _note_decoding(self, frame: PendingFrame, extra_s: float, *, is_long: bool) -> None:
        frame.stream.stats.all_extra_decode_s += extra_s
        self.spacing.note(frame.stream.tenant, extra_s, now_s())
        if is_long:
            frame.stream.long_turn_s = now_s()

    def _answer(self, device: str, frames: Mapping[PendingFrame, BatchFrame], started_s: float) -> None:
        infer_ms = milliseconds(
            sum(data.stage_s.get(each, 0.0) for data in frames.values() for each in (_DETECT, _TILES))
        )
        _note_speed(device, [data for data in frames.values() if not data.error], self.slowdown)
        ended_s = now_s()
        for frame, data in frames.items():
            child_s, decode_s = frame.extra_decode_s, data.stage_s[_DECODE]
            error, data.error = data.error, None  # Its traceback would keep the pixels in a reference cycle.
            frame.taken_s += sum(data.stage_s.values())
            frame.gpu_s += sum(data.gpu_s.values())
            if decode_s > ORDINARY_DECODE_S:
                frame.extra_decode_s += decode_s - ORDINARY_DECODE_S
                self._note_decoding(frame, decode_s - ORDINARY_DECODE_S, is_long=decode_s > _LONG_DECODE_S)
            if isinstance(error, DecodingDeferred):
                frame.slow, frame.is_deferred = SlowDecoding() if isinstance(error, SlowImage) else None, True
            elif not error:
                data.stage_s[_DECODE] += child_s
                queue_ms, decode_ms = milliseconds(started_s - frame.sent_s - child_s), milliseconds(child_s + decode_s)
                timings = Timings(queue_ms=queue_ms, decode_ms=decode_ms, infer_ms=infer_ms)
                try:
                    self._succeed(device, frame, data, timings, ended_s)
                except Exception as invalid:  # noqa: BLE001 - A result that is not valid costs only this frame.
                    self._fail(frame, data.plan, device, invalid)
            elif not isinstance(error, SharedFailure):
                self._fail(frame, data.plan, device, error)

    def _succeed(self, device: str, frame: PendingFrame, data: BatchFrame, timings: Timings, ended_s: float) -> None:
        fields, origin, detections = data.fields, frame.message.origin, data.detections
        width, height = (origin and origin.size) or (fields["width"], fields["height"])
        if (width, height) != (fields["width"], fields["height"]):
            detections = DetectionArrays.of(detections).scaled(width / fields["width"], height / fields["height"])
        to_track = None
        if data.plan.spec.tracked:
            to_track = TrackerInput(DetectionArrays.of(detections), data.plan.threshold)
        fields.update(width=width, height=height, detections=[] if to_track else list(detections), meta=data.meta)
        self.finish(frame, data.plan, OK, timings=timings, device=device, **fields)
        frame.delivery.to_track = to_track
        frame.delivery.stage_s = data.stage_s
        self.inferred_s = ended_s
        self._latency_of(frame.stream.tenant).observe(max(ended_s - frame.sent_s, 0.0))
        frame.note_time(timings, ended_s)
        frame.stream.stats.note_added_stages(data.stage_s, data.gpu_s)
        frame.stream.stats.frame_size = width, height
        if _TILES in data.stage_s:
            frame.stream.stats.note_tiles(data.stage_s[_TILES] / data.plan.model.replicas[device].service_s)

    def _fail(self, frame: PendingFrame, plan: StagePlan, device: str, error: Exception) -> None:
        if not isinstance(error, DualplaneError):
            log.error("a stage failed on a frame of %s", frame.stream.name, exc_info=error)
            # Its own words may hold a path on this machine, and the stream's tenant reads the result.
            error = ModelError(f"the model or its decoder failed with {type(error).__name__}; see the worker's log")
        self.finish(frame, plan, BAD_FRAME if isinstance(error, BadFrame) else FAILED, reason=str(error), device=device)


def milliseconds(seconds: float) -> float:
    return round(max(seconds, 0.0) * 1000, 2)


def _note_speed(device: str, frames: Sequence[BatchFrame], slowdown: SlowdownMeter) -> None:
    """Decoding beyond an ordinary image's is left out, as the stream's cost and not the model's."""
    if frames:
        decode_s = sum(min(each.stage_s[_DECODE], ORDINARY_DECODE_S) for each in frames)
        model_s = decode_s + sum(each.stage_s[_DETECT] for each in frames)
        whole_s = decode_s + sum(s for each in frames for stage, s in each.stage_s.items() if stage != _DECODE)
        gpu_s = sum(each.gpu_s.get(_DETECT, 0.0) for each in frames)
        replica = frames[0].plan.model.replicas[device]
        slowdown.note(model_s / len(frames), replica.service_s, now_s())
        replica.note(len(frames), model_s, whole_s, gpu_s, sum(each.tiles_run or 0 for each in frames))


def _unanswered(batch: Mapping[PendingFrame, StagePlan]) -> dict[PendingFrame, StagePlan]:
    return {frame: plan for frame, plan in batch.items() if not (frame.delivery.done or frame.is_deferred)}
