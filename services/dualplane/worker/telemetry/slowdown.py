"""Notices within seconds that a worker's devices have slowed down, which each model's own average is slow to. Pure."""

import math

_TIME_CONSTANT_S = 1.5
_MOST_WEIGHT = 0.15
_MOST_RATIO = 2.0
"""Both so that one batch which was held up counts for little."""


class SlowdownMeter:
    """How many times longer batches have just taken than their models usually do."""

    def __init__(self) -> None:
        self.ratio = 1.0
        self._noted_s = -math.inf

    def note(self, taken_s: float, usual_s: float, now_s: float) -> None:
        weight, self._noted_s = min((now_s - self._noted_s) / _TIME_CONSTANT_S, _MOST_WEIGHT), now_s
        if usual_s:
            self.ratio += weight * (min(taken_s / usual_s, _MOST_RATIO * self.ratio) - self.ratio)
