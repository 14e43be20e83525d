"""Makes a frame ready for the broker: gates it on motion, shrinks it and encodes it. Pure."""

import dataclasses

import cv2
import numpy as np
from numpy.typing import NDArray

from dualplane.media.errors import BadFrame
from dualplane.media.frames.encoded import EncodedFrame, encode_within_limit
from dualplane.media.images.codec import Pixels, decode_image, shrink
from dualplane.schemas.limits import MAX_FRAME_BYTES
from dualplane.schemas.records.bookmarks import GateTimes
from dualplane.schemas.site.cameras import MotionOptions

Thumbnail = NDArray[np.int16]

_THUMBNAIL_SIDE = 160
_HOLD_S = 1.0  # Trackers and zones need to see an object at rest, or gone, for a few frames.
_HOLD_FRAMES = 3
_LIGHTING_STEP = 12
_NOISE_FACTOR = 7.5  # Of the median difference: five standard deviations.
_NEIGHBOURHOOD = (21, 21)
_MOST_NOISE = 60.0  # Beyond this it is the whole picture that moves.


def thumbnail(pixels: Pixels, side: int = _THUMBNAIL_SIDE) -> Thumbnail:
    """Averaged, which removes most of a sensor's noise."""
    return np.asarray(cv2.blur(shrink(pixels, side), (3, 3)), np.int16)


class MotionGate:
    """Holds back frames in which nothing moves.

    It compares with the last frame that had motion or was rechecked, so that a slow creep adds up.
    """

    def __init__(self, options: MotionOptions) -> None:
        self._recheck_s = options.recheck
        insensitivity = 1 - 2 * options.sensitivity
        self._least_contrast = 12 * 2.5**insensitivity
        self._least_share = 0.001 * 10**insensitivity
        self._reference: Thumbnail | None = None
        self.times = GateTimes(moved_s=0, passed_s=0, frames_since_motion=0)
        """To resume a gate, show it the frame to compare with, and then set this."""
        self.reference_s: float | None = None
        """When the frame that it compares with was seen."""

    def passes(self, pixels: Pixels, now_s: float) -> bool:
        small, reference, passes = thumbnail(pixels), self._reference, True
        moved_s, passed_s, frames = self.times.moved_s, self.times.passed_s, self.times.frames_since_motion + 1
        if reference is None or reference.shape != small.shape or self._moved(small - reference):
            self._reference, self.reference_s, moved_s, frames = small, now_s, now_s, 0
        # The model may see more, or less, in a new light.
        elif now_s - passed_s >= self._recheck_s or abs((small - reference).mean()) > _LIGHTING_STEP:
            self._reference, self.reference_s = small, now_s
        else:
            passes = now_s - moved_s <= _HOLD_S or frames <= _HOLD_FRAMES
        self.times = GateTimes(moved_s=moved_s, passed_s=now_s if passes else passed_s, frames_since_motion=frames)
        return passes

    def _moved(self, difference: Thumbnail) -> bool:
        # Light changes a whole neighbourhood alike, and an object has edges.
        change = difference.astype(np.float32)
        change = np.abs(change - cv2.blur(change, _NEIGHBOURHOOD))
        noise = min(_NOISE_FACTOR * float(np.median(change[::4, ::4])), _MOST_NOISE)
        changed = change > max(self._least_contrast, noise)
        return bool((changed[..., 0] | changed[..., 1] | changed[..., 2]).mean() > self._least_share)


class FrameEncoder:
    """Applies one source's `max_side` and motion gate to its frames."""

    def __init__(self, max_side: int | None, motion: MotionOptions | None) -> None:
        self.max_side = max_side
        self.motion = motion
        self.gate = MotionGate(motion) if motion else None

    def encode(self, pixels: Pixels, offset_s: float, encoded: bytes | None = None) -> EncodedFrame:
        """The camera's own encoding is kept where it will do, which saves time and quality."""
        pixels = np.ascontiguousarray(pixels)
        size = pixels.shape[1], pixels.shape[0]
        if self.gate and not self.gate.passes(pixels, offset_s):
            return EncodedFrame(b"", offset_s, size=size, still=True)
        if self.max_side and max(size) > self.max_side:
            pixels, encoded = shrink(pixels, self.max_side), None
        if encoded is None or len(encoded) > MAX_FRAME_BYTES:
            encoded = encode_within_limit(pixels)
        return EncodedFrame(encoded, offset_s, size=size)

    def reencode(self, frame: EncodedFrame) -> EncodedFrame:
        try:
            pixels = decode_image(frame.image)
        except BadFrame:
            return frame  # The worker says what is wrong with it.
        return dataclasses.replace(self.encode(pixels, frame.offset_s, frame.image), name=frame.name)
