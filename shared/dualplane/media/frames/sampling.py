"""Which frames to keep: a video's by their timestamps, and a live camera's by when they arrive. Pure."""

import math

IMAGES_FPS = 5.0
"""The rate of a folder of images, or of a camera's snapshots, unless one is given."""

# Containers round timestamps to a millisecond, which must not push a frame into the previous slot.
_ROUNDING_S = 0.001
_MOST_RATE_ERROR = 0.01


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

    @property
    def due_s(self) -> float:
        """From when a frame will be kept again."""
        if self._fps is None or self._last_s is None:
            return -math.inf
        return self._last_s + (1 - self._credit) / self._fps

    def align(self, now_s: float, group_s: float, group_frames: int) -> None:
        """Makes a keyframe that has just come a sample, if keyframes are a whole number of samples apart.

        The frames after a group's last sample need no decoding, and this makes them as many as they can be.
        """
        samples = group_s * (self._fps or 0)
        if 0 < samples <= group_frames / 1.5 and abs(samples - round(samples)) <= _MOST_RATE_ERROR * samples:
            # Half a frame to spare, so that a little jitter does not move a sample to another frame.
            self._credit, self._last_s = 1 + samples / group_frames / 2, now_s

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
