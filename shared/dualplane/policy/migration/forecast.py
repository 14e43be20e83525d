"""What the workers are about to carry, and may have to: from the streams' rates, the queueing delays, and trends."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from dualplane.policy.migration.history import MOMENTS, Floats, RateHistory
from dualplane.policy.placement.loads import Demand, WorkerLoad
from dualplane.policy.placement.pool import Pool

SCENARIOS = 2 + MOMENTS
SOON = 0
"""The first scenario. In the next every stream sends all that it declares, and the rest are the busiest moments."""

_RATE_LEAD_S = 3.0
_TREND_S = 1.0


@dataclass(frozen=True)
class Forecast:
    """With none of its fields, it says that everything stays as it is."""

    fps: Mapping[str, Floats] = field(default_factory=dict)
    """For live streams, by scenario. Any other takes what room there is, so its past says nothing."""
    corrections: Mapping[str, Floats] = field(default_factory=dict)
    """By worker: how many times fuller its devices and its link are than they seem."""

    def fps_of(self, stream: str, demand: Demand) -> Floats:
        return self.fps[stream] if stream in self.fps else np.full(SCENARIOS, demand.measured_fps)


class Forecaster:
    """Follows a pool from one reading to the next."""

    def __init__(self) -> None:
        self._history = RateHistory()
        self._smoothed_fps: dict[str, float] = {}
        self._read_s = -math.inf

    def forecast(self, pool: Pool, now_s: float) -> Forecast:
        live = {name: demand for name, (_, demand) in pool.placed.items() if demand.deadline_s < math.inf}
        self._history.note({name: demand.measured_fps for name, demand in live.items()}, now_s)
        weight, self._read_s = 1 - math.exp((self._read_s - now_s) / _TREND_S), now_s
        rates, smoothed = np.empty((len(live), SCENARIOS)), dict[str, float]()
        for row, (name, demand) in zip(rates, live.items(), strict=True):
            fps, before = demand.measured_fps, self._smoothed_fps.get(name, demand.measured_fps)
            smoothed[name] = before + weight * (fps - before)
            past = self._history.of(name)
            row[SOON] = fps + max(fps - smoothed[name], 0.0) * _RATE_LEAD_S / _TREND_S
            row[1], row[2:] = demand.expected_fps, fps if past is None else past
        self._smoothed_fps = smoothed
        return Forecast(dict(zip(live, np.minimum(rates, rates[:, 1:2]), strict=True)))
