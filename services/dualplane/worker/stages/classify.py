"""The stage `classify`: runs a classifier on the crops of all the frames in a batch together."""

from collections.abc import Sequence

from dualplane.vision.detections import DetectionArrays
from dualplane.vision.errors import ModelError
from dualplane.worker.models.registry import Replica
from dualplane.worker.stages.base import BatchFrame, BatchStage


class ClassifyStage(BatchStage):
    """Gives each detection that has a crop its `classes`."""

    name = setting = "classify"

    def run(self, frames: Sequence[BatchFrame], replica: Replica) -> None:
        places = [(frame, n) for frame in frames for n in frame.crops]
        if places and (decoder := replica.model.decoder_name) != "classify":
            raise ModelError(f"classify needs a classifier, but this model's decoder is {decoder}; use another model")
        predictions = replica.model.predict_decoded([frame.crops[n] for frame, n in places])
        classes = dict(zip(places, (each.classes for each in predictions), strict=True))
        for frame in frames:
            fields = {n: {"classes": classes[frame, n]} for n in frame.crops}
            frame.detections = DetectionArrays.of(frame.detections).with_fields(fields)

    def weight(self, frame: BatchFrame) -> float:
        return len(frame.crops)
