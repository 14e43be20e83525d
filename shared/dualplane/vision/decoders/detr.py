"""DETR and RT-DETR: a fixed set of queries, each with class scores and a box, and no suppression."""

from collections.abc import Sequence

import numpy as np

from dualplane.vision.decoders.api import Decoder, Outputs, Prediction, Reading, Reporting, Trial, sigmoid, softmax
from dualplane.vision.decoders.base import are_whole, is_unit_scale, only_table
from dualplane.vision.decoders.boxes import (
    OutputPair,
    corners,
    find_pair,
    is_normalised,
    pixels_per_unit,
    report_arrays,
)
from dualplane.vision.decoders.yolo_layouts import ends_in_score_and_class, is_grid
from dualplane.vision.preprocessing import Floats, Placement, Preprocessing

SIZES_INPUT = "orig_target_sizes"
RF_DETR_OUTPUTS = ("dets", "labels")
_RTDETR_QUERIES = 300
_NEARLY_ALL = 0.9
_FINISHED_OUTPUTS = ("labels", "boxes", "scores")


def has_open_scale(output_names: Sequence[str]) -> bool:
    """Whether they are plain logits and boxes, as from RT-DETR with 0-1, and Deformable DETR with ImageNet's scale."""
    return len(output_names) > 1 and sorted(output_names) != sorted(_FINISHED_OUTPUTS)


def _match_detr(trial: Trial) -> Reading | None:
    pair = find_pair(trial)
    if pair is None or not is_unit_scale(trial.outputs[pair.boxes]) or trial.outputs[pair.scores].shape[1] < 2:
        return None
    logits = trial.outputs[pair.scores]
    is_rf_detr = trial.output_names[:2] == RF_DETR_OUTPUTS
    # RT-DETR has these shapes too, but no last class that claims an empty picture.
    says_nothing = (logits.argmax(axis=1) == logits.shape[1] - 1) & (logits[:, -1] > 0)
    is_certain = bool(says_nothing.mean() >= _NEARLY_ALL) and not is_unit_scale(logits) and not is_rf_detr

    def decode(outputs: Outputs, placement: Placement, reporting: Reporting) -> Prediction:
        return _report_queries(outputs[pair.boxes], softmax(outputs[pair.scores])[:, :-1], placement, reporting)

    return Reading(decode, logits.shape[1] - 1, is_certain)


def _match_rtdetr(trial: Trial) -> Reading | None:
    return _match_table(trial) or _match_pair(trial) or _match_finished(trial)


def _match_table(trial: Trial) -> Reading | None:
    """Ultralytics' export: a box, then a score for each class, or else the best score and its class."""
    rows = only_table(trial)
    if rows is None or len(rows) == 0 or rows.shape[1] < 5 or not is_unit_scale(rows[:, :4]):
        return None
    if ends_in_score_and_class(rows):
        return Reading(_decode_table, classes=None)
    if not is_unit_scale(rows) or not rows.any():  # Only a YOLO with suppression in its graph gives rows of zeros.
        return None
    is_certain = len(rows) == _RTDETR_QUERIES and not any(is_grid(count, trial.size) for count in rows.shape)
    return Reading(_decode_table, rows.shape[1] - 4, is_certain)


def _decode_table(outputs: Outputs, placement: Placement, reporting: Reporting) -> Prediction:
    rows = outputs[0]
    if ends_in_score_and_class(rows):
        return report_arrays(
            _in_pixels(rows[:, :4], placement), rows[:, 4], rows[:, 5].astype(np.intp), placement, reporting
        )
    return _report_queries(rows[:, :4], rows[:, 4:], placement, reporting)


def _match_pair(trial: Trial) -> Reading | None:
    pair = find_pair(trial)
    # RF-DETR's boxes are not the outputs of a sigmoid, and may overhang the picture.
    is_rf_detr = pair is not None and trial.output_names[:2] == RF_DETR_OUTPUTS and trial.outputs[0].shape[1] == 4
    pair = OutputPair(scores=1, boxes=0) if is_rf_detr else pair
    if pair is None or not (is_normalised if is_rf_detr else is_unit_scale)(trial.outputs[pair.boxes]):
        return None
    logits = trial.outputs[pair.scores]
    denies_every_class = bool((logits.max(axis=1) < 0).mean() >= _NEARLY_ALL)
    are_scores = is_unit_scale(logits)

    def decode(outputs: Outputs, placement: Placement, reporting: Reporting) -> Prediction:
        scores = outputs[pair.scores] if are_scores else sigmoid(outputs[pair.scores])
        return _report_queries(outputs[pair.boxes], scores, placement, reporting)

    return Reading(decode, logits.shape[1], is_certain=is_rf_detr or denies_every_class)


def _match_finished(trial: Trial) -> Reading | None:
    """The authors' export, which scales its boxes to the size that it is told."""
    if sorted(trial.output_names) != sorted(_FINISHED_OUTPUTS):
        return None
    order = [trial.output_names.index(name) for name in _FINISHED_OUTPUTS]
    classes, boxes, scores = (trial.outputs[at] for at in order)
    if boxes.shape != (*scores.shape, 4) or classes.shape != scores.shape:
        return None
    if not are_whole(classes) or not is_unit_scale(scores):
        return None

    def decode(outputs: Outputs, placement: Placement, reporting: Reporting) -> Prediction:
        classes, boxes, scores = (outputs[at] for at in order)
        boxes = boxes.reshape(-1, 4)
        in_pixels = boxes * pixels_per_unit(boxes, placement)
        return report_arrays(in_pixels, scores.ravel(), classes.ravel().astype(np.intp), placement, reporting)

    return Reading(decode, classes=None, is_certain=SIZES_INPUT in trial.input_names)


def _report_queries(boxes: Floats, scores: Floats, placement: Placement, reporting: Reporting) -> Prediction:
    return report_arrays(_in_pixels(boxes, placement), scores.max(axis=1), scores.argmax(axis=1), placement, reporting)


def _in_pixels(boxes: Floats, placement: Placement) -> Floats:
    return corners(boxes[:, :2], boxes[:, 2:]) * np.array(placement.input * 2, np.float32)


DETR = Decoder(
    "logits of [N,queries,classes+1] and boxes of [N,queries,4] on a 0-1 scale",
    Preprocessing(size=320, fit="short_side"),
    _match_detr,
)
RTDETR = Decoder(
    "[N,queries,4+classes], or logits and boxes on a 0-1 scale, or outputs called labels, boxes and scores",
    Preprocessing(size=640, mean=(0, 0, 0), std=(255, 255, 255)),
    _match_rtdetr,
)
