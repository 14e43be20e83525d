"""The stage `filter`: applies a stream's masks and limits on size, before anything is cropped or tracked."""

from collections.abc import Sequence

from dualplane.schemas.site.spec import StreamSpec
from dualplane.vision.detections import DetectionArrays
from dualplane.vision.filters import Filter
from dualplane.worker.models.registry import Replica
from dualplane.worker.stages.base import BatchFrame, BatchStage


class FilterStage(BatchStage):
    """Weak detections go too. What depends on a tracked object's label is left to the stage `track`."""

    name = "filter"

    def is_on(self, spec: StreamSpec) -> bool:
        return bool(spec.detection_masks or spec.min_area or spec.max_area)

    def run(self, frames: Sequence[BatchFrame], replica: Replica) -> None:
        for frame in frames:
            if frame.detections:
                spec, found = frame.plan.spec, DetectionArrays.of(frame.detections)
                rules = Filter(spec, frame.fields["width"], frame.fields["height"])
                kept = rules.shown_by_some_label(found) if spec.tracked else rules.shown(found, range(len(found)))
                frame.detections = found.select(kept)
