"""Outlines of masks and of rotated boxes. An outline is a row of x and y for each corner."""

import math
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from dualplane.schemas.wire.results import MAX_OUTLINE_POINTS
from dualplane.vision.preprocessing import Floats, Placement

_MAX_PARTS = 4
_MIN_PART_SHARE = 0.05
"""Of the largest part's area. Smaller ones are specks."""
_LEAST_TOLERANCE_PX = 0.7
_MOST_UNITED_PX = 512
_UNIT_SQUARE = np.array([(-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)], np.float32)
_NO_OUTLINE = np.empty((0, 2), np.float32)


def mask_outline(weights: Floats, prototypes: Floats, box: Floats, placement: Placement) -> Floats:
    """The mask is where the weighted sum of the prototypes is above 0. Only its box is computed."""
    stride = placement.input[0] // prototypes.shape[2]
    start, end = _frame_in_input(placement)
    x1, y1, x2, y2 = (math.ceil(edge - 0.5) for edge in box.reshape(2, 2).clip(start, end).ravel().tolist())
    if x2 <= x1 or y2 <= y1:
        return _NO_OUTLINE
    # With a cell to spare all round, so that the edges are interpolated as in the whole mask.
    left, top = max(x1 // stride - 1, 0), max(y1 // stride - 1, 0)
    coarse = np.einsum("c,chw->hw", weights, prototypes[:, top : y2 // stride + 2, left : x2 // stride + 2])
    fine = cv2.resize(coarse, None, fx=stride, fy=stride, interpolation=cv2.INTER_LINEAR)
    mask = fine[y1 - top * stride : y2 - top * stride, x1 - left * stride : x2 - left * stride] > 0
    return _traced(mask.view(np.uint8)) + np.array([x1 + 0.5, y1 + 0.5], np.float32)


def united(outlines: Sequence[Floats]) -> Floats:
    """One outline round all that these cover."""
    corners = np.concatenate(outlines)
    start = corners.min(axis=0)
    extent = corners.max(axis=0) - start
    scale = min(_MOST_UNITED_PX / max(float(extent.max()), 1.0), 1.0)
    mask = np.zeros(np.ceil(extent[::-1] * scale).astype(int) + 1, np.uint8)
    for outline in outlines:  # One by one, or those that overlap would cancel out.
        cv2.fillPoly(mask, [((outline - start) * scale).round().astype(np.int32)], (1,))
    return np.asarray(np.minimum(_traced(mask) / scale, extent) + start, np.float32)


def _traced(mask: Any) -> Floats:
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    parts = sorted(contours, key=cv2.contourArea, reverse=True)[:_MAX_PARTS]
    parts = [each for each in parts if cv2.contourArea(each) > _MIN_PART_SHARE * cv2.contourArea(parts[0])]
    tolerance_px = _LEAST_TOLERANCE_PX
    while parts:
        outline, *others = (cv2.approxPolyDP(each, tolerance_px, closed=True).reshape(-1, 2) for each in parts)
        if len(outline) + sum(len(each) + 2 for each in others) <= MAX_OUTLINE_POINTS:
            for other in others:
                outline = _joined(outline, other)
            return np.array(outline, np.float32) if len(outline) >= 3 else _NO_OUTLINE
        tolerance_px *= 1.5
    return _NO_OUTLINE


def _joined(first: Any, second: Any) -> Any:
    """Goes over at the nearest corners, round the second part, and back along the same line, which adds no area."""
    distances = np.square(first[:, None] - second).sum(axis=2)
    here, there = divmod(int(distances.argmin()), len(second))
    return np.concatenate([first[: here + 1], second[there:], second[: there + 1], first[here:]])


def rotated_corners(boxes: Floats) -> Floats:
    """From rows of centre, size and angle in radians, clockwise on the screen, to four corners for each."""
    across, down = (_UNIT_SQUARE * boxes[:, None, 2:4]).transpose(2, 0, 1)
    cos, sin = np.cos(boxes[:, 4:]), np.sin(boxes[:, 4:])
    turned: Floats = np.stack([across * cos - down * sin, across * sin + down * cos], axis=2)
    return turned + boxes[:, None, :2]


def within_frame(corners: Floats, placement: Placement) -> Floats:
    """The part of a rotated box that the frame shows. Clipping each corner by itself would bend its sides."""
    start, end = _frame_in_input(placement)
    if ((corners >= start) & (corners <= end)).all():
        return corners
    frame = np.where(_UNIT_SQUARE < 0, start, end)
    area, shared = cv2.intersectConvexConvex(corners, frame)
    return shared.reshape(-1, 2).astype(np.float32) if area > 0 else _NO_OUTLINE


def rotated_overlaps(boxes: Floats, others: Floats) -> Floats:
    """As `overlaps`, for rotated boxes: the ProbIoU of Llerena et al. (2021), with which such models are trained.

    It takes each box for a Gaussian, and is one less the Hellinger distance of the two.
    """
    (xx, yy, xy, spread), (other_xx, other_yy, other_xy, other_spread) = _covariance(boxes), _covariance(others)
    xx, yy, xy = (xx + other_xx) / 2, (yy + other_yy) / 2, (xy + other_xy) / 2
    dx, dy = boxes[..., 0] - others[:, 0], boxes[..., 1] - others[:, 1]
    determinant = np.maximum(xx * yy - xy**2, 1e-9)
    distance = (yy * dx**2 - 2 * xy * dx * dy + xx * dy**2) / (8 * determinant)
    likeness = np.exp(-distance) * np.sqrt(spread * other_spread / determinant)
    ratios: Floats = 1 - np.sqrt(np.maximum(1 - likeness, 0))
    return ratios


def _covariance(boxes: Floats) -> tuple[Any, Any, Any, Any]:
    """Its three entries, and the root of its determinant."""
    width, height, angle = (boxes[..., column].astype(np.float64) for column in (2, 3, 4))
    along, across, cos, sin = width**2 / 12, height**2 / 12, np.cos(angle), np.sin(angle)
    xx, yy = along * cos**2 + across * sin**2, along * sin**2 + across * cos**2
    return xx, yy, (along - across) * cos * sin, np.sqrt(along * across)


def _frame_in_input(placement: Placement) -> tuple[Floats, Floats]:
    """The top left and the bottom right of what is not padding."""
    edges = (np.array([(0, 0), placement.frame]) - placement.offset) / placement.scale
    start, end = edges.clip(0, placement.input).astype(np.float32)
    return start, end
