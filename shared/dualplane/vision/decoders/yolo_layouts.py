"""Works out what a YOLO's outputs hold, from their shapes, their values on a grey image, and the file's metadata.

Each has one table, whose rows start with a box and its scores. A task's own columns follow those.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from dualplane.vision.decoders.base import Outputs, Trial, are_whole, is_unit_scale
from dualplane.vision.decoders.boxes import are_corners, is_normalised
from dualplane.vision.preprocessing import Floats, Size

Family = Literal["end2end", "yolov8", "yolov5"]
Task = Literal["detect", "segment", "pose", "obb"]

STRIDES = (8, 16, 32)
END2END_COLUMNS = 6
# The usual heads, those with a coarser or a finer grid added, and the "tiny" ones.
_PYRAMIDS = (STRIDES, (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
_V5_ANCHORS = 3
_USUAL_END2END_ROWS, _MAX_END2END_ROWS = 300, 1000
_TASKS_WITHOUT_OBJECTS = ("semantic", "depth")
_MAX_IDLE_SCORE = 0.01
_MIN_USUAL_POSITION_PX = 3


@dataclass(frozen=True)
class YoloLayout:
    """One way to read a YOLO's outputs."""

    table: int
    """The position of that output, as is `prototypes`."""
    prototypes: int | None = None
    is_transposed: bool = False
    family: Family = "yolov8"
    """`yolov8` has a score for each class, `yolov5` an objectness before them, `end2end` a score and a class."""
    task: Task = "detect"
    scores_end: int = END2END_COLUMNS
    """Where the task's own columns start."""
    point_columns: int | None = None
    """For each key point: 2, or 3 with a score. None if only real detections can tell."""
    is_certain: bool = False

    @property
    def classes(self) -> int | None:
        return {"yolov8": self.scores_end - 4, "yolov5": self.scores_end - 5}.get(self.family)

    def rows(self, outputs: Outputs) -> Floats:
        return outputs[self.table].T if self.is_transposed else outputs[self.table]


def find_layouts(trial: Trial) -> list[YoloLayout]:
    """All that could be meant, the likeliest first."""
    stated = trial.metadata.get("task")
    if stated in _TASKS_WITHOUT_OBJECTS or not (outputs := _find_outputs(trial)):
        return []
    found = [
        *_end_to_end(trial, replace(outputs, family="end2end")),
        *_grids(trial, replace(outputs, is_transposed=True)),
        *_grids(trial, outputs),
        *_grids(trial, replace(outputs, family="yolov5")),
    ]
    if _stated_task(trial):
        found = [each for each in found if each.task == stated]
    cell_counts = _cell_counts(trial.size)

    def likelihood(layout: YoloLayout) -> tuple[bool, bool, bool, int]:
        rows = len(layout.rows(trial.outputs))
        return layout.is_certain, layout.family == "end2end", rows in cell_counts, rows

    return sorted(found, key=likelihood, reverse=True)


def is_grid(rows: int, size: Size) -> bool:
    """Whether some YOLO has that many rows for an input of this size."""
    return any(rows in (cells, cells * _V5_ANCHORS) for cells in _cell_counts(size))


def ends_in_score_and_class(rows: Floats) -> bool:
    return rows.shape[1] == END2END_COLUMNS and is_unit_scale(rows[:, 4]) and are_whole(rows[:, 5])


def suppresses_in_graph(trial: Trial) -> bool:
    """As an export with `nms=True` does, which fills its table up with rows of zeros."""
    is_padded = any(each.ndim == 2 and len(each) and not each[-1].any() for each in trial.outputs)
    return is_padded or "'nms': True" in trial.metadata.get("args", "")


def _find_outputs(trial: Trial) -> YoloLayout | None:
    """Older exports give their raw heads as well, in any order. The table holds all that those do."""
    outputs = trial.outputs
    at = max((at for at, each in enumerate(outputs) if each.ndim == 2), key=lambda at: outputs[at].size, default=None)
    if at is None or outputs[at].shape == trial.size[::-1]:  # That is a class for each pixel.
        return None
    channels = [len(each) for each in outputs if each.ndim == 3]
    prototypes = next(
        (at for at, each in enumerate(outputs) if _covers(each, trial.size) and channels.count(len(each)) == 1), None
    )
    heads = [each for n, each in enumerate(outputs) if n not in (at, prototypes)]
    if heads and not (len(heads) > 1 and (_add_up(heads, outputs[at]) or all(each.ndim > 2 for each in heads))):
        return None
    return YoloLayout(at, prototypes)


def _covers(maps: Floats, size: Size) -> bool:
    """Whether they are pictures of the input, smaller by a whole factor."""
    if maps.ndim != 3 or not maps.size:
        return False
    stride = size[0] // maps.shape[2]
    return (maps.shape[2] * stride, maps.shape[1] * stride) == size


def _add_up(heads: Outputs, table: Floats) -> bool:
    return sum(each.size for each in heads) == table.size and all(each.shape[-1:] == table.shape[1:] for each in heads)


def _end_to_end(trial: Trial, layout: YoloLayout) -> Iterator[YoloLayout]:
    """With suppression in the graph, the answer to a grey image is nothing but rows of zeros."""
    rows = layout.rows(trial.outputs)
    if not ends_in_score_and_class(rows[:, :END2END_COLUMNS]):
        return
    boxes, own = rows[:, :4], rows[:, END2END_COLUMNS:]
    # RT-DETR's centres and sizes are on a 0-1 scale, and are never all padding.
    may_be_rtdetr = is_normalised(boxes) and bool(boxes.any())
    is_stated = trial.metadata.get("end2end") == "True" or "'nms': True" in trial.metadata.get("args", "")
    is_short = is_stated or (len(rows) <= _MAX_END2END_ROWS and not is_grid(len(rows), trial.size))
    layout = replace(layout, is_certain=is_short and not may_be_rtdetr)
    if layout.prototypes is not None:
        if own.shape[1] == len(trial.outputs[layout.prototypes]) and are_corners(boxes):
            yield replace(layout, task="segment")
    elif own.shape[1] == 0:
        if are_corners(boxes):
            yield layout
    elif _stated_task(trial) or (len(rows) and not may_be_rtdetr):
        # Other exporters add columns with other meanings.
        layout = replace(layout, is_certain=layout.is_certain and (is_stated or len(rows) == _USUAL_END2END_ROWS))
        if own.shape[1] == 1:
            yield replace(layout, task="obb")
        elif are_corners(boxes):
            yield from _poses(trial, layout, own[boxes.any(axis=1)], in_pixels=not may_be_rtdetr)


def _grids(trial: Trial, layout: YoloLayout) -> Iterator[YoloLayout]:
    rows, cell_counts = layout.rows(trial.outputs), _cell_counts(trial.size)
    if not len(rows) or rows.shape[1] < 5:
        return
    if layout.family == "yolov5":
        heads = [each for at, each in enumerate(trial.outputs) if at not in (layout.table, layout.prototypes)]
        is_certain = len(rows) / _V5_ANCHORS in cell_counts or _add_up(heads, rows)
    else:  # With a row for each cell, the first class could as well be another YOLO's objectness.
        is_certain = layout.is_transposed and len(rows) in cell_counts
    splits = [each for each in _splits(trial, layout, rows) if (each.classes or 0) > 0]
    splits = [each for each in splits if is_unit_scale(rows[:, 4 : each.scores_end])]
    is_settled = len(splits) == 1 or _stated_task(trial) is not None
    yield from (replace(each, is_certain=is_certain and is_settled) for each in splits)


def _splits(trial: Trial, layout: YoloLayout, rows: Floats) -> Iterator[YoloLayout]:
    """Where the scores may end, and what follows them."""
    columns = rows.shape[1]
    if layout.prototypes is not None:
        yield replace(layout, task="segment", scores_end=columns - len(trial.outputs[layout.prototypes]))
        return
    yield replace(layout, scores_end=columns)
    # On a grey image nearly every score is near 0. Angles and positions are not, even where they lie within 0-1.
    usual = np.median(rows[:, 4:], axis=0)
    is_raised = usual > max(_MAX_IDLE_SCORE, 10 * float(usual[0]))
    is_outside = np.array([not is_unit_scale(column) for column in rows[:, 4:].T])
    angles = rows[:, -1]
    may_be_angles = (is_outside[-1] or is_raised[-1]) and np.abs(angles).max() < math.tau and not are_whole(angles)
    if layout.family == "yolov8" and (may_be_angles or _stated_task(trial) == "obb"):
        yield replace(layout, task="obb", scores_end=columns - 1)
    in_pixels = not is_normalised(rows[:, :4])
    is_own = is_outside if in_pixels else is_outside | is_raised
    if shape := _stated_points(trial):
        end = columns - math.prod(shape)
    elif is_own.any():
        end = 4 + int(is_own.argmax())
    else:
        return
    yield from _poses(trial, replace(layout, scores_end=end), rows[:, end:], in_pixels=in_pixels)


def _poses(trial: Trial, layout: YoloLayout, points: Floats, *, in_pixels: bool) -> Iterator[YoloLayout]:
    """At most one. `points` has the task's columns of the rows that are no padding."""
    columns = points.shape[1]
    if shape := _stated_points(trial):
        if math.prod(shape) == columns:
            yield replace(layout, task="pose", point_columns=shape[1])
        return
    widths = [width for width in (2, 3) if columns % width == 0]
    if len(points) and (len(widths) > 1 or _stated_task(trial) != "pose"):
        widths = [width for width in widths if _are_points(points.reshape(len(points), -1, width), in_pixels)]
    if len(widths) == 1 or (widths and not len(points)):
        yield replace(layout, task="pose", point_columns=widths[0] if len(widths) == 1 else None)


def _are_points(points: Floats, in_pixels: bool) -> bool:
    """Whether each is a position, with or without a score. The weights of masks lie around 0 instead."""
    least = _MIN_USUAL_POSITION_PX if in_pixels else _MAX_IDLE_SCORE
    return bool((np.median(points[..., :2], axis=0) > least).all()) and is_unit_scale(points[..., 2:])


def _stated_task(trial: Trial) -> str | None:
    """The key is a common word, so any other value is some other tool's."""
    task = trial.metadata.get("task")
    return task if task in ("detect", "segment", "pose", "obb") else None


def _stated_points(trial: Trial) -> tuple[int, int] | None:
    found = re.fullmatch(r"[\[(]([1-9]\d{0,3}), *([23])[\])]", trial.metadata.get("kpt_shape", ""))
    return (int(found[1]), int(found[2])) if found else None


def _cell_counts(size: Size) -> list[int]:
    return [sum(math.ceil(size[0] / step) * math.ceil(size[1] / step) for step in steps) for steps in _PYRAMIDS]
