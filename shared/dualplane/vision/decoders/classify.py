"""Image classifiers: one score for each class."""

import re
from collections.abc import Sequence

import numpy as np

from dualplane.schemas.wire.results import Classification
from dualplane.vision.decoders.api import Decoder, Outputs, Prediction, Reading, Reporting, Trial, softmax
from dualplane.vision.decoders.base import SCORE_DIGITS
from dualplane.vision.preprocessing import Floats, Placement, Preprocessing

_EMBEDDING_NAME = re.compile("emb|feat|pool|descr", re.IGNORECASE)


def _match(trial: Trial) -> Reading | None:
    if len(trial.outputs) != 1 or trial.outputs[0].squeeze().ndim != 1 or trial.outputs[0].size == 0:
        return None
    values = trial.outputs[0].ravel()
    is_certain = _are_probabilities(values) or not _may_be_embedding(values, trial.output_names[0])
    return Reading(_decode, len(values), is_certain, decode_batch=_decode_batch)


def _may_be_embedding(values: Floats, name: str) -> bool:
    """One has the same shape as logits, and nearly always a width such as 64, 384 or 2048."""
    has_usual_width = len(values) >= 32 and len(values) % 16 == 0
    has_unit_length = abs(float(np.linalg.norm(values)) - 1) < 2e-3
    return has_usual_width or has_unit_length or bool(_EMBEDDING_NAME.search(name))


def _decode(outputs: Outputs, placement: Placement, reporting: Reporting) -> Prediction:
    return _decode_batch(outputs, [placement], reporting)[0]


def _decode_batch(tensors: Outputs, placements: Sequence[Placement], reporting: Reporting) -> list[Prediction]:
    values = tensors[0].reshape(len(placements), -1)
    scores = softmax(values)
    if values.min(axis=1).max() >= 0:  # Logits nearly always have a negative one in every row.
        scores = np.array(
            [row if _are_probabilities(row) else shares for row, shares in zip(values, scores, strict=True)]
        )
    found: list[list[Classification]] = [[] for _ in placements]
    rows = np.arange(len(placements))
    # Taking the best few in turn is faster than a sort, and of equal scores it takes the first.
    for _ in range(min(reporting.top_k, scores.shape[1])):
        best = scores.argmax(axis=1)
        for classes, index, score in zip(found, best.tolist(), scores[rows, best].tolist(), strict=True):
            classes.append(Classification(label=reporting.label(index), score=round(score, SCORE_DIGITS)))
        scores[rows, best] = -1
    return [Prediction(*placement.frame, classes=classes) for placement, classes in zip(placements, found, strict=True)]


def _are_probabilities(values: Floats) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1 and abs(values.sum() - 1) < 2e-3)


CLASSIFY = Decoder("one output of [N,classes]", Preprocessing(), _match)
