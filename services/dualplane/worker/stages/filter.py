"""The stage `filter`: applies a stream's masks and limits on size, before anything is cropped or tracked."""

from collections.abc import Sequence

from dualplane.schemas.site.spec import StreamSpec
from dualplane.vision.detections import DetectionArrays
from dualplane.vision.filters import filtered
from dualplane.worker.models.registry import Replica
from dualplane.worker.stages.base import BatchFrame, BatchStage


class FilterStage(BatchStage):
    """Weak detections go too, so that nothing that is hidden keeps a track alive."""

    name = "filter"

    def is_on(self, spec: StreamSpec) -> bool:
        return bool(spec.detection_masks or spec.min_area or spec.max_area)

    def run(self, frames: Sequence[BatchFrame], replica: Replica) -> None:
        for frame in frames:
            if frame.detections:
                found, size = DetectionArrays.of(frame.detections), (frame.fields["width"], frame.fields["height"])
                frame.detections = filtered(found, frame.plan.spec, *size)
