"""A counter's recent rate."""

import math

_TIME_CONSTANT_S = 2.0


class RateMeter:
    """An exponentially weighted moving average of how fast a counter rises."""

    def __init__(self, total: float, now_s: float, rate: float = 0.0) -> None:
        """`rate` is where it starts, as the stream's last owner measured it."""
        self.rate = rate
        self._total = total
        self._read_s = now_s

    def update(self, total: float, now_s: float) -> None:
        if (elapsed_s := now_s - self._read_s) > 0:
            weight = 1 - math.exp(-elapsed_s / _TIME_CONSTANT_S)
            self.rate += weight * ((total - self._total) / elapsed_s - self.rate)
            self._total, self._read_s = total, now_s
