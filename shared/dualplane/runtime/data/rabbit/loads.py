"""Balances leases over lanes and connections, by the bytes that each carries."""

import asyncio
import itertools
import statistics
from collections import defaultdict
from collections.abc import Mapping
from typing import get_args

from dualplane.policy.placement.lanes import LaneBalancer, LaneCapacity, LaneConnection
from dualplane.policy.streams.rates import RateMeter
from dualplane.runtime.data.rabbit.connection import Purpose
from dualplane.runtime.service.timing import now_s
from dualplane.schemas.wire.queues import Queue

_UNMEASURED_S = 2.0
_MIN_AGE_TO_MOVE_S = 5.0
_MAX_MOVES_AT_ONCE = 4
_RATES_REMEMBERED = 4096


class LeaseLoad:
    """One lease's traffic, and the connection that it is on."""

    def __init__(self, queue: Queue, purpose: Purpose, bytes_per_s: float) -> None:
        self.queue = queue
        self.purpose = purpose
        self.place: LaneConnection | None = None
        self.bytes = 0
        self.misplaced = asyncio.Event()
        self.since_s = now_s()
        self.meter = RateMeter(0, self.since_s, bytes_per_s)


class LeaseLoads:
    """Places each new lease on a connection, and sets `misplaced` on those that would do better on another."""

    def __init__(self) -> None:
        self._loads: dict[LeaseLoad, None] = {}
        self._last_rates: dict[tuple[Queue, Purpose], float] = {}
        """Of leases that have ended, for when they are taken again."""

    def add(self, queue: Queue, purpose: Purpose) -> LeaseLoad:
        load = LeaseLoad(queue, purpose, self._last_rates.pop((queue, purpose), 0.0))
        self._loads[load] = None
        return load

    def remove(self, load: LeaseLoad) -> None:
        self._loads.pop(load, None)
        if load.meter.rate:
            self._last_rates[load.queue, load.purpose] = load.meter.rate
            if len(self._last_rates) > _RATES_REMEMBERED:
                del self._last_rates[next(iter(self._last_rates))]

    def place(self, purpose: Purpose, capacities: Mapping[int, LaneCapacity], load: LeaseLoad | None) -> LaneConnection:
        """A stream that has carried nothing yet counts as an average one."""
        placed = {each: each.place for each in self._loads if each.purpose == purpose and each.place and each != load}
        average = statistics.fmean([each.meter.rate for each in placed if each.meter.rate] or [1.0])
        fresh_since_s = now_s() - _UNMEASURED_S

        def expected(each: LeaseLoad) -> float:
            return each.meter.rate or (average if each.since_s > fresh_since_s else 0.0)

        spread = LaneBalancer(capacities, {each: (place, expected(each)) for each, place in placed.items()})
        best = spread.best(expected(load) if load else 0.0)
        if load:
            load.place = best
        return best

    def rebalance(self, capacities: Mapping[int, LaneCapacity], now_s: float) -> None:
        for load in self._loads:
            load.meter.update(load.bytes, now_s)
        if sum(each.connections for each in capacities.values()) < 2:
            return
        for purpose in get_args(Purpose):
            placed = {load: load.place for load in self._loads if load.purpose == purpose and load.place}
            for load in placed:
                load.misplaced.clear()  # One that has not acted on it is judged afresh.
            movable = [
                load for load in placed if load.queue.carries == "frames" and now_s - load.since_s > _MIN_AGE_TO_MOVE_S
            ]
            spread = LaneBalancer(capacities, {load: (place, load.meter.rate) for load, place in placed.items()})
            for load in itertools.islice(spread.misplaced(movable), _MAX_MOVES_AT_ONCE):
                load.misplaced.set()

    def bytes_per_s(self, lane: int, purpose: Purpose) -> float:
        return sum(rate for (_, its, _), rate in self._by_connection(lane).items() if its == purpose)

    def busiest(self, lane: int) -> tuple[str, Purpose, int, float] | None:
        """The tenant, purpose and number of the lane's busiest connection, and all that the lane carries that way."""
        rates = self._by_connection(lane)
        if not rates:
            return None
        tenant, purpose, number = max(rates, key=rates.__getitem__)
        return tenant, purpose, number, self.bytes_per_s(lane, purpose)

    def _by_connection(self, lane: int) -> dict[tuple[str, Purpose, int], float]:
        rates = defaultdict[tuple[str, Purpose, int], float](float)
        for load in self._loads:
            if load.place and load.place.lane == lane:
                rates[load.queue.tenant, load.purpose, load.place.connection] += load.meter.rate
        return rates
