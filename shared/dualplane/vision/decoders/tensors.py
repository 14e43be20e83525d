"""Decoders that pass a model's numbers on as they are: an embedding, or every output."""

import functools

from dualplane.schemas.wire.results import Tensor
from dualplane.vision.decoders.api import Decoder, Outputs, Prediction, Reading, Reporting, Trial
from dualplane.vision.errors import ModelError
from dualplane.vision.preprocessing import Placement, Preprocessing

MAX_VALUES = 50_000
"""For each frame. They all travel in its result."""


def _match_embedding(trial: Trial) -> Reading | None:
    # Transformers give their last hidden state beside the pooled vector.
    vectors = [at for at, output in enumerate(trial.outputs) if output.squeeze().ndim == 1 and output.size]
    return Reading(functools.partial(_embedding, vectors[0]), classes=0) if len(vectors) == 1 else None


def _embedding(at: int, outputs: Outputs, placement: Placement, reporting: Reporting) -> Prediction:
    _check_count(outputs[at].size)
    return Prediction(*placement.frame, embedding=outputs[at].ravel().tolist())


def _match_raw(trial: Trial) -> Reading:
    return Reading(functools.partial(_raw, trial.output_names), classes=0)


def _raw(names: tuple[str, ...], outputs: Outputs, placement: Placement, reporting: Reporting) -> Prediction:
    _check_count(sum(output.size for output in outputs))
    tensors = {
        name: Tensor(shape=output.shape, values=output.ravel().tolist())
        for name, output in zip(names, outputs, strict=True)
    }
    return Prediction(*placement.frame, tensors=tensors)


def _check_count(values: int) -> None:
    if values > MAX_VALUES:
        raise ModelError(
            f"the model gives {values:,} values a frame, and a result holds {MAX_VALUES:,} at most; "
            "use a decoder or a plug-in that reads them, or export it with smaller outputs"
        )


EMBEDDING = Decoder("one output of [N,width]", Preprocessing(), _match_embedding)
RAW = Decoder("any numeric outputs", Preprocessing(mean=(0, 0, 0), std=(255, 255, 255)), _match_raw)
