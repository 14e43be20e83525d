"""One process's link to the control plane, which delays, repeats and loses messages, and can be cut."""

import asyncio
import contextvars
import random
from collections.abc import Callable
from dataclasses import dataclass

from dualplane.runtime.control.plane import Changes, Subject
from dualplane.runtime.memory.control import MemoryControlPlane, MemoryNats
from dualplane.schemas.errors import Unavailable

_LATENCY_S = 0.002
_MOST_DELAY_S = 3.0


@dataclass
class NetworkConditions:
    """What holds for the whole management network."""

    chance: random.Random
    down: bool = False
    mischief: float = 0.0
    """The odds that a message is lost, late or repeated, or a write's reply is lost."""

    def strikes(self) -> bool:
        return bool(self.mischief) and self.chance.random() < self.mischief


class ControlLink(MemoryControlPlane):
    def __init__(self, server: MemoryNats, weather: NetworkConditions) -> None:
        super().__init__(server)
        self.cut = False
        self._weather = weather
        self._context = contextvars.copy_context()

    @property
    def connected(self) -> bool:
        return not self.cut and not self._weather.down

    async def subscribe_with_sender(self, subject: Subject, receive: Callable[[bytes, str], None]) -> None:
        self._context = contextvars.copy_context()  # Deliveries wait while the subscriber is frozen.
        await super().subscribe_with_sender(subject, receive)

    async def write(self, key: str, value: bytes | None, expected: int | None) -> int:
        revision = await super().write(key, value, expected)
        if self._weather.strikes():
            raise Unavailable("the reply was lost")
        return revision

    async def changes(self, since: int) -> Changes:
        changes = await super().changes(since)
        if changes.entries:
            await self.round_trip()  # What is read can be stale by the time it is used.
        return changes

    def carry(self, subject: Subject, data: bytes, sender: str) -> None:
        chance, loop = self._weather.chance, asyncio.get_running_loop()
        delays_s = [_LATENCY_S]
        if self._weather.strikes():
            late_s = chance.uniform(0, _MOST_DELAY_S)
            delays_s = chance.choice([[], [late_s], [_LATENCY_S, late_s]])
        for delay_s in delays_s:
            loop.call_later(delay_s, self.deliver, subject, data, sender, context=self._context)

    async def round_trip(self) -> None:
        await asyncio.sleep(_LATENCY_S)
        if not self.connected:
            raise Unavailable("the control plane is out of reach")
