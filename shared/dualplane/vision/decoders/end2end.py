"""YOLOs that choose their own detections: rows of x1, y1, x2, y2, score and class."""

import numpy as np

from dualplane.vision.decoders.base import (
    Decoder,
    Outputs,
    Prediction,
    Reading,
    Reporting,
    Trial,
    are_whole,
    is_unit_scale,
    only_table,
)
from dualplane.vision.decoders.boxes import are_corners, is_normalised, pixels_per_unit, report
from dualplane.vision.decoders.yolo import ULTRALYTICS_INPUT, is_grid
from dualplane.vision.preprocessing import Floats, Placement

_COLUMNS = 6
_MAX_ROWS = 1000


def ends_in_score_and_class(rows: Floats) -> bool:
    return rows.shape[1] == _COLUMNS and is_unit_scale(rows[:, 4]) and are_whole(rows[:, 5])


def _match(trial: Trial) -> Reading | None:
    rows = only_table(trial)
    if rows is None or not ends_in_score_and_class(rows) or not are_corners(rows[:, :4]):
        return None
    # RT-DETR's centres and sizes are on a 0-1 scale, and are never all padding.
    may_be_rtdetr = is_normalised(rows[:, :4]) and rows[:, :4].any()
    is_certain = len(rows) <= _MAX_ROWS and not is_grid(len(rows), trial.size) and not may_be_rtdetr
    return Reading(_decode, classes=None, is_certain=is_certain)


def _decode(outputs: Outputs, placement: Placement, reporting: Reporting) -> Prediction:
    rows = outputs[0].reshape(-1, _COLUMNS)
    boxes = rows[:, :4] * pixels_per_unit(rows[:, :4], placement)
    return report(boxes, rows[:, 4], rows[:, 5].astype(np.intp), placement, reporting)


END2END = Decoder("one output of [N,detections,6]: x1, y1, x2, y2, score and class", ULTRALYTICS_INPUT, _match)
