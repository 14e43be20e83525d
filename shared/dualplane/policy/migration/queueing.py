"""How much waiting the workers' loads cause, in each scenario of a forecast, and how much a move would save.

A worker is two queues, its slots and its link. At the utilisation u, a queue with steady service holds u^2 / 2(1 - u)
waiting frames, which by Little's law is the delay that it causes each second.

A load is an array of utilisations, by resource and then by scenario. Axes before those are for alternatives.
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from dualplane.policy.migration.forecast import SCENARIOS, SOON, Forecast
from dualplane.policy.migration.history import MOMENTS, Floats
from dualplane.policy.placement.loads import Demand, WorkerLoad
from dualplane.policy.placement.pool import Pool

HORIZON_S = 60.0
RESOURCES = ("compute", "link")

ONLY_HIGH = np.full(SCENARIOS, 0.7)
ANY_SOON = np.array([0.0, *ONLY_HIGH[1:]])
"""Both by scenario: the load above which waiting counts."""

_WEIGHTS: Floats = np.array([1.0, 0.05, *[0.5 / MOMENTS] * MOMENTS])
_SATURATED = 0.9
_STEEPNESS = (2 - _SATURATED) / (1 - _SATURATED)
_HIGHEST_PEAK = 1.1
_LEAST_MARGIN, _MOST_MARGIN = 0.04, 0.15
_SIZE_MARGIN = 0.25

Streams = Mapping[str, Demand]


class QueueModel:
    """The loads of one pool's workers."""

    def __init__(self, pool: Pool, forecast: Forecast) -> None:
        self._pool = pool
        self._forecast = forecast
        self.loads = {
            name: np.outer((each.measured, each.link), np.ones(SCENARIOS)) for name, each in pool.workers.items()
        }
        live = defaultdict[str, dict[str, Demand]](dict)
        for stream in forecast.fps:
            worker, demand = pool.placed[stream]
            live[worker][stream] = demand
        for name, streams in live.items():
            more_fps = np.array([forecast.fps[stream] - demand.measured_fps for stream, demand in streams.items()])
            self.loads[name] += self._frame_costs(streams, pool.workers[name]).T @ more_fps
        for name, correction in forecast.corrections.items():
            self.loads[name] *= correction[:, None]
        # A peak that was far too high for any placement must not outweigh the present.
        highest = np.max([np.full(SCENARIOS, _HIGHEST_PEAK), *(each.max(axis=0) for each in self.loads.values())], 0)
        self._scales = _HIGHEST_PEAK / highest
        self._scales[SOON] = 1.0
        for load in self.loads.values():
            load *= self._scales
        self.has_room = self._has_room()

    def _has_room(self) -> bool:
        """On a worker that the fullest one's streams may use."""
        pool, fullest = self._pool, max(self.loads, key=self.soon, default=None)
        roomy = [each for name, each in pool.workers.items() if self.soon(name) < 1 and not each.unschedulable]
        if not (demands := [demand for name, demand in pool.placed.values() if name == fullest]):
            return bool(roomy)
        return any(not pool.objection(demand, worker, admitted=True) for worker in roomy for demand in demands)

    def soon(self, worker: str) -> float:
        """How full its busier resource is about to be."""
        return float(self.loads[worker][:, SOON].max())

    def utilisation(self, worker: str, resource: int, scenario: int) -> float:
        return float(self.loads[worker][resource, scenario] / self._scales[scenario])

    def stream_loads(self, streams: Streams, worker: WorkerLoad) -> Floats:
        """What each would add to that worker's load."""
        fps = np.array([self._forecast.fps_of(*each) for each in streams.items()]) * self._scales
        costs = self._frame_costs(streams, worker) * self._forecast.corrections.get(worker.name, 1.0)
        return np.asarray(costs[:, :, None] * fps[:, None, :])

    def waiting_s(self, worker: str) -> Floats:
        return self.saved_s(worker, -self.loads[worker], ANY_SOON)

    def saved_s(self, worker: str, change: Floats, counted: Floats, offset: Floats | float = 0.0) -> Floats:
        """By a change to its load, within the horizon, if that load were first higher by `offset`."""
        before = self.loads[worker] + offset
        return _waiting_s(before, counted) - _waiting_s(before + change, counted)

    def surely_saved_s(self, worker: str, change: Floats, counted: Floats, partner: str) -> Floats:
        """With a margin wherever it takes on load, so that noise cannot send a stream back to its partner.

        The margin narrows as either nears overload, if there is room anywhere. It widens with the stream's size.
        """
        headroom = _SATURATED - np.maximum(self.loads[worker], self.loads[partner]) if self.has_room else _MOST_MARGIN
        margin = np.minimum(np.maximum(_SIZE_MARGIN * change, np.maximum(headroom, _LEAST_MARGIN)), _MOST_MARGIN)
        return self.saved_s(worker, change, counted, offset=(change > 0) * margin)

    def _frame_costs(self, streams: Streams, worker: WorkerLoad) -> Floats:
        """By stream and resource: the share that one frame a second takes."""
        link = worker.link_bytes_per_s
        return np.array([(self._pool.frame_cost(each, worker), each.frame_bytes / link) for each in streams.values()])


def total(waiting_s: Floats) -> Floats:
    """Over resources and scenarios."""
    return np.asarray(waiting_s.sum(axis=(-2, -1)))


def worst(waiting_s: Floats) -> tuple[int, int]:
    """The resource and the scenario that have most of it."""
    return divmod(int(waiting_s.argmax()), SCENARIOS)


def _waiting_s(load: Floats, counted: Floats) -> Floats:
    """Past saturation it goes on as steeply, so that relieving the worst overload always counts for most."""
    steady = np.minimum(np.maximum(load, counted), _SATURATED)
    frames: Floats = steady**2 / (2 * (1 - steady)) * np.maximum(load / _SATURATED, 1.0) ** _STEEPNESS
    return HORIZON_S * _WEIGHTS * frames
