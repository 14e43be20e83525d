"""The YOLO family. Most give a row for each cell or anchor of their grids, and leave suppression to us.

The end-to-end ones choose their own detections. Either kind may add a mask, key points or an angle to each row.
"""

import functools
from dataclasses import replace

import numpy as np

from dualplane.schemas.wire.results import MAX_KEYPOINTS
from dualplane.vision.decoders.api import Decoder, Outputs, Prediction, Reading, Reporting, Trial
from dualplane.vision.decoders.base import is_unit_scale, only_table
from dualplane.vision.decoders.boxes import Indexes, corners, pixels_per_unit, report_arrays, suppress
from dualplane.vision.decoders.outlines import mask_outline, rotated_corners, rotated_overlaps, within_frame
from dualplane.vision.decoders.yolo_layouts import STRIDES, Family, Task, YoloLayout, find_layouts
from dualplane.vision.errors import ModelError
from dualplane.vision.preprocessing import Floats, Placement, Preprocessing, Size

_MAX_OVERLAP = 0.45
_MAX_LOG_SIZE = 10  # Far larger than any input, and far from overflow.

ULTRALYTICS_INPUT = Preprocessing(size=640, fit="letterbox", mean=(0, 0, 0), std=(255, 255, 255))


def _match_yolox(trial: Trial) -> Reading | None:
    rows = only_table(trial)
    if rows is None or len(rows) != len(_grid(trial.size)) or rows.shape[1] < 6 or not is_unit_scale(rows[:, 4:]):
        return None
    if _are_decoded(rows, trial.size):
        # Exported with `decode_in_inference`. YOLOv6 looks the same, and wants other input.
        return _reading(trial, YoloLayout(table=0, family="yolov5", scores_end=rows.shape[1]))
    return Reading(_decode_yolox, rows.shape[1] - 5, is_certain=_are_undecoded(rows, trial.size))


def _match_family(family: Family, trial: Trial) -> Reading | None:
    """People name a model's family whatever its task or its export, which is enough where there is no doubt."""
    for layout in _layouts(trial):
        is_ours = layout.family == family
        if is_ours and layout.task == "detect":
            return _reading(trial, layout)
        if (is_ours and layout.task == "segment") or (layout.is_certain and layout.family in (family, "end2end")):
            return _reading(trial, replace(layout, is_certain=False))
    return None


def _match_task(task: Task, trial: Trial) -> Reading | None:
    layouts = [each for each in _layouts(trial) if each.task == task]
    if not layouts:
        return None
    # With a row for each cell, only the family's name says whether an objectness comes first.
    is_open = task == "segment" and {each.family for each in layouts} == {"yolov5", "yolov8"}
    if is_open and not layouts[0].is_certain and trial.metadata.get("task") != task:
        return None
    return _reading(trial, layouts[0])


def _layouts(trial: Trial) -> list[YoloLayout]:
    return [
        each
        for each in find_layouts(trial)
        if each.family == "end2end" or not _are_undecoded(each.rows(trial.outputs), trial.size)
    ]


def _reading(trial: Trial, layout: YoloLayout) -> Reading:
    return Reading(functools.partial(_decode, layout), layout.classes, layout.is_certain)


def _decode(layout: YoloLayout, outputs: Outputs, placement: Placement, reporting: Reporting) -> Prediction:
    table = layout.rows(outputs)
    found, scores, classes = _candidates(layout.family, table[:, : layout.scores_end], reporting)
    unit, is_final = pixels_per_unit(table[:, :4], placement), layout.family == "end2end"
    boxes = table[found, :4] * unit
    if layout.task == "obb":
        rotated = np.column_stack([boxes, table[found, layout.scores_end]])
        kept = slice(None) if is_final else suppress(rotated, scores, classes, _MAX_OVERLAP, rotated_overlaps)
        return _report_rotated(rotated[kept], scores[kept], classes[kept], placement, reporting)
    if not is_final:
        boxes = corners(boxes[:, :2], boxes[:, 2:])
    width = _point_columns(layout, table[found, layout.scores_end :]) if layout.task == "pose" else 0

    def shapes(n: int) -> dict[str, Floats]:
        own = table[found[n], layout.scores_end :]
        if layout.prototypes is not None:
            return {"outline": mask_outline(own, outputs[layout.prototypes], boxes[n], placement)}
        points = own.reshape(-1, width)
        seen = points[:, 2] if width == 3 else np.ones(len(points), np.float32)
        return {"keypoints": np.column_stack([points[:, :2] * unit[:2], seen])}

    return report_arrays(
        boxes,
        scores,
        classes,
        placement,
        reporting,
        max_overlap=None if is_final else _MAX_OVERLAP,
        shapes=None if layout.task == "detect" else shapes,
    )


def _candidates(family: Family, rows: Floats, reporting: Reporting) -> tuple[Indexes, Floats, Indexes]:
    """The rows that may reach the threshold, with their scores and classes."""
    if family == "yolov5":
        return _with_objectness(rows, reporting)
    scores = rows[:, 4] if family == "end2end" else rows[:, 4:].max(axis=1)
    (found,) = (scores >= reporting.raw_threshold).nonzero()
    classes = rows[found, 5].astype(np.intp) if family == "end2end" else rows[found, 4:].argmax(axis=1)
    return found, scores[found], classes


def _point_columns(layout: YoloLayout, points: Floats) -> int:
    width = layout.point_columns or (3 if is_unit_scale(points[:, 2::3]) else 2)
    if (count := points.shape[1] // width) > MAX_KEYPOINTS:
        raise ModelError(f"the model gives {count} key points, and a detection holds {MAX_KEYPOINTS}; use another")
    return width


def _report_rotated(
    boxes: Floats, scores: Floats, classes: Indexes, placement: Placement, reporting: Reporting
) -> Prediction:
    outlines = rotated_corners(boxes)
    upright = np.concatenate([outlines.min(axis=1), outlines.max(axis=1)], axis=1)
    return report_arrays(
        upright,
        scores,
        classes,
        placement,
        reporting,
        shapes=lambda n: {"outline": within_frame(outlines[n], placement)},
    )


def _decode_yolox(outputs: Outputs, placement: Placement, reporting: Reporting) -> Prediction:
    found, scores, classes = _with_objectness(outputs[0], reporting)
    rows, cells = outputs[0].take(found, 0), _grid(placement.input).take(found, 0)
    sizes = np.exp(np.minimum(rows[:, 2:4], _MAX_LOG_SIZE)) * cells[:, 2:]
    boxes = corners((rows[:, :2] + cells[:, :2]) * cells[:, 2:], sizes)
    return report_arrays(boxes, scores, classes, placement, reporting, max_overlap=_MAX_OVERLAP)


def _with_objectness(rows: Floats, reporting: Reporting) -> tuple[Indexes, Floats, Indexes]:
    # A score cannot exceed its objectness, which rules out nearly every cell at once.
    (likely,) = (rows[:, 4] >= reporting.raw_threshold).nonzero()
    found = rows.take(likely, 0)
    return likely, found[:, 4] * found[:, 5:].max(axis=1), found[:, 5:].argmax(axis=1)


def _are_decoded(rows: Floats, size: Size) -> bool:
    """Whether the rows of a grid hold centres and sizes, in pixels or on a 0-1 scale."""
    if np.median(rows[:, 0]) > size[0] / 4 or rows[:, 2:4].max() > 2 * _MAX_LOG_SIZE:
        return True
    cells = _grid(size)
    return bool(np.abs(rows[:, :2] - (cells[:, :2] + 0.5) * cells[:, 2:] / size).mean() < 0.1)


def _are_undecoded(rows: Floats, size: Size) -> bool:
    """Whether they can only be YOLOX's offsets and log sizes."""
    return len(rows) == len(_grid(size)) and not _are_decoded(rows, size) and not is_unit_scale(rows[:, :4])


@functools.lru_cache(maxsize=32)
def _grid(size: Size) -> Floats:
    """Column, row and stride of every cell, in the order of the output."""
    cells = [
        (column, row, stride)
        for stride in STRIDES
        for row in range(size[1] // stride)
        for column in range(size[0] // stride)
    ]
    return np.array(cells, np.float32)


YOLOX = Decoder(
    "one output of [N,cells,5+classes], for strides 8, 16 and 32",
    Preprocessing(size=416, fit="letterbox_top_left", colour="bgr", mean=(0, 0, 0), std=(1, 1, 1)),
    _match_yolox,
)
YOLOV5 = Decoder(
    "[N,anchors,5+classes] with decoded boxes, alone or beside the raw heads",
    ULTRALYTICS_INPUT,
    functools.partial(_match_family, "yolov5"),
)
YOLOV8 = Decoder(
    "one output of [N,4+classes,cells] or [N,cells,4+classes]",
    ULTRALYTICS_INPUT,
    functools.partial(_match_family, "yolov8"),
)
END2END = Decoder(
    "one output of [N,detections,6]: x1, y1, x2, y2, score and class",
    ULTRALYTICS_INPUT,
    functools.partial(_match_family, "end2end"),
)
SEGMENT = Decoder(
    "a YOLO's table with the weights of masks, and prototypes of [N,weights,height,width]",
    ULTRALYTICS_INPUT,
    functools.partial(_match_task, "segment"),
)
POSE = Decoder(
    "a YOLO's table with 2 or 3 columns for each key point", ULTRALYTICS_INPUT, functools.partial(_match_task, "pose")
)
OBB = Decoder("a YOLO's table whose last column is an angle", ULTRALYTICS_INPUT, functools.partial(_match_task, "obb"))
