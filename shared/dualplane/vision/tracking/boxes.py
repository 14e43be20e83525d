"""Arithmetic on arrays of boxes."""

import numpy as np
from numpy.typing import NDArray

Doubles = NDArray[np.float64]
Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]

BORDER = 0.025
"""A box that comes within this share of the frame from its border is cut off by it. Detectors stop a little short."""

_MAX_COORDINATE = 1e6


def centred(corners: Doubles) -> Doubles:
    """Bounded, and at least a pixel wide and high, so that no variance is zero or infinite."""
    corners = np.minimum(np.maximum(corners, -_MAX_COORDINATE), _MAX_COORDINATE)
    first, second = corners[:, :2], corners[:, 2:]
    return np.concatenate([(first + second) / 2, np.maximum(np.abs(second - first), 1)], axis=1)


def corners_of(boxes: Doubles) -> Doubles:
    half = boxes[:, 2:] / 2
    return np.concatenate([boxes[:, :2] - half, boxes[:, :2] + half], axis=1)


def at_border(corners: Doubles, frame_size: Doubles) -> tuple[Flags, Flags]:
    """For each box and axis, whether the frame cuts off its low side, and its high side."""
    return corners[:, :2] <= frame_size * BORDER, corners[:, 2:] >= frame_size * (1 - BORDER)


def area(sizes: Doubles) -> Doubles:
    return sizes[:, 0] * sizes[:, 1]


def overlaps(ours: Doubles, theirs: Doubles) -> tuple[Doubles, Doubles]:
    """What each pair of boxes shares: of their union, and of the smaller one."""
    our_sizes, their_sizes = ours[:, 2:], theirs[:, 2:]
    sides = (our_sizes + their_sizes) / 2 - np.abs(ours[:, :2] - theirs[:, :2])
    shared = area(np.minimum(np.maximum(sides, 0), np.minimum(our_sizes, their_sizes)))
    our_area, their_area = area(our_sizes), area(their_sizes)
    return shared / (our_area + their_area - shared), shared / np.minimum(our_area, their_area)
