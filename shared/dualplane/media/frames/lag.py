"""Tells when a reader is too slow for its camera. Frames are stamped as they are read, so nothing else shows it."""

import math
from collections.abc import Callable

MAX_LAG_S = 2.0
_CHECKS = 3


class LagDetector:
    """Compares the packets' timestamps with the clock. Pure."""

    def __init__(self) -> None:
        self._offset_s = self._least_offset_s = math.inf
        self._late_checks = 0

    def note_packet(self, stamp_s: float, now_s: float) -> None:
        self._offset_s = now_s - stamp_s
        self._least_offset_s = min(self._least_offset_s, self._offset_s)

    def is_behind(self, has_unread_data: Callable[[], bool]) -> bool:
        """Call it about once a second. With nothing left to read, a lag only means that the camera's clock is off."""
        is_late = self._offset_s > self._least_offset_s + MAX_LAG_S
        if is_late and not has_unread_data():
            self._least_offset_s, is_late = self._offset_s, False
        self._late_checks = self._late_checks + 1 if is_late else 0
        return self._late_checks >= _CHECKS
