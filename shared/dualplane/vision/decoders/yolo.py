"""The YOLO family. Most give a row for each cell or anchor of their grids, and leave suppression to us.

The end-to-end ones choose their own detections: rows of x1, y1, x2, y2, score and class.
"""

import functools
import math

import numpy as np

from dualplane.vision.decoders.api import Decoder, Outputs, Prediction, Reading, Reporting, Trial
from dualplane.vision.decoders.base import are_whole, is_unit_scale, only_table
from dualplane.vision.decoders.boxes import Indexes, are_corners, corners, is_normalised, pixels_per_unit, report_arrays
from dualplane.vision.preprocessing import Floats, Placement, Preprocessing, Size

_STRIDES = (8, 16, 32)
# The usual heads, those with a coarser or a finer grid added, and the "tiny" ones.
_PYRAMIDS = (_STRIDES, (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
_V5_ANCHORS = 3
_MAX_OVERLAP = 0.45
_MAX_LOG_SIZE = 10  # Far larger than any input, and far from overflow.

ULTRALYTICS_INPUT = Preprocessing(size=640, fit="letterbox", mean=(0, 0, 0), std=(255, 255, 255))
_END2END_COLUMNS = 6
_MAX_END2END_ROWS = 1000


def is_grid(rows: int, size: Size) -> bool:
    """Whether some YOLO has that many rows for an input of this size."""
    return any(rows in (cells, cells * _V5_ANCHORS) for cells in _cell_counts(size))


def _match_yolox(trial: Trial) -> Reading | None:
    rows = only_table(trial)
    if rows is None or len(rows) != len(_grid(trial.size)) or not _has_scores(rows, at_least=2):
        return None
    if _are_decoded(rows, trial.size):
        # Exported with `decode_in_inference`. YOLOv6 looks the same, and wants other input.
        return Reading(_decode_v5, rows.shape[1] - 5)
    return Reading(_decode_yolox, rows.shape[1] - 5, is_certain=_are_undecoded(rows, trial.size))


def _match_v5(trial: Trial) -> Reading | None:
    rows = only_table(trial)
    if rows is None or not _has_scores(rows, at_least=2) or _are_undecoded(rows, trial.size):
        return None
    has_anchors = any(len(rows) == cells * _V5_ANCHORS for cells in _cell_counts(trial.size))
    return Reading(_decode_v5, rows.shape[1] - 5, is_certain=has_anchors)


def _match_v8(trial: Trial) -> Reading | None:
    table = only_table(trial)
    if table is None:
        return None
    cell_counts = _cell_counts(trial.size)
    layouts = [
        (rows, is_transposed)
        for rows, is_transposed in ((table.T, True), (table, False))
        if _has_scores(rows, at_least=1) and not _are_undecoded(rows, trial.size)
    ]
    if not layouts:
        return None
    rows, is_transposed = max(layouts, key=lambda layout: (len(layout[0]) in cell_counts, len(layout[0])))

    def decode(outputs: Outputs, placement: Placement, reporting: Reporting) -> Prediction:
        rows = outputs[0].T if is_transposed else outputs[0]
        scores = rows[:, 4:].max(axis=1)
        found = np.flatnonzero(scores >= reporting.raw_threshold)
        boxes, classes = _boxes(rows, found, placement), rows[found, 4:].argmax(axis=1)
        return report_arrays(boxes, scores[found], classes, placement, reporting, max_overlap=_MAX_OVERLAP)

    # With a row for each cell, the first class could as well be another YOLO's objectness.
    return Reading(decode, rows.shape[1] - 4, is_certain=is_transposed and len(rows) in cell_counts)


def _decode_yolox(outputs: Outputs, placement: Placement, reporting: Reporting) -> Prediction:
    found, scores, classes = _with_objectness(outputs[0], reporting)
    rows, cells = outputs[0].take(found, 0), _grid(placement.input).take(found, 0)
    sizes = np.exp(np.minimum(rows[:, 2:4], _MAX_LOG_SIZE)) * cells[:, 2:]
    boxes = corners((rows[:, :2] + cells[:, :2]) * cells[:, 2:], sizes)
    return report_arrays(boxes, scores, classes, placement, reporting, max_overlap=_MAX_OVERLAP)


def _decode_v5(outputs: Outputs, placement: Placement, reporting: Reporting) -> Prediction:
    found, scores, classes = _with_objectness(outputs[0], reporting)
    boxes = _boxes(outputs[0], found, placement)
    return report_arrays(boxes, scores, classes, placement, reporting, max_overlap=_MAX_OVERLAP)


def _with_objectness(rows: Floats, reporting: Reporting) -> tuple[Indexes, Floats, Indexes]:
    """The rows that may reach the threshold, with their scores and classes."""
    # A score cannot exceed its objectness, which rules out nearly every cell at once.
    (likely,) = (rows[:, 4] >= reporting.raw_threshold).nonzero()
    found = rows.take(likely, 0)
    return likely, found[:, 4] * found[:, 5:].max(axis=1), found[:, 5:].argmax(axis=1)


def _boxes(rows: Floats, found: Indexes, placement: Placement) -> Floats:
    return corners(rows[found, :2], rows[found, 2:4]) * pixels_per_unit(rows[:, :4], placement)


def _has_scores(rows: Floats, at_least: int) -> bool:
    return len(rows) > 0 and rows.shape[1] >= 4 + at_least and is_unit_scale(rows[:, 4:])


def _are_decoded(rows: Floats, size: Size) -> bool:
    """Whether the rows of a grid hold centres and sizes, in pixels or on a 0-1 scale."""
    if np.median(rows[:, 0]) > size[0] / 4 or rows[:, 2:4].max() > 2 * _MAX_LOG_SIZE:
        return True
    cells = _grid(size)
    return bool(np.abs(rows[:, :2] - (cells[:, :2] + 0.5) * cells[:, 2:] / size).mean() < 0.1)


def _are_undecoded(rows: Floats, size: Size) -> bool:
    """Whether they can only be YOLOX's offsets and log sizes."""
    return len(rows) == len(_grid(size)) and not _are_decoded(rows, size) and not is_unit_scale(rows[:, :4])


def _cell_counts(size: Size) -> list[int]:
    return [sum(math.ceil(size[0] / step) * math.ceil(size[1] / step) for step in steps) for steps in _PYRAMIDS]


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


YOLOX = Decoder(
    "one output of [N,cells,5+classes], for strides 8, 16 and 32",
    Preprocessing(size=416, fit="letterbox_top_left", colour="bgr", mean=(0, 0, 0), std=(1, 1, 1)),
    _match_yolox,
)
YOLOV5 = Decoder("one output of [N,anchors,5+classes], with decoded boxes", ULTRALYTICS_INPUT, _match_v5)
YOLOV8 = Decoder("one output of [N,4+classes,cells] or [N,cells,4+classes]", ULTRALYTICS_INPUT, _match_v8)


def ends_in_score_and_class(rows: Floats) -> bool:
    return rows.shape[1] == _END2END_COLUMNS and is_unit_scale(rows[:, 4]) and are_whole(rows[:, 5])


def _match_end2end(trial: Trial) -> Reading | None:
    rows = only_table(trial)
    if rows is None or not ends_in_score_and_class(rows) or not are_corners(rows[:, :4]):
        return None
    # RT-DETR's centres and sizes are on a 0-1 scale, and are never all padding.
    may_be_rtdetr = is_normalised(rows[:, :4]) and rows[:, :4].any()
    is_certain = len(rows) <= _MAX_END2END_ROWS and not is_grid(len(rows), trial.size) and not may_be_rtdetr
    return Reading(_decode_end2end, classes=None, is_certain=is_certain)


def _decode_end2end(outputs: Outputs, placement: Placement, reporting: Reporting) -> Prediction:
    rows = outputs[0].reshape(-1, _END2END_COLUMNS)
    boxes = rows[:, :4] * pixels_per_unit(rows[:, :4], placement)
    return report_arrays(boxes, rows[:, 4], rows[:, 5].astype(np.intp), placement, reporting)


END2END = Decoder("one output of [N,detections,6]: x1, y1, x2, y2, score and class", ULTRALYTICS_INPUT, _match_end2end)
