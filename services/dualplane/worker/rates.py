"""A counter's recent rate. Pure."""

import math

_TIME_CONSTANT_S = 2.0


class RateMeter:
    def __init__(self) -> None:
        self._last: tuple[int, float] | None = None
        self._rate = 0.0

    def read(self, total: int, now_s: float) -> float:
        if self._last is None:
            self._last = (total, now_s)
        elif (elapsed_s := now_s - self._last[1]) > 0:
            weight = 1 - math.exp(-elapsed_s / _TIME_CONSTANT_S)
            self._rate += weight * ((total - self._last[0]) / elapsed_s - self._rate)
            self._last = (total, now_s)
        return round(self._rate, 2)
