"""Which frames to keep: a video's by their timestamps, and a live camera's by when they arrive. Pure."""

import math

IMAGES_FPS = 5.0
"""The rate of a folder of images, or of a camera's snapshots, unless one is given."""

# Containers round timestamps to a millisecond, which must not push a frame into the previous slot.
_ROUNDING_S = 0.001


class TimestampNormalizer:
    """Turns timestamps, even missing or restarting ones, into offsets that start at 0 and always rise."""

    def __init__(self, frame_s: float) -> None:
        self._frame_s = frame_s
        self._offset_s = -frame_s
        self._origin_s: float | None = None

    def offset_s(self, timestamp_s: float | None) -> float:
        expected_s = self._offset_s + self._frame_s
        if timestamp_s is None:
            self._offset_s = expected_s
        elif self._origin_s is None or timestamp_s - self._origin_s <= self._offset_s:
            self._origin_s, self._offset_s = timestamp_s - expected_s, expected_s
        else:
            self._offset_s = timestamp_s - self._origin_s
        return self._offset_s


class TimestampSampler:
    """Keeps the first frame of each slot of 1/fps seconds, or every frame if `fps` is None."""

    def __init__(self, fps: float | None) -> None:
        self._fps = fps
        self._last_slot = -1

    def keeps(self, offset_s: float) -> bool:
        if self._fps is None:
            return True
        previous, self._last_slot = self._last_slot, math.floor((offset_s + _ROUNDING_S) * self._fps)
        return self._last_slot > previous


class ArrivalSampler:
    """Keeps `fps` frames a second by arrival, so that timestamps that reset, jump or are out of order cost none.

    Unused time is saved up for a second, so that frames that arrive in a bunch are kept too.
    """

    def __init__(self, fps: float | None) -> None:
        self._fps = fps
        self._credit = 1.5
        self._last_s: float | None = None

    def keeps(self, now_s: float) -> bool:
        if self._fps is None:
            return True
        if self._last_s is not None:
            self._credit = min(self._credit + (now_s - self._last_s) * self._fps, max(2.0, self._fps))
        self._last_s = now_s
        if self._credit < 1:
            return False
        self._credit -= 1
        return True
