"""Watches the worker's link to RabbitMQ, which its heartbeats on the other network say nothing about."""

import asyncio
import math
import statistics
from collections import deque

from dualplane.runtime.data import DataPlane
from dualplane.runtime.timing import now_s
from dualplane.schemas.errors import DualplaneError

_PERIOD_S = 1.0
_SAMPLES = 5
_FAILURES_TO_BELIEVE = 2


class LinkWatch:
    """A ping's reply queues behind the frames on their way here, and behind nothing of the cameras' own."""

    def __init__(self, plane: DataPlane) -> None:
        self.outage: str | None = None
        self._plane = plane
        self._round_trips_s: deque[float] = deque(maxlen=_SAMPLES)
        self._quickest_s = math.inf

    @property
    def delay_s(self) -> float:
        """Beyond that of the empty link."""
        if len(self._round_trips_s) < _SAMPLES:
            return 0.0
        return statistics.median(self._round_trips_s) - self._quickest_s

    async def run(self) -> None:
        failures = 0
        while True:
            started_s = now_s()
            try:
                await self._plane.ping()
            except DualplaneError as error:
                failures += 1
                if failures >= _FAILURES_TO_BELIEVE:
                    self.outage = str(error)
            else:
                failures, self.outage = 0, None
                self._round_trips_s.append(now_s() - started_s)
                self._quickest_s = min(self._quickest_s, self._round_trips_s[-1])
            await asyncio.sleep(_PERIOD_S)
