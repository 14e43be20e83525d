import numpy as np

from dualplane.vision.decoders.base import Reporting
from dualplane.vision.decoders.boxes import report, suppress
from dualplane.vision.preprocessing import Placement

REPORTING = Reporting(("a",), threshold=0.1, top_k=1)


def test_suppression_drops_overlaps_within_a_class_only():
    boxes = np.array([[0, 0, 10, 10], [1, 0, 11, 10], [1, 0, 11, 10], [5, 0, 15, 10]], np.float32)
    scores = np.array([0.6, 0.9, 0.8, 0.7], np.float32)
    assert suppress(boxes, scores, np.array([0, 0, 1, 0]), 0.45).tolist() == [1, 2, 3]


def test_in_a_long_row_of_boxes_only_the_survivors_suppress():
    boxes = np.array([[3 * n, 0, 3 * n + 10, 10] for n in range(701)], np.float32)
    boxes[0] -= 100  # So that a survivor ends each group that is compared at once.
    scores = np.linspace(0.9, 0.1, len(boxes), dtype=np.float32)
    assert suppress(boxes, scores, np.zeros(len(boxes), np.intp), 0.45).tolist() == [0, *range(1, 598, 2)]


def test_boxes_are_rounded_and_those_in_the_padding_dropped():
    boxes = np.array([[-3, 1.26, 5.01, 99], [0, 30, 10, 40]], np.float32)
    placement = Placement(frame=(100, 50), input=(50, 50), scale=(2, 2))
    found = report(boxes, np.array([0.123456, 0.9], np.float32), np.array([0, 0]), placement, REPORTING).detections
    assert isinstance(found, list)  # A plug-in may change it.
    assert [(each.score, each.box) for each in found] == [(0.1235, (0, 2.5, 10, 50))]
