"""DETR: a fixed set of queries, each with class logits that end in "no object", and a box on a 0-1 scale."""

import numpy as np

from dualplane.vision.decoders.base import Outputs, Prediction, Reporting, softmax
from dualplane.vision.decoders.boxes import corners, report
from dualplane.vision.preprocessing import Floats, Placement, Preprocessing, Size


class Detr:
    name = "detr"
    expects = "logits of [N,queries,classes+1] and boxes of [N,queries,4] on a 0-1 scale"
    preprocessing = Preprocessing(size=320, fit="short_side")

    def count_classes(self, blank: Outputs, size: Size) -> int | None:
        if len(blank) < 2 or any(output.ndim != 2 or output.size == 0 for output in blank[:2]):
            return None
        logits, boxes = _logits_and_boxes(blank)
        if boxes.shape != (len(logits), 4) or logits.shape[1] < 2 or not _is_unit_scale(boxes):
            return None
        return int(logits.shape[1]) - 1

    def is_certain(self, blank: Outputs) -> bool:
        # RT-DETR and others have these shapes too, but no last class that claims an empty picture.
        logits, _ = _logits_and_boxes(blank)
        says_nothing = logits.argmax(axis=1) == logits.shape[1] - 1
        return bool(says_nothing.mean() >= 0.9) and not _is_unit_scale(logits)

    def decode(self, outputs: Outputs, placement: Placement, reporting: Reporting) -> Prediction:
        logits, boxes = _logits_and_boxes(outputs)
        shares = softmax(logits)[:, :-1]
        scores = shares.max(axis=1)
        found = scores >= reporting.raw_threshold
        in_pixels = corners(boxes[found, :2], boxes[found, 2:]) * np.array(placement.input * 2, np.float32)
        return report(in_pixels, scores[found], shares[found].argmax(axis=1), placement, reporting)


def _logits_and_boxes(outputs: Outputs) -> tuple[Floats, Floats]:
    first, second = outputs[:2]
    # With three classes both are four wide, and only their values tell them apart.
    boxes_lead = second.shape[1] != 4 or (first.shape[1] == 4 and not _is_unit_scale(second))
    return (second, first) if boxes_lead else (first, second)


def _is_unit_scale(values: Floats) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1)
