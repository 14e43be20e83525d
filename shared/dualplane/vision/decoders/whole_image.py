"""Decoders that give no boxes: a classifier's scores, an embedding, or every output as it is."""

import re
from collections.abc import Sequence

import numpy as np

from dualplane.schemas.wire.results import Classification, Tensor
from dualplane.vision.decoders.api import Decoder, Outputs, Prediction, Reading, Reporting, Trial, softmax
from dualplane.vision.decoders.base import SCORE_DIGITS
from dualplane.vision.errors import ModelError
from dualplane.vision.preprocessing import Floats, Placement, Preprocessing

_EMBEDDING_NAME = re.compile("emb|feat|pool|descr", re.IGNORECASE)
MAX_VALUES = 50_000
"""For each frame. They all travel in its result."""


def _match_classes(trial: Trial) -> Reading | None:
    if len(trial.outputs) != 1 or trial.outputs[0].squeeze().ndim != 1 or trial.outputs[0].size == 0:
        return None
    values = trial.outputs[0].ravel()
    is_certain = are_probabilities(values) or not _may_be_embedding(values, trial.output_names[0])
    return Reading(_decode_classes, len(values), is_certain, decode_batch=_decode_class_batch)


def _may_be_embedding(values: Floats, name: str) -> bool:
    """One has the same shape as logits, and nearly always a width such as 64, 384 or 2048."""
    has_usual_width = len(values) >= 32 and len(values) % 16 == 0
    has_unit_length = abs(float(np.linalg.norm(values)) - 1) < 2e-3
    return has_usual_width or has_unit_length or bool(_EMBEDDING_NAME.search(name))


def _decode_classes(outputs: Outputs, placement: Placement, reporting: Reporting) -> Prediction:
    return _decode_class_batch(outputs, [placement], reporting)[0]


def _decode_class_batch(tensors: Outputs, placements: Sequence[Placement], reporting: Reporting) -> list[Prediction]:
    values = tensors[0].reshape(len(placements), -1)
    scores = softmax(values)
    if values.min(axis=1).max() >= 0:  # Logits nearly always have a negative one in every row.
        are_scores = [are_probabilities(row) for row in values]
        scores[are_scores] = values[are_scores]
    found: list[list[Classification]] = [[] for _ in placements]
    rows = np.arange(len(placements))
    # Taking the best few in turn is faster than a sort, and of equal scores it takes the first.
    for _ in range(min(reporting.top_k, scores.shape[1])):
        best = scores.argmax(axis=1)
        for classes, index, score in zip(found, best.tolist(), scores[rows, best].tolist(), strict=True):
            classes.append(Classification(label=reporting.label(index), score=round(score, SCORE_DIGITS)))
        scores[rows, best] = -1
    return [Prediction(*placement.frame, classes=classes) for placement, classes in zip(placements, found, strict=True)]


def are_probabilities(values: Floats) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1 and abs(values.sum() - 1) < 2e-3)


CLASSIFY = Decoder("one output of [N,classes]", Preprocessing(), _match_classes)


def _match_embedding(trial: Trial) -> Reading | None:
    # Transformers give their last hidden state beside the pooled vector.
    vectors = [at for at, output in enumerate(trial.outputs) if output.squeeze().ndim == 1 and output.size]

    def decode(outputs: Outputs, placement: Placement, reporting: Reporting) -> Prediction:
        _check_count(outputs[vectors[0]].size)
        return Prediction(*placement.frame, embedding=outputs[vectors[0]].ravel().tolist())

    return Reading(decode, classes=0) if len(vectors) == 1 else None


def _match_raw(trial: Trial) -> Reading:
    names = trial.output_names

    def decode(outputs: Outputs, placement: Placement, reporting: Reporting) -> Prediction:
        _check_count(sum(output.size for output in outputs))
        tensors = [Tensor(shape=output.shape, values=output.ravel().tolist()) for output in outputs]
        return Prediction(*placement.frame, tensors=dict(zip(names, tensors, strict=True)))

    return Reading(decode, classes=0)


def _check_count(values: int) -> None:
    if values > MAX_VALUES:
        raise ModelError(
            f"the model gives {values:,} values a frame, and a result holds {MAX_VALUES:,} at most; "
            "use a decoder or a plug-in that reads them, or export it with smaller outputs"
        )


EMBEDDING = Decoder("one output of [N,width]", Preprocessing(), _match_embedding)
RAW = Decoder("any numeric outputs", Preprocessing(mean=(0, 0, 0), std=(255, 255, 255)), _match_raw)
