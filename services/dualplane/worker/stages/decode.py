"""The stage `decode`: from an encoded image to the input of the stream's model. No frame is decoded again."""

from collections.abc import Sequence

from dualplane.inference.decoding_process import DecodeReply, DecodeRequest
from dualplane.policy.batching.splitting import QUANTUM_S
from dualplane.worker.models.registry import Replica
from dualplane.worker.stages.base import BatchFrame, BatchStage


class DecodeStage(BatchStage):
    """Decodes at the smallest size that the model can use, or at full size if a later stage needs the pixels."""

    name = "decode"

    def run(self, frames: Sequence[BatchFrame], replica: Replica) -> None:
        keep = {position for position, frame in enumerate(frames) if frame.plan.needs_pixels}
        batch = replica.model.decode([each.resized or each.image for each in frames], keep, QUANTUM_S)
        for position, frame in enumerate(frames):
            frame.batch, frame.position, frame.error = batch, position, batch.errors.get(position)
            frame.pixels = batch.kept.get(position, frame.pixels)

    def weight(self, frame: BatchFrame) -> float:
        return frame.batch.each_s[frame.position] if frame.batch else 0.0

    def child_request(self, frame: BatchFrame, replica: Replica) -> DecodeRequest | None:
        keep = frame.plan.needs_pixels
        return None if frame.resized else DecodeRequest(frame.image, replica.model.preprocessor, keep=keep)

    def take_reply(self, frame: BatchFrame, reply: DecodeReply) -> None:
        frame.resized, frame.pixels = reply.inputs[0], reply.reduced
