"""The lists of stages, and the two loops that run them and measure what each costs."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from dualplane.inference.errors import DeviceError, DeviceFull
from dualplane.inference.gpu.timing import thread_gpu_s
from dualplane.schemas.site.spec import StreamSpec
from dualplane.schemas.wire.checkpoint import Tracking
from dualplane.worker.models.registry import LoadedModel
from dualplane.worker.models.watchdog import Watch
from dualplane.worker.stages.base import BatchFrame, BatchStage, OrderedFrame, OrderedStage, StagePlan
from dualplane.worker.stages.classify import CropModelStage
from dualplane.worker.stages.crop import CropStage
from dualplane.worker.stages.decode import DecodeStage
from dualplane.worker.stages.detect import DetectStage
from dualplane.worker.stages.events import EventsStage
from dualplane.worker.stages.filter import FilterStage
from dualplane.worker.stages.tiles import TileStage
from dualplane.worker.stages.track import TrackStage

BATCH_STAGES: list[BatchStage] = [
    DecodeStage(),
    DetectStage(),
    TileStage(),
    FilterStage(),
    CropStage("classify"),
    CropModelStage("classify"),
    CropStage("embed"),
    CropModelStage("embed"),
]
ORDERED_STAGES: list[type[OrderedStage]] = [TrackStage, EventsStage]


class SharedFailure(Exception):
    """A stage failed in a batch of several frames. Each must run alone, to find which of them is the cause."""


def plan_stages(spec: StreamSpec, models: Mapping[str, LoadedModel]) -> StagePlan:
    """`models` are the stream's, by name."""
    own_models: dict[str | None, str] = {key: settings.model for key, settings in spec.model_stages.items()}
    stages = {each: models[own_models.get(each.setting, spec.model)] for each in BATCH_STAGES if each.is_on(spec)}
    needs_pixels = any(stage.needs_pixels for stage in stages)
    return StagePlan(spec, models[spec.model], stages, needs_pixels, {} if spec.has_moving_tiles else None)


def run_batch_stages(
    stages: Iterable[BatchStage], frames: Sequence[BatchFrame], device: str, clock: Callable[[], float], watch: Watch
) -> None:
    """Blocks. Frames go through a stage together if they have the same model for it. Only a device's errors raise."""
    is_alone = len(frames) == 1
    for stage in stages:
        groups = defaultdict[LoadedModel, list[BatchFrame]](list)
        for frame in frames:
            if not frame.error and (model := frame.plan.stages.get(stage)):
                groups[model].append(frame)
        for model, group in groups.items():
            replica, started_s, had_gpu_s = model.replicas[device], clock(), thread_gpu_s()
            watch.restart(replica.record.name, replica.service_s * sum(map(stage.weight, group)))
            try:
                stage.run(group, replica)
            except Exception as error:
                if isinstance(error, DeviceError) or (is_alone and isinstance(error, DeviceFull)):
                    raise
                for frame in group:
                    frame.error = error if is_alone else SharedFailure()
            taken_s, weights = clock() - started_s, list(map(stage.weight, group))
            total, gpu_s = sum(weights), thread_gpu_s() - had_gpu_s
            for frame, weight in zip(group, weights, strict=True):
                part = weight / total if total else 1 / len(group)
                frame.stage_s[stage.name] = frame.stage_s.get(stage.name, 0.0) + part * taken_s
                if gpu_s:
                    frame.gpu_s[stage.name] = part * gpu_s


class OrderedStages:
    """One stream's ordered stages, with the state that they carry from frame to frame."""

    def __init__(self, saved: Tracking) -> None:
        self.number, self.events = saved.recency
        self._stages = [stage(saved) for stage in ORDERED_STAGES]
        self.is_empty = all(stage.is_empty for stage in self._stages)

    def run(self, frame: OrderedFrame) -> dict[str, float]:
        """Returns the time that each stage took."""
        stage_s, events = {}, len(frame.result.events)
        for stage in self._stages:
            if stage.wants(frame):
                started_s = time.perf_counter()
                stage.run(frame)
                stage_s[stage.name] = time.perf_counter() - started_s
        if stage_s:
            self.events += len(frame.result.events) + len(frame.result.muted) - events
            self.number = self.number if frame.number is None else frame.number
            self.is_empty = all(stage.is_empty for stage in self._stages)
        return stage_s

    def state(self) -> Tracking:
        fields = {name: value for stage in self._stages for name, value in stage.state().items()}
        return Tracking(events=self.events, **fields)
