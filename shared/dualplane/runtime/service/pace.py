"""How often a service does its periodic work: quickly while things change, and seldom while they do not."""

import asyncio
import contextlib
import math

from dualplane.runtime.service.timing import now_s, until_next_tick_s

QUICK_FOR_S = 1.0


class Pace:
    """Work has a quick period and a steady one. The steady one only makes up for a change that nobody told of."""

    def __init__(self) -> None:
        self._quick_until_s = -math.inf
        self._steady_waits: dict[asyncio.Timeout, float] = {}
        """Each with its quick period."""

    @property
    def is_quick(self) -> bool:
        return now_s() < self._quick_until_s

    def quicken(self, for_s: float = QUICK_FOR_S) -> None:
        """Whoever waits now goes on at its next quick tick, even if that comes after `for_s`."""
        self._quick_until_s = max(self._quick_until_s, now_s() + for_s)
        waits, self._steady_waits = self._steady_waits, {}
        for wait, quick_s in waits.items():
            if not wait.expired():
                wait.reschedule(min(wait.when() or math.inf, now_s() + until_next_tick_s(quick_s)))

    async def wait(
        self, quick_s: float, steady_s: float, trigger: asyncio.Event | None = None, at_most_s: float = math.inf
    ) -> None:
        """Returns at the next tick of the present pace, or when the trigger is set."""
        is_quick = self.is_quick
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(until_next_tick_s(quick_s if is_quick else steady_s), at_most_s)) as wait:
                if not is_quick:
                    self._steady_waits[wait] = quick_s
                try:
                    await (trigger or asyncio.Event()).wait()
                finally:
                    self._steady_waits.pop(wait, None)
