"""One simulated process's link to NATS, and the ways in which it fails."""

import asyncio
import contextvars
import random
from collections.abc import Callable
from dataclasses import dataclass

from dualplane.runtime.control.plane import Changes, Subject
from dualplane.runtime.memory.control import MemoryControlPlane, MemoryNats
from dualplane.schemas.errors import Unavailable

_CONTROL_LATENCY_S = 0.002
_MAX_CONTROL_DELAY_S = 3.0


@dataclass
class NetworkConditions:
    """The state of the whole management network."""

    rng: random.Random
    down: bool = False
    fault_rate: float = 0.0
    """The odds that a message is lost, late or repeated, or a write's reply is lost."""

    def is_faulty(self) -> bool:
        return bool(self.fault_rate) and self.rng.random() < self.fault_rate


class ControlLink(MemoryControlPlane):
    """A connection to the in-memory NATS, which delays, repeats and loses messages, and can be cut."""

    def __init__(self, server: MemoryNats, network: NetworkConditions) -> None:
        super().__init__(server)
        self.cut = False
        self._network = network
        self._context = contextvars.copy_context()

    @property
    def connected(self) -> bool:
        return super().connected and not self.cut and not self._network.down

    async def subscribe_with_sender(self, subject: Subject, receive: Callable[[bytes, str], None]) -> None:
        self._context = contextvars.copy_context()  # Deliveries wait while the subscriber is frozen.
        await super().subscribe_with_sender(subject, receive)

    async def write(self, key: str, value: bytes | None, expected: int | None) -> int:
        revision = await super().write(key, value, expected)
        if self._network.is_faulty():
            raise Unavailable("the reply was lost")
        return revision

    async def changes(self, since: int) -> Changes:
        changes = await super().changes(since)
        if changes.entries:
            await self.round_trip()  # What is read can be stale by the time it is used.
        return changes

    def carry(self, subject: Subject, data: bytes, sender: str) -> None:
        rng, loop = self._network.rng, asyncio.get_running_loop()
        delays_s = [_CONTROL_LATENCY_S]
        if self._network.is_faulty():
            late_s = rng.uniform(0, _MAX_CONTROL_DELAY_S)
            delays_s = rng.choice([[], [late_s], [_CONTROL_LATENCY_S, late_s]])
        for delay_s in delays_s:
            loop.call_later(delay_s, self.deliver, subject, data, sender, context=self._context)

    async def round_trip(self) -> None:
        await asyncio.sleep(_CONTROL_LATENCY_S)
        if not self.connected:
            raise Unavailable("the control plane is out of reach")
