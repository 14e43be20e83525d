"""Tells a frozen camera from a still scene. Pure."""

import math

import cv2
import numpy as np

from dualplane.media.frames.pictures import Picture, Thumbnail

FROZEN_S = 5.0
_AVERAGED = (7, 7)
_VISIBLE_CHANGE = 6
_NEW_KEYS_TO_RECOVER = 4  # An encoder's rate control changes a frozen picture's keyframes now and then.


class FreezeDetector:
    """Finds a camera that repeats one picture. A working sensor's noise makes each keyframe differ, if only by a bit.

    The frames between prove nothing: an encoder repeats a still scene exactly, and refines a frozen one.
    """

    def __init__(self, *, frozen: bool = False) -> None:
        self._first_since_s = -math.inf if frozen else None
        self._changed_s = self._stamped_s = math.inf
        self._reference: Thumbnail | None = None
        self._key: int | None = None
        self._key_repeated = frozen
        self._new_keys = 0
        self._only_keys = True
        self._stamp: int | None = None

    def check(self, picture: Picture, now_s: float, *, is_key: bool, stamp: int | None) -> str | None:
        """Why the camera is frozen, if it is."""
        small = np.asarray(cv2.blur(picture.thumbnail, _AVERAGED), np.int16)
        if self._reference is None:
            self._reference = small
            self._changed_s = self._stamped_s = self._first_since_s or now_s
        elif stamp is None or stamp != self._stamp:
            self._stamped_s = now_s
        changed = small.shape != self._reference.shape or np.abs(small - self._reference).max() > _VISIBLE_CHANGE
        self._only_keys = self._only_keys and is_key
        if is_key:
            self._check_key(picture.checksum())
        # MJPEG and snapshots may repeat a picture for a while, so there only the time since a new one counts.
        if changed or (self._only_keys and self._new_keys):
            self._reference, self._changed_s, self._key_repeated = small, now_s, False
        self._stamp = stamp
        if self._key_repeated and now_s - self._changed_s >= FROZEN_S:
            return "the camera sends the same picture again and again; restart the camera"
        if stamp is not None and now_s - self._stamped_s >= FROZEN_S:
            return "the camera's timestamps stand still; restart the camera"
        return None

    def _check_key(self, key: int) -> None:
        self._new_keys = 0 if self._key in (None, key) else self._new_keys + 1
        self._key_repeated = key == self._key or (self._key_repeated and self._new_keys < _NEW_KEYS_TO_RECOVER)
        self._key = key
