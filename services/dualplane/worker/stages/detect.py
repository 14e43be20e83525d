"""The stage `detect`: runs the stream's own model, which may also be a classifier or an embedding model."""

from collections.abc import Sequence

from dualplane.worker.models.registry import Replica
from dualplane.worker.stages.base import BatchFrame, BatchStage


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
            frame.detections = prediction.detections and frame.plan.kept(prediction.detections)
