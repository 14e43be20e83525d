"""What the workers are about to carry, and may have to: from the streams' rates, the queueing delays, and trends."""

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import numpy as np

from dualplane.policy.migration.history import MOMENTS, Floats, RateHistory
from dualplane.policy.placement.loads import Demand, WorkerLoad
from dualplane.policy.placement.pool import Pool

SCENARIOS = 2 + MOMENTS
SOON = 0
"""The first scenario. In the next every stream sends all that it declares, and the rest are the busiest moments."""

_DECLARED = 1
_TREND_S = 1.0
_RATE_LEAD_S = 3.0
_ONE_FRAME_FPS = 0.6
"""What one frame adds to a measured rate, at most."""
_SLOWDOWN_NOISE = 0.05
_DELAY_LEAD_S = 2.0
_LONG_DELAYS = (0.5, 0.25)
"""As shares of the deadline. It is less for the link, since a handover has to cross that several times."""
_LEAST_GROWTH = 0.02
_DRAIN_S = 3.0
_SETTLE_S = 2.0
LEAST_BLAMED = 0.3
"""With less load than this, a delay has some other cause, such as a stall or the producers' own link."""


@dataclass(frozen=True)
class Forecast:
    """With none of its fields, it says that everything stays as it is."""

    fps: Mapping[str, Floats] = field(default_factory=dict)
    """For live streams, by scenario. Any other takes what room there is, so its past says nothing."""
    corrections: Mapping[str, Floats] = field(default_factory=dict)
    """By worker: how many times fuller its devices and its link are than they seem."""

    def fps_of(self, stream: str, demand: Demand) -> Floats:
        return self.fps[stream] if stream in self.fps else np.full(SCENARIOS, demand.measured_fps)


class _Trends:
    """How fast figures are rising: a moving average trails a steady rise by its own time constant."""

    def __init__(self) -> None:
        self._averages: dict[Hashable, float] = {}
        self._before: dict[Hashable, float] = {}
        self._read_s = -math.inf
        self._elapsed_s = math.inf

    def advance(self, now_s: float) -> None:
        """Forgets the figures that were not asked about since the last time."""
        self._elapsed_s, self._read_s = now_s - self._read_s, now_s
        self._before, self._averages = self._averages, {}

    def rise_per_s(self, key: Hashable, value: float) -> float:
        lag = (value - self._before.get(key, value)) / (1 + self._elapsed_s / _TREND_S)
        self._averages[key] = value - lag
        return max(lag, 0.0) / _TREND_S


class Forecaster:
    """Follows a pool from one reading to the next."""

    def __init__(self) -> None:
        self._history = RateHistory()
        self._trends = _Trends()
        self._shown: dict[tuple[str, int], tuple[float, float]] = {}
        """By worker and resource: the correction that a delay has lately called for, and when."""

    def forecast(self, pool: Pool, now_s: float) -> Forecast:
        live, deadlines_s = dict[str, Demand](), defaultdict[str, list[float]](list)
        for stream, (worker, demand) in pool.placed.items():
            if demand.deadline_s < math.inf:
                live[stream] = demand
                deadlines_s[worker].append(demand.deadline_s)
        self._trends.advance(now_s)
        self._shown = {key: each for key, each in self._shown.items() if now_s - each[1] < _SETTLE_S}
        self._history.note({stream: demand.measured_fps for stream, demand in live.items()}, now_s)
        corrections = {
            worker: self._corrections(pool.workers[worker], statistics.median_low(each), now_s)
            for worker, each in deadlines_s.items()
        }
        return Forecast(self._fps(live), corrections)

    def _fps(self, live: Mapping[str, Demand]) -> dict[str, Floats]:
        rates, limits = np.empty((len(live), SCENARIOS)), np.full((len(live), 1), math.inf)
        for row, (stream, demand) in enumerate(live.items()):
            fps, past = demand.measured_fps, self._history.of(stream)
            rise = self._trends.rise_per_s(stream, fps)
            # One frame is no trend, and no sign that a stream sends more than it declared.
            rates[row, SOON] = fps + _RATE_LEAD_S * rise if fps > _ONE_FRAME_FPS else fps
            rates[row, _DECLARED] = demand.expected_fps
            rates[row, -MOMENTS:] = fps if past is None else past
            if demand.reserved_fps and fps < demand.reserved_fps + _ONE_FRAME_FPS:
                limits[row] = demand.reserved_fps
        return dict(zip(live, np.minimum(rates, limits), strict=True))

    def _corrections(self, worker: WorkerLoad, deadline_s: float, now_s: float) -> Floats:
        """A delay that grows by g seconds a second means a utilisation of 1 + g, whatever the speeds were taken for."""
        heartbeat = worker.member.heartbeat
        noise = min(max(heartbeat.slowdown - 1, -_SLOWDOWN_NOISE), _SLOWDOWN_NOISE)
        corrections = np.array([heartbeat.slowdown - noise, 1.0])
        for resource, seeming in enumerate((worker.measured, worker.link)):
            key, delay_s = (worker.name, resource), heartbeat.waits_s[resource]
            growth = self._trends.rise_per_s(key, delay_s)
            # One that has stopped growing may be only a backlog, and by then the speeds have been measured anew.
            is_growing = growth > _LEAST_GROWTH or key in self._shown
            is_long = delay_s + _DELAY_LEAD_S * growth > _LONG_DELAYS[resource] * deadline_s
            if is_growing and is_long and seeming >= LEAST_BLAMED:
                shown = (1 + growth + delay_s / _DRAIN_S) / seeming
                # The delay lags behind the moves that it sets off, which would else seem to make things worse.
                most, _ = self._shown.setdefault(key, (shown, now_s))
                corrections[resource] = max(corrections[resource], min(shown, most))
        return corrections
