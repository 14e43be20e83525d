"""Detectors such as UltraFace and SSD: class scores for each anchor, and its box as corners."""

import numpy as np

from dualplane.vision.decoders.api import Decoder, Outputs, Prediction, Reading, Reporting, Trial
from dualplane.vision.decoders.base import is_unit_scale
from dualplane.vision.decoders.boxes import are_corners, find_pair, pixels_per_unit, report_arrays
from dualplane.vision.preprocessing import Placement, Preprocessing

_MAX_OVERLAP = 0.3


def _match(trial: Trial) -> Reading | None:
    pair = find_pair(trial)
    if pair is None:
        return None
    scores, boxes = trial.outputs[pair.scores], trial.outputs[pair.boxes]
    if not is_unit_scale(scores) or not are_corners(boxes):
        return None
    # In a softmax, some class has to claim an empty picture.
    is_softmax = scores.shape[1] > 1 and np.allclose(scores.sum(axis=1), 1, atol=0.01)
    has_background = bool(is_softmax and scores[:, 0].mean() >= 0.5)

    def decode(outputs: Outputs, placement: Placement, reporting: Reporting) -> Prediction:
        scores, boxes = outputs[pair.scores][:, int(has_background) :], outputs[pair.boxes]
        boxes = boxes * pixels_per_unit(boxes, placement)
        return report_arrays(
            boxes, scores.max(axis=1), scores.argmax(axis=1), placement, reporting, max_overlap=_MAX_OVERLAP
        )

    return Reading(decode, scores.shape[1] - has_background, is_certain=has_background, has_background=has_background)


SCORES_BOXES = Decoder(
    "scores of [N,anchors,classes] and boxes of [N,anchors,4] as x1, y1, x2, y2",
    Preprocessing(size=320, mean=(127, 127, 127), std=(128, 128, 128)),
    _match,
)
