"""The moments at which streams were busiest, which show which of them wake together."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

MOMENTS = 10
HALF_LIFE_S = 14 * 24 * 3600.0
"""So a weekly peak is still most of its size when it comes again."""

_PERIOD_S = 4.0


class RateHistory:
    """Keeps every stream's rate at a few moments. The one to go is always that which another covers best.

    However the streams are placed, no worker had much more to do at a forgotten moment than at one that is kept.
    """

    def __init__(self) -> None:
        self._fps: dict[str, Floats] = {}
        self._noted_s = -math.inf

    def of(self, stream: str) -> Floats | None:
        return self._fps.get(stream)

    def note(self, fps: Mapping[str, float], now_s: float) -> None:
        """Streams that are left out are forgotten. A new one is taken to have always had its first rate."""
        if now_s - self._noted_s < _PERIOD_S or not fps:
            return
        fading, self._noted_s = 0.5 ** ((now_s - self._noted_s) / HALF_LIFE_S), now_s
        rates = np.repeat(np.fromiter(fps.values(), float)[:, None], MOMENTS + 1, axis=1)
        for row, stream in enumerate(fps):
            if stream in self._fps:
                rates[row, :MOMENTS] = fading * self._fps[stream]
        # By how many frames a second each moment exceeds each other.
        excess = np.maximum(rates[:, :, None] - rates[:, None, :], 0.0).sum(axis=0)
        np.fill_diagonal(excess, math.inf)
        self._fps = dict(zip(fps, np.delete(rates, excess.min(axis=1).argmin(), axis=1), strict=True))
