"""The stage `detect`: runs the stream's own model, which may also be a classifier or an embedding model."""

from collections.abc import Sequence

from dualplane.vision.detections import DetectionArrays
from dualplane.vision.tracking.tracker import WEAK_SCORE
from dualplane.worker.models.registry import Replica
from dualplane.worker.stages.base import BatchFrame, BatchStage


class DetectStage(BatchStage):
    """Gives each frame its detections, or whatever else the model finds."""

    name = "detect"

    def run(self, frames: Sequence[BatchFrame], replica: Replica) -> None:
        batch, threshold = frames[0].batch, replica.record.options.threshold
        assert batch is not None
        found = replica.model.infer(batch, WEAK_SCORE if any(each.plan.spec.tracked for each in frames) else None)
        for frame in frames:
            prediction = found[frame.position]
            frame.fields.update(vars(prediction))
            frame.detections = prediction.detections
            if prediction.detections and not frame.plan.spec.tracked:
                arrays = DetectionArrays.of(prediction.detections)
                frame.detections = arrays.select(arrays.reaching(threshold))
