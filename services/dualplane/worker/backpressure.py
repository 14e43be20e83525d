"""Tells the producers of live streams to slow down while their tenant cannot be given all that they send."""

import asyncio
import math
from collections.abc import Callable

from dualplane.policy.streams.overload import ALLOWANCE_LASTS_S
from dualplane.runtime.service.timing import now_s, until_next_tick_s
from dualplane.schemas.codec import encode
from dualplane.schemas.wire.frames import Allowance
from dualplane.worker.pipeline import Pipeline
from dualplane.worker.scheduling.rate_allocator import RateAllocator, Ration, Supply
from dualplane.worker.streams.reorder_buffer import ReorderBuffer

_TURN_S = 0.5


class BackpressureSender:
    """It speaks through the broker, so it works with the control plane down, and for tenants who never reach that."""

    def __init__(self, pipeline: Pipeline, allocator: RateAllocator, link_bytes_per_s: Callable[[], float]) -> None:
        self.rations: dict[ReorderBuffer, Ration] = {}
        self._pipeline = pipeline
        self._link_bytes_per_s = link_bytes_per_s
        self._rationing = allocator
        self._told: dict[ReorderBuffer, tuple[float, float]] = {}

    async def run(self) -> None:
        while True:
            since_s, busy_s = now_s(), self._pipeline.meter.worked_s(now_s())
            await asyncio.sleep(until_next_tick_s(_TURN_S))
            self._decide(now_s() - since_s, self._pipeline.meter.worked_s(now_s()) - busy_s)
            live = {flow: each.fps for flow, each in self.rations.items() if flow.spec.delivery == "live"}
            self._told = {flow: told for flow, told in self._told.items() if flow in live}
            await asyncio.gather(*(self._tell(flow, fps) for flow, fps in live.items()))

    def _decide(self, elapsed_s: float, busy_s: float) -> None:
        pipeline = self._pipeline
        costs = {flow: route.frame_cost(flow) for flow, route in pipeline.routes.items()}
        supply = Supply(max(1 - busy_s / elapsed_s, 0.0), self._link_bytes_per_s())
        self.rations = self._rationing.turn(costs, pipeline.turns.quotas, supply, now_s())
        for flow in costs:
            # A lossless producer is never told: its frames are taken more slowly, and wait on the broker.
            ration = self.rations.get(flow) if flow.spec.delivery == "lossless" else None
            flow.leash.fps = ration.fps if ration else math.inf

    async def _tell(self, flow: ReorderBuffer, fps: float) -> None:
        told_fps, told_s = self._told.get(flow, (math.inf, 0.0))
        is_due = not math.isclose(fps, told_fps, rel_tol=0.03) or now_s() - told_s > ALLOWANCE_LASTS_S / 3
        if is_due and (route := self._pipeline.routes.get(flow)) and flow.newest_run:
            self._told[flow] = (fps, now_s())
            await route.consumer.send_feedback(encode(Allowance(run=flow.newest_run, fps=fps)))
