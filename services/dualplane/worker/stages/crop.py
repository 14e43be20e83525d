"""The stage `crop`: cuts detections out of the pixels that `decode` kept, for the stage that follows it."""

from collections.abc import Sequence

from dualplane.inference.decoding_process import DecodeReply, DecodeRequest
from dualplane.media.images.codec import Box
from dualplane.vision.detections import DetectionArrays
from dualplane.vision.filters import Filter
from dualplane.worker.models.registry import Replica
from dualplane.worker.stages.base import BatchFrame, BatchStage

MAX_CROPS = 32
"""Of one frame's detections, the surest first."""


class CropStage(BatchStage):
    """Its setting is that of the stage that takes the crops. They are views, and cost no memory of their own."""

    name = "crop"
    setting: str
    needs_pixels = True

    def __init__(self, setting: str) -> None:
        self.setting = setting

    def run(self, frames: Sequence[BatchFrame], replica: Replica) -> None:
        for frame in frames:
            if (pixels := frame.pixels) and not frame.resized:
                frame.crops = {n: crop for n, box in self._chosen(frame).items() if (crop := pixels.crop(box))}

    def child_request(self, frame: BatchFrame, replica: Replica) -> DecodeRequest:
        boxes = tuple(self._chosen(frame).values())
        return DecodeRequest(b"", replica.model.preprocessor, boxes)

    def take_reply(self, frame: BatchFrame, reply: DecodeReply) -> None:
        frame.crops = {n: crop for n, crop in zip(self._chosen(frame), reply.inputs, strict=True) if crop}

    def _chosen(self, frame: BatchFrame) -> dict[int, Box]:
        """By position in the frame's detections."""
        plan, found = frame.plan, DetectionArrays.of(frame.detections)
        labels = plan.spec.model_stages[self.setting].labels
        strong = found.reaching(plan.threshold, plan.spec.thresholds)
        wanted = [n for n in strong if not labels or found.labels[n] in labels]
        if wanted and plan.spec.tracked:
            rules = Filter(plan.spec, frame.fields["width"], frame.fields["height"])
            if rules.goes_by_label:  # The stage `filter` has left these for the tracker.
                wanted = rules.shown(found, wanted)
        return {n: tuple(found.boxes[n].tolist()) for n in sorted(wanted, key=lambda n: -found.scores[n])[:MAX_CROPS]}
