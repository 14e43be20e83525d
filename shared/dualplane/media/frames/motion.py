"""Decides from thumbnails which frames are worth running. Pure."""

import functools
from enum import Enum, auto

import cv2
import numpy as np
from numpy.typing import NDArray

from dualplane.media.frames.pictures import Thumbnail
from dualplane.schemas.records.bookmarks import GateTimes
from dualplane.schemas.site.cameras import MotionOptions, Polygon

_HOLD_FRAMES = 3  # Trackers and zones need to see an object at rest, or gone, for a few frames.
_IN_PLACE_S = 0.99  # A second, less what a frame's time may be early by.
_LIGHTING_STEP = 12
_NOISE_FACTOR = 7.5  # Of the median difference: five standard deviations.
_NEIGHBOURHOOD = (21, 21)
_MOST_NOISE = 60.0  # Beyond this it is the whole picture that moves.
_MOST_UNEXPLAINED = 0.1  # Of what has changed, since all of a small or faint object is little.
_ONE_PIXEL_AROUND = np.ones((3, 3), np.uint8)
_FRACTION_BITS = 4


class _Change(Enum):
    NONE = auto()
    LIGHT = auto()
    IN_PLACE = auto()
    """No more than a shift by one pixel of the thumbnail explains, as when someone stands and sways."""
    MOTION = auto()


def least_contrast(options: MotionOptions) -> float:
    """By how many levels a pixel must change."""
    return float(12 * 2.5 ** (1 - 2 * options.sensitivity))


class MotionGate:
    """Holds back frames in which nothing moves, and most of those in which things move only in place.

    It compares with the last frame that had motion or was rechecked, so that a slow creep adds up.
    """

    def __init__(self, options: MotionOptions, masks: tuple[Polygon, ...] = ()) -> None:
        self._masks = masks
        self._light_weights: NDArray[np.float32] | None = None
        self._recheck_s = options.recheck
        insensitivity = 1 - 2 * options.sensitivity
        self._least_contrast = least_contrast(options)
        self._least_share = 0.001 * 10**insensitivity
        self._reference: Thumbnail | None = None
        self.times = GateTimes(moved_s=0, passed_s=0, frames_since_motion=0)
        """To resume a gate, show it the frame to compare with, and then set this."""
        self.reference_s: float | None = None
        """When the frame that it compares with was seen."""

    def passes(self, small: Thumbnail, now_s: float, *, has_moved: bool = False) -> bool:
        """`has_moved` tells of what is too small to show in a thumbnail."""
        change, times = _Change.MOTION if has_moved else self._change(small), self.times
        frames = 0 if change is _Change.MOTION else times.frames_since_motion + 1
        # Where a movement in place has ended is run twice, which a zone needs to confirm it.
        is_unsettled = change is _Change.IN_PLACE or times.moved_s >= times.passed_s
        wait_s = min(_IN_PLACE_S, self._recheck_s) if is_unsettled else self._recheck_s
        # The model may see more, or less, in a new light.
        if is_new := change in (_Change.MOTION, _Change.LIGHT) or now_s - times.passed_s >= wait_s:
            self._reference, self.reference_s = small, now_s
        passes = is_new or frames <= _HOLD_FRAMES
        self.times = GateTimes(
            moved_s=now_s if change in (_Change.MOTION, _Change.IN_PLACE) else times.moved_s,
            passed_s=now_s if passes else times.passed_s,
            frames_since_motion=frames,
        )
        return passes

    def differs(self, small: Thumbnail) -> bool:
        """Whether anything has changed. The gate stays as it is."""
        return self._change(small) is not _Change.NONE

    def is_resting(self, now_s: float) -> bool:
        """Nothing has moved of late, not even in place."""
        return self.times.frames_since_motion >= _HOLD_FRAMES and now_s - self.times.moved_s > _IN_PLACE_S

    def _change(self, small: Thumbnail) -> _Change:
        if (reference := self._reference) is None or reference.shape != small.shape:
            return _Change.MOTION
        if (visible := visible_pixels(self._masks, small.shape[:2])) is not None:
            # Into a copy, since freeze detection needs the whole thumbnail.
            small = np.asarray(cv2.copyTo(small, visible.view(np.uint8), reference.copy()), np.int16)
        difference = small - reference
        light = self._light(difference, visible)
        change = cv2.absdiff(difference, light)
        if change.max() > self._least_contrast:
            sample = change[::4, ::4] if visible is None else change.reshape(-1, 3)[np.flatnonzero(visible)[::13]]
            noise = min(_NOISE_FACTOR * float(np.median(sample)), _MOST_NOISE)
            contrast = int(max(self._least_contrast, noise))
            least = self._least_share * small[..., 0].size
            if (changed := _count_pixels(change > contrast)) > least:
                relit = np.asarray(small - light, np.int16)
                unexplained = _count_pixels(_is_new(relit, reference, contrast) | _is_new(reference, relit, contrast))
                return _Change.MOTION if unexplained > min(least, _MOST_UNEXPLAINED * changed) else _Change.IN_PLACE
        step = sum(cv2.mean(difference, None if visible is None else visible.view(np.uint8))) / 3
        return _Change.LIGHT if abs(step) > _LIGHTING_STEP else _Change.NONE

    def _light(self, difference: Thumbnail, visible: NDArray[np.bool_] | None) -> np.ndarray:
        """Light changes a whole neighbourhood alike, and an object has edges."""
        if visible is None:
            return cv2.blur(difference, _NEIGHBOURHOOD)
        if self._light_weights is None or self._light_weights.shape != difference.shape:
            self._light_weights = _light_weights(visible)
        mean = cv2.boxFilter(difference, cv2.CV_32F, _NEIGHBOURHOOD)
        return cv2.multiply(mean, self._light_weights, dtype=cv2.CV_16S)


@functools.lru_cache(maxsize=256)
def visible_pixels(masks: tuple[Polygon, ...], shape: tuple[int, int]) -> NDArray[np.bool_] | None:
    """Which pixels of a thumbnail of this height and width show nothing of what the masks hide.

    None stands for all. That is also the answer if none would be left, since a blind gate would miss everything.
    """
    if not masks:
        return None
    hidden = np.zeros(shape, np.uint8)
    for mask in masks:  # One by one, or those that overlap would cancel out.
        corners = (np.array(mask) * shape[::-1] - 0.5) * 2**_FRACTION_BITS
        cv2.fillPoly(hidden, [corners.round().astype(np.int32)], (1,), shift=_FRACTION_BITS)
    visible = np.asarray(cv2.dilate(hidden, _ONE_PIXEL_AROUND) == 0)  # A thumbnail is blurred by that much.
    return visible if visible.any() else None


def _light_weights(visible: NDArray[np.bool_]) -> NDArray[np.float32]:
    """They make a neighbourhood's mean that of its visible pixels, or a change of light would give a mask an edge."""
    seen = cv2.blur(visible.astype(np.float32), _NEIGHBOURHOOD)
    return np.dstack([np.divide(1, seen, out=np.zeros(seen.shape, np.float32), where=visible)] * 3)


def _is_new(small: Thumbnail, other: Thumbnail, contrast: int) -> np.ndarray:
    """Where it is unlike all that the other has within one pixel."""
    above, below = small - cv2.dilate(other, _ONE_PIXEL_AROUND), cv2.erode(other, _ONE_PIXEL_AROUND) - small
    return np.asarray(np.maximum(above, below) > contrast)


def _count_pixels(channels: np.ndarray) -> int:
    return int(np.count_nonzero(channels[..., 0] | channels[..., 1] | channels[..., 2]))
