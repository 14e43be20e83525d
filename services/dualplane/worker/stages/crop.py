"""The stage `crop`: cuts detections out of the pixels that `decode` kept, for the stage that follows it."""

from collections.abc import Sequence

from dualplane.inference.decoding_process import DecodeReply, DecodeRequest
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
                frame.crops = {n: crop for n in self._chosen(frame) if (crop := pixels.crop(frame.detections[n].box))}

    def child_request(self, frame: BatchFrame, replica: Replica) -> DecodeRequest:
        boxes = tuple(frame.detections[n].box for n in self._chosen(frame))
        return DecodeRequest(b"", replica.model.preprocessor, boxes)

    def take_reply(self, frame: BatchFrame, reply: DecodeReply) -> None:
        frame.crops = {n: crop for n, crop in zip(self._chosen(frame), reply.inputs, strict=True) if crop}

    def _chosen(self, frame: BatchFrame) -> list[int]:
        labels, threshold = frame.plan.spec.model_stages[self.setting].labels, frame.plan.model.record.options.threshold
        found = frame.detections
        wanted = [n for n, each in enumerate(found) if each.score >= threshold and (not labels or each.label in labels)]
        return sorted(wanted, key=lambda n: -found[n].score)[:MAX_CROPS]
