"""Tells the producers of live streams to slow down while frames come faster than the link or the devices take them."""

import asyncio
import math
import statistics
from collections.abc import Mapping

from dualplane.policy.overload import ALLOWANCE_LASTS_S, Ask, Valve, allowances
from dualplane.runtime.timing import now_s, until_beat_s
from dualplane.schemas.codec import encode
from dualplane.schemas.frames import Allowance
from dualplane.worker.flow import Flow
from dualplane.worker.pipeline import Route
from dualplane.worker.tally import Strain

_TURN_S = 0.5
_SMOOTHING = 0.6


class Governor:
    """It speaks through the broker, so it works with the control plane down, and for tenants who never reach that."""

    def __init__(self, routes: Mapping[Flow, Route]) -> None:
        self.allowed: dict[Flow, float] = {}
        self._routes = routes
        self._told: dict[Flow, tuple[float, float]] = {}
        self._valves = (Valve(), Valve())
        """For the devices, in seconds of a slot each second, and for the link, in bytes."""
        self._served = [0.0, 0.0]
        self._turned_s = 0.0

    async def run(self) -> None:
        self._turned_s = now_s()
        while True:
            await asyncio.sleep(until_beat_s(_TURN_S))
            self.allowed = self._decide()
            self._told = {flow: told for flow, told in self._told.items() if flow in self.allowed}
            await asyncio.gather(*(self._tell(flow, fps) for flow, fps in self.allowed.items()))

    async def _tell(self, flow: Flow, fps: float) -> None:
        told_fps, told_s = self._told.get(flow, (math.inf, 0.0))
        is_due = not math.isclose(fps, told_fps, rel_tol=0.05) or now_s() - told_s > ALLOWANCE_LASTS_S / 3
        if is_due and (route := self._routes.get(flow)) and flow.newest_run:
            self._told[flow] = (fps, now_s())
            await route.consumer.advise(encode(Allowance(run=flow.newest_run, fps=fps)))

    def _decide(self) -> dict[Flow, float]:
        live = {flow: route for flow, route in self._routes.items() if flow.spec.delivery == "live"}
        strains = {flow: flow.tally.take_strain() for flow in live}
        busy = {flow: strain for flow, strain in strains.items() if strain.frames}
        any_late = any(strain.late for strain in busy.values())
        self._note_served(busy)
        is_open = all(valve.limit == math.inf for valve in self._valves)
        asks = {} if is_open and not any_late else {flow: _ask(flow, route) for flow, route in live.items()}
        waits = [(each.for_device / each.frames, each.for_link / each.frames) for each in busy.values()] or [(0.0, 0.0)]
        for resource, its_waits in enumerate(zip(*waits, strict=True)):
            self._valves[resource].turn(
                served=self._served[resource],
                floor=sum(ask.floor_fps * ask.costs[resource] for ask in asks.values()),
                wanted=sum(ask.fps * ask.costs[resource] for ask in asks.values()),
                wait=statistics.median_low(its_waits),  # One hopeless deadline must not slow the others.
                any_late=any_late,
            )
        return allowances(asks, tuple(valve.limit for valve in self._valves))

    def _note_served(self, strains: Mapping[Flow, Strain]) -> None:
        elapsed_s, self._turned_s = now_s() - self._turned_s, now_s()
        used = (
            sum((each.frames - each.late) * _frame_s(flow, self._routes[flow]) for flow, each in strains.items()),
            sum(each.bytes for each in strains.values()),
        )
        self._served = [old + _SMOOTHING * (new / elapsed_s - old) for old, new in zip(self._served, used, strict=True)]


def _frame_s(flow: Flow, route: Route) -> float:
    return route.model.service_s + (flow.tally.second_stage_s if route.second else 0.0)


def _ask(flow: Flow, route: Route) -> Ask:
    costs = (_frame_s(flow, route), flow.tally.frame_bytes)
    return Ask(flow.spec.priority, flow.spec.min_fps, flow.tally.fps, costs)
