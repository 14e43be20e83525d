"""FastestDet: one grid, and for each cell its objectness, offset, size and class scores."""

import numpy as np

from dualplane.vision.decoders.api import (
    Decoder,
    Outputs,
    Placement,
    Prediction,
    Preprocessing,
    Reading,
    Reporting,
    Trial,
    corners,
    report,
    sigmoid,
)

STRIDE = 16
OBJECTNESS_WEIGHT = 0.6
MAX_OVERLAP = 0.45


def match(trial: Trial) -> Reading | None:
    width, height = trial.size
    if len(trial.outputs) != 1 or trial.outputs[0].shape[1:] != (height // STRIDE, width // STRIDE):
        return None
    class_scores = trial.outputs[0][5:]
    # The softmax over the classes sets it apart from a mere feature map.
    if len(class_scores) == 0 or not np.allclose(class_scores.sum(axis=0), 1, atol=0.01):
        return None
    return Reading(decode, classes=len(class_scores), is_certain=True)


def decode(outputs: Outputs, placement: Placement, reporting: Reporting) -> Prediction:
    channels, down, across = outputs[0].shape
    cells = outputs[0].reshape(channels, -1).T
    rows, columns = np.divmod(np.arange(len(cells)), across)
    centres = (np.column_stack([columns, rows]) + np.tanh(cells[:, 1:3])) / (across, down)
    boxes = corners(centres * placement.input, sigmoid(cells[:, 3:5]) * placement.input)
    objectness, class_scores = cells[:, 0].clip(0, 1), cells[:, 5:].clip(0, 1)
    scores = objectness**OBJECTNESS_WEIGHT * class_scores.max(axis=1) ** (1 - OBJECTNESS_WEIGHT)
    return report(boxes, scores, class_scores.argmax(axis=1), placement, reporting, max_overlap=MAX_OVERLAP)


DECODER = Decoder(
    expects="one output of [N,5+classes,H/16,W/16]",
    preprocessing=Preprocessing(size=352, fit="stretch", colour="bgr", mean=(0, 0, 0), std=(255, 255, 255)),
    match=match,
)
