"""The stage `detect`: runs the stream's own model, which may also be a classifier or an embedding model."""

from collections.abc import Sequence

from dualplane.schemas.wire.results import Detection
from dualplane.vision.detections import DetectionArrays
from dualplane.worker.models.registry import Replica
from dualplane.worker.stages.base import BatchFrame, BatchStage, StagePlan


class DetectStage(BatchStage):
    """Gives each frame its detections, or whatever else the model finds."""

    name = "detect"

    def run(self, frames: Sequence[BatchFrame], replica: Replica) -> None:
        batch = frames[0].batch
        assert batch is not None
        least_score = min(each.plan.least_score for each in frames)
        found = replica.model.infer(batch, least_score, min(each.plan.least_shown for each in frames))
        for frame in frames:
            prediction = found[frame.position]
            frame.fields.update(vars(prediction))
            frame.detections = prediction.detections and _wanted(frame.plan, prediction.detections)


def _wanted(plan: StagePlan, detections: Sequence[Detection]) -> DetectionArrays:
    """Whatever the other frames of the batch asked for. Tiles need the weak ones too, until they are merged."""
    found = DetectionArrays.of(detections)
    return found.select(found.reaching(plan.least_score)) if plan.spec.tiles else plan.kept(found)
