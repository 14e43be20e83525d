"""Keeps the parts of a picture in which nothing moves exactly as they were, without the sensor's noise. Pure.

A worker need not run a tile whose pixels it has seen before. So each frame says by itself what has moved, and is a
whole picture all the same: none depends on another that may be shed, lost or run elsewhere.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np

from dualplane.media.frames.motion import least_contrast, visible_pixels
from dualplane.media.frames.pictures import Picture, Plane
from dualplane.media.images.codec import Pixels, Size
from dualplane.schemas.site.cameras import MotionOptions, Polygon

_SHRINK = 4
"""Pictures are compared at this fraction of their size, which averages noise away and leaves small objects."""
_CELL_PX = 32
_LEAST_SHARE = 0.04  # Of a cell: three of its pixels, as they are compared.
_NOISE_FACTOR, _MOST_NOISE = 4.0, 30.0  # Of the median difference.
_ONE_CELL_AROUND = np.ones((3, 3), np.uint8)


class SteadyPicture(NamedTuple):
    """A picture whose still parts are those of the one before."""

    picture: Picture
    has_moved: bool
    """Outside the masks."""


class StillBackground:
    """Compares each cell with what was last sent of it, so that a slow creep adds up. At `recheck`, all is renewed."""

    def __init__(self, options: MotionOptions, masks: tuple[Polygon, ...] = ()) -> None:
        self.renewed_s: float | None = None
        """When a picture was last taken whole. To resume, show it that one, and those that followed."""
        self._options = options
        self._masks = masks
        self._planes: list[Plane] = []
        self._small: Pixels = np.empty(0, np.uint8)

    def update(self, picture: Picture, size: Size, now_s: float, frozen: tuple[Polygon, ...] = ()) -> SteadyPicture:
        """The picture that is returned has this `size`, and holds until the next call.

        What moves in a mask is still renewed, unless that area is also `frozen`.
        """
        planes = picture.planes(size)
        small = picture.pixels((math.ceil(size[0] / _SHRINK), math.ceil(size[1] / _SHRINK)))
        is_alike = [each.shape for each in planes] == [each.shape for each in self._planes]
        changed = self._changed(small) if is_alike else np.ones(small.shape[:2], np.bool_)
        moved = _moved_cells(changed, size, frozen)
        has_moved = (moved if frozen == self._masks else _moved_cells(changed, size, self._masks)).any()
        if not is_alike or self.renewed_s is None or not 0 <= now_s - self.renewed_s < self._options.recheck:
            self._planes, self._small, self.renewed_s = [each.copy() for each in planes], small.copy(), now_s
        elif moved.any():
            for new, kept in zip([*planes, small], [*self._planes, self._small], strict=True):
                cv2.copyTo(new, cv2.resize(moved, kept.shape[1::-1], interpolation=cv2.INTER_NEAREST), kept)
        return SteadyPicture(picture.with_planes(self._planes), bool(has_moved))

    def _changed(self, small: Pixels) -> np.ndarray:
        red, green, blue = cv2.split(cv2.absdiff(small, self._small))
        change = cv2.max(cv2.max(red, green), blue)
        noise = min(_NOISE_FACTOR * float(np.median(change[::8, ::8])), _MOST_NOISE)
        return change > max(least_contrast(self._options), noise)


def _moved_cells(changed: np.ndarray, size: Size, masks: tuple[Polygon, ...]) -> Plane:
    """With their neighbours, since the rim of an object may be faint."""
    moved = np.asarray(cv2.dilate(_cells(changed, size), _ONE_CELL_AROUND), np.uint8)
    if (visible := visible_pixels(masks, changed.shape)) is None:
        return moved
    # What reaches out of a mask is taken whole, or it would be cut in two.
    _, regions = cv2.connectedComponents(moved)
    return np.isin(regions, regions[_cells(changed & visible, size) > 0]).astype(np.uint8)


def _cells(changed: np.ndarray, size: Size) -> Plane:
    grid = math.ceil(size[0] / _CELL_PX), math.ceil(size[1] / _CELL_PX)
    shares = cv2.resize(changed.astype(np.uint8) * np.uint8(255), grid, interpolation=cv2.INTER_AREA)
    return np.asarray(shares > 255 * _LEAST_SHARE, np.uint8)
