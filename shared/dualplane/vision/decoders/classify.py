"""Image classifiers: one score for each class."""

import numpy as np

from dualplane.schemas.results import Classification
from dualplane.vision.decoders.base import Outputs, Prediction, Reporting, softmax
from dualplane.vision.preprocessing import Floats, Placement, Preprocessing, Size


class Classify:
    name = "classify"
    expects = "one output of [N,classes]"
    preprocessing = Preprocessing()

    def count_classes(self, blank: Outputs, size: Size) -> int | None:
        if len(blank) != 1 or blank[0].squeeze().ndim != 1:
            return None
        return blank[0].size

    def is_certain(self, blank: Outputs) -> bool:
        # An embedding has the same shape, and nearly always a width such as 128, 384 or 2048.
        may_be_embedding = blank[0].size >= 128 and blank[0].size % 64 == 0
        return not may_be_embedding or _are_probabilities(blank[0])

    def decode(self, outputs: Outputs, placement: Placement, reporting: Reporting) -> Prediction:
        values = outputs[0].ravel()
        scores = values if _are_probabilities(values) else softmax(values)
        classes = [
            Classification(label=reporting.labels[index], score=round(float(scores[index]), 4))
            for index in np.argsort(-scores, kind="stable")[: reporting.top_k].tolist()
        ]
        return Prediction(*placement.frame, classes=classes)


def _are_probabilities(values: Floats) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1 and abs(values.sum() - 1) < 2e-3)
