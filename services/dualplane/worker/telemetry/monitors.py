"""What a worker watches about itself for its heartbeats: its link to RabbitMQ, and its event loop's load."""

import asyncio
import time
from collections.abc import Callable

from dualplane.policy.streams.rates import RateMeter
from dualplane.runtime.data.brokers import DataPlanes, ping_any
from dualplane.runtime.service.timing import until_next_tick_s
from dualplane.schemas.errors import DualplaneError

_PERIOD_S = 2.0
_RETRY_S = 1.0
_FAILURES_TO_BELIEVE = 2


class LinkMonitor:
    """Pings the brokers every 2 s, since heartbeats use the other network. `outage` says why none answers."""

    def __init__(self, planes: DataPlanes, on_change: Callable[[], None] = lambda: None) -> None:
        self.outage: str | None = None
        self._planes = planes
        self._on_change = on_change

    async def run(self) -> None:
        failures = 0
        while True:
            was_out = self.outage is not None
            try:
                await ping_any(self._planes)
            except DualplaneError as error:
                failures += 1
                if failures >= _FAILURES_TO_BELIEVE:
                    self.outage = str(error)
            else:
                failures, self.outage = 0, None
            if was_out != (self.outage is not None):
                self._on_change()
            await asyncio.sleep(until_next_tick_s(_RETRY_S if failures else _PERIOD_S))


class LoopCpuMeter:
    """When called, gives the event loop's share of the worker's cores. Make it, and call it, on the loop's thread."""

    def __init__(self, cores: float) -> None:
        self._cores = cores
        self._meter = RateMeter(time.thread_time(), time.monotonic())

    def __call__(self) -> float:
        self._meter.update(time.thread_time(), time.monotonic())
        return round(self._meter.rate / self._cores, 3)
