"""The stages `classify` and `embed`: each runs its model on the crops of all the frames in a batch together."""

from collections.abc import Sequence

from dualplane.vision.detections import DetectionArrays
from dualplane.vision.errors import ModelError
from dualplane.worker.models.registry import Replica
from dualplane.worker.stages.base import BatchFrame, BatchStage

MAX_EMBEDDING_VALUES = 4096
"""Of one detection. They all travel in the result."""


class CropModelStage(BatchStage):
    """Gives each detection that has a crop its `classes`, or its `embedding`, whichever the model gives."""

    def __init__(self, setting: str) -> None:
        self.name = self.setting = setting

    def run(self, frames: Sequence[BatchFrame], replica: Replica) -> None:
        places = [(frame, n) for frame in frames for n in frame.crops]
        decoder, wanted = replica.model.decoder_name, frames[0].plan.spec.model_stages[self.name].decoders
        if places and decoder not in wanted:
            raise ModelError(f"{self.name} needs the decoder {wanted[0]}, but its model has {decoder}; use another")
        predictions = replica.model.predict_decoded([frame.crops[n] for frame, n in places])
        fields = {
            place: {"embedding": _compact(each.embedding)} if each.embedding else {"classes": each.classes}
            for place, each in zip(places, predictions, strict=True)
        }
        for frame in frames:
            frame.detections = DetectionArrays.of(frame.detections).with_fields(
                {n: fields[frame, n] for n in frame.crops}
            )

    def weight(self, frame: BatchFrame) -> float:
        return len(frame.crops)


def _compact(embedding: list[float]) -> list[float]:
    """The model's float32 has seven digits. JSON would print seventeen."""
    if len(embedding) > MAX_EMBEDDING_VALUES:
        raise ModelError(
            f"the embedding has {len(embedding):,} values, and a detection holds {MAX_EMBEDDING_VALUES:,} at most; "
            "export the model with its pooled output"
        )
    return [float(f"{value:.7g}") for value in embedding]
