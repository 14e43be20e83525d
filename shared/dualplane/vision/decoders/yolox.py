"""YOLOX: a row for each cell of three grids, with offsets, log sizes, objectness and class scores."""

import functools

import numpy as np

from dualplane.vision.decoders.base import Outputs, Prediction, Reporting
from dualplane.vision.decoders.boxes import corners, report, suppress
from dualplane.vision.preprocessing import Floats, Placement, Preprocessing, Size

_STRIDES = (8, 16, 32)
_MAX_OVERLAP = 0.45
_MAX_LOG_SIZE = 10  # Far larger than any input, and far from overflow.


class Yolox:
    name = "yolox"
    expects = "one output of [N,cells,5+classes], undecoded, for strides 8, 16 and 32"
    preprocessing = Preprocessing(size=416, fit="letterbox", colour="bgr", mean=(0, 0, 0), std=(1, 1, 1))

    def count_classes(self, blank: Outputs, size: Size) -> int | None:
        if len(blank) != 1 or blank[0].ndim != 2:
            return None
        cells, columns = blank[0].shape
        if cells != len(_grid(size)) or columns < 6:
            return None
        # Exports that decode in the graph have this shape too, with centres in pixels rather than cells.
        is_decoded = np.median(blank[0][:, 0]) > size[0] / 4
        are_scores = blank[0][:, 4:].min() >= -1e-3 and blank[0][:, 4:].max() <= 1 + 1e-3
        return int(columns) - 5 if are_scores and not is_decoded else None

    def is_certain(self, blank: Outputs) -> bool:
        return True

    def decode(self, outputs: Outputs, placement: Placement, reporting: Reporting) -> Prediction:
        # A score cannot exceed its objectness, which rules out nearly every cell at once.
        likely = np.flatnonzero(outputs[0][:, 4] >= reporting.raw_threshold)
        scores = outputs[0][likely, 4] * outputs[0][likely, 5:].max(axis=1)
        found = scores >= reporting.raw_threshold
        rows, cells, scores = outputs[0][likely[found]], _grid(placement.input)[likely[found]], scores[found]
        classes, strides = rows[:, 5:].argmax(axis=1), cells[:, 2:]
        sizes = np.exp(np.minimum(rows[:, 2:4], _MAX_LOG_SIZE)) * strides
        boxes = corners((rows[:, :2] + cells[:, :2]) * strides, sizes)
        kept = suppress(boxes, scores, classes, _MAX_OVERLAP)
        return report(boxes[kept], scores[kept], classes[kept], placement, reporting)


@functools.lru_cache(maxsize=32)
def _grid(size: Size) -> Floats:
    """Column, row and stride of every cell, in the order of the output."""
    cells = [
        (column, row, stride)
        for stride in _STRIDES
        for row in range(size[1] // stride)
        for column in range(size[0] // stride)
    ]
    return np.array(cells, np.float32)
