"""Watches whether the worker reaches RabbitMQ, which its heartbeats on the other network say nothing about."""

import asyncio

from dualplane.runtime.data.brokers import DataPlanes, ping_any
from dualplane.runtime.service.timing import until_next_tick_s
from dualplane.schemas.errors import DualplaneError

_PERIOD_S = 1.0
_FAILURES_TO_BELIEVE = 2


class LinkMonitor:
    """Pings the brokers every second. `outage` says why none answers."""

    def __init__(self, planes: DataPlanes) -> None:
        self.outage: str | None = None
        self._planes = planes

    async def run(self) -> None:
        failures = 0
        while True:
            try:
                await ping_any(self._planes)
            except DualplaneError as error:
                failures += 1
                if failures >= _FAILURES_TO_BELIEVE:
                    self.outage = str(error)
            else:
                failures, self.outage = 0, None
            await asyncio.sleep(until_next_tick_s(_PERIOD_S))
