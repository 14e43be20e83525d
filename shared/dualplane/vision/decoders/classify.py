"""Image classifiers: one score for each class."""

import re

import numpy as np

from dualplane.schemas.results import Classification
from dualplane.vision.decoders.base import (
    SCORE_DIGITS,
    Decoder,
    Outputs,
    Prediction,
    Reading,
    Reporting,
    Trial,
    softmax,
)
from dualplane.vision.preprocessing import Floats, Placement, Preprocessing

_EMBEDDING_NAME = re.compile("emb|feat|pool|descr", re.IGNORECASE)


def _match(trial: Trial) -> Reading | None:
    if len(trial.outputs) != 1 or trial.outputs[0].squeeze().ndim != 1 or trial.outputs[0].size == 0:
        return None
    values = trial.outputs[0].ravel()
    is_certain = _are_probabilities(values) or not _may_be_embedding(values, trial.output_names[0])
    return Reading(_decode, len(values), is_certain)


def _may_be_embedding(values: Floats, name: str) -> bool:
    """One has the same shape as logits, and nearly always a width such as 64, 384 or 2048."""
    has_usual_width = len(values) >= 32 and len(values) % 16 == 0
    has_unit_length = abs(float(np.linalg.norm(values)) - 1) < 2e-3
    return has_usual_width or has_unit_length or bool(_EMBEDDING_NAME.search(name))


def _decode(outputs: Outputs, placement: Placement, reporting: Reporting) -> Prediction:
    values = outputs[0].ravel()
    scores = values if _are_probabilities(values) else softmax(values)
    classes = [
        Classification(label=reporting.label(index), score=round(float(scores[index]), SCORE_DIGITS))
        for index in np.argsort(-scores, kind="stable")[: reporting.top_k].tolist()
    ]
    return Prediction(*placement.frame, classes=classes)


def _are_probabilities(values: Floats) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1 and abs(values.sum() - 1) < 2e-3)


CLASSIFY = Decoder("one output of [N,classes]", Preprocessing(), _match)
