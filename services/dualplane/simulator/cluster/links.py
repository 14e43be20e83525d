"""One simulated process's links to NATS and to RabbitMQ, and the ways in which they fail."""

import asyncio
import contextvars
import random
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from dualplane.runtime.control.plane import Changes, Subject
from dualplane.runtime.data.plane import PREFETCH, Consumer, Delivered, QueueDepth, Sender
from dualplane.runtime.memory.control import MemoryControlPlane, MemoryNats
from dualplane.runtime.memory.data import MemoryBroker, MemoryDataPlane
from dualplane.runtime.service.timing import now_s
from dualplane.schemas.control.checkup import LaneCheck
from dualplane.schemas.control.heartbeat import LaneReport
from dualplane.schemas.errors import DualplaneError, Unavailable
from dualplane.schemas.wire.queues import Queue

T = TypeVar("T")

HEARTBEAT_TIMEOUT_S = 4.5
"""After so long a silence the broker closes a connection. Its client would wait twice as long."""

_CONNECT_TIMEOUT_S = 5.0
_LATENCY_S = (0.0005, 0.01)
_CONTROL_LATENCY_S = 0.002
_MAX_CONTROL_DELAY_S = 3.0


class _Connection:
    def __init__(self, broker: MemoryBroker) -> None:
        self.at_broker = MemoryDataPlane(broker)
        self.dropped = False
        """By the broker."""
        self.closed = False
        """As far as the client knows."""
        self.leases: list[_LinkLease] = []


class DataLink:
    """A connection to the in-memory broker. It keeps order as TCP does, and its ends notice a break separately."""

    def __init__(self, broker: MemoryBroker, rng: random.Random) -> None:
        self._broker = broker
        self._rng = rng
        self._connection = _Connection(broker)
        self._cuts = 0
        self._silences = 0
        self._given_up = False
        """The client has closed its connection on a cut link, so each call now tries to make another."""
        self._silence_timers: list[asyncio.TimerHandle] = []
        self._change = asyncio.Event()
        self._inbound: deque[Callable[[], None]] = deque()
        self.context = contextvars.copy_context()
        """The process's own, so that what arrives waits while it is frozen."""

    def stop_heartbeats(self) -> None:
        """The process is frozen or cut off. Calls nest."""
        self._silences += 1
        if self._silences == 1:
            loop, no_process = asyncio.get_running_loop(), contextvars.Context()
            self._silence_timers = [
                loop.call_later(HEARTBEAT_TIMEOUT_S, self.drop, context=no_process),
                loop.call_later(2 * HEARTBEAT_TIMEOUT_S, lambda: self._notice(self._connection), context=self.context),
            ]

    def resume_heartbeats(self) -> None:
        self._silences -= 1
        if not self._silences:
            for timer in self._silence_timers:
                timer.cancel()

    def cut(self) -> None:
        self._cuts += 1
        self.stop_heartbeats()

    def reconnect(self) -> None:
        self._cuts -= 1
        self._given_up &= bool(self._cuts)
        self.resume_heartbeats()
        self._wake()
        self._arrive(lambda: None)

    def drop(self) -> None:
        """The broker's end of the connection is gone, with its leases."""
        connection = self._connection
        connection.dropped = True
        for lease in list(connection.at_broker.leases):
            lease.end()
        self._arrive(lambda: self._notice(connection))

    async def consume(
        self, queue: Queue, receive: Callable[[Delivered], None], *, prefetch: int = PREFETCH
    ) -> Consumer:
        lease = _LinkLease(self, self._connection)

        def on_arrival(delivered: Delivered) -> None:
            if not lease.lost.is_set():
                receive(delivered)

        def on_departure(delivered: Delivered) -> None:
            self._arrive(lambda: on_arrival(delivered))

        return await lease.take(lambda plane: plane.consume(queue, on_departure, prefetch=prefetch))

    async def produce(self, queue: Queue, *, exclusive: bool = True) -> Sender:
        return await _LinkLease(self, self._connection).take(lambda plane: plane.produce(queue, exclusive=exclusive))

    async def publish(self, tenant: str, keys: Sequence[str], body: bytes, *, persistent: bool) -> None:
        await self.call(self._connection, lambda plane: plane.publish(tenant, keys, body, persistent=persistent))

    async def backlog(self, queue: Queue) -> QueueDepth:
        return await self.call(self._connection, lambda plane: plane.backlog(queue))

    async def offer(self, tenant: str, queues: Sequence[str], body: bytes) -> set[str]:
        return await self.call(self._connection, lambda plane: plane.offer(tenant, queues, body))

    async def read_checkpoint(self, queue: Queue) -> bytes | None:
        return await self.call(self._connection, lambda plane: plane.read_checkpoint(queue))

    async def save_checkpoint(self, queue: Queue, checkpoint: bytes) -> None:
        await self.call(self._connection, lambda plane: plane.save_checkpoint(queue, checkpoint))

    async def ping(self) -> None:
        await self.call(self._connection, MemoryDataPlane.ping)

    async def examine(self, *, throughput: bool) -> list[LaneCheck]:
        return []

    def lanes(self) -> list[LaneReport]:
        return []

    async def close(self) -> None:
        self.drop()

    async def call(self, connection: _Connection, request: Callable[[MemoryDataPlane], Awaitable[T]]) -> T:
        """Either leg can fail, so a call that raised `Unavailable` may have had its effect."""
        await self._cross(connection)
        try:
            return await request(connection.at_broker)
        finally:
            await self._cross(connection)

    async def _cross(self, connection: _Connection) -> None:
        await asyncio.sleep(self._rng.uniform(*_LATENCY_S))
        if self._given_up:
            await asyncio.sleep(_CONNECT_TIMEOUT_S)
            if self._cuts:
                raise Unavailable("the broker is out of reach")
        while (self._cuts or connection.dropped) and not connection.closed:
            await self._change.wait()
        if connection.closed:
            raise Unavailable("the connection to the broker was lost")

    def _arrive(self, event: Callable[[], None]) -> None:
        self._inbound.append(event)
        delay_s = self._rng.uniform(*_LATENCY_S)
        asyncio.get_running_loop().call_at(now_s() + delay_s, self._read_inbound, context=self.context)

    def _read_inbound(self) -> None:
        while self._inbound and not self._cuts:
            self._inbound.popleft()()

    def _notice(self, connection: _Connection) -> None:
        connection.closed, self._given_up = True, bool(self._cuts)
        for lease in connection.leases:
            lease.lost.set()
        if connection is self._connection:
            self._connection = _Connection(self._broker)
        self._wake()

    def _wake(self) -> None:
        self._change.set()
        self._change = asyncio.Event()


class _LinkLease:
    def __init__(self, link: DataLink, connection: _Connection) -> None:
        self.lost = asyncio.Event()
        self.misplaced = asyncio.Event()
        self.checkpoint: bytes | None = None
        self.backlog = 0
        self._link = link
        self._connection = connection
        self._at_broker: Any = None

    async def take(self, request: Callable[[MemoryDataPlane], Awaitable[Any]]) -> "_LinkLease":
        async def take_there(plane: MemoryDataPlane) -> None:
            self._at_broker = await request(plane)
            if self._connection.dropped:
                await self._at_broker.close()

        try:
            await self._link.call(self._connection, take_there)
        except BaseException:
            self.lost.set()
            if self._at_broker:
                await self._at_broker.close()
            raise
        self.checkpoint, self.backlog = self._at_broker.checkpoint, self._at_broker.backlog
        self._connection.leases.append(self)
        return self

    async def send(self, body: bytes, *, persistent: bool = False) -> None:
        await self._link.call(self._connection, lambda _: self._at_broker.send(body, persistent=persistent))

    async def save_checkpoint(self, checkpoint: bytes) -> None:
        await self._link.call(self._connection, lambda _: self._at_broker.save_checkpoint(checkpoint))

    async def send_feedback(self, feedback: bytes) -> None:
        await self._quietly(lambda _: self._at_broker.send_feedback(feedback))

    def take_feedback(self) -> bytes | None:
        feedback: bytes | None = self._at_broker.take_feedback()
        return feedback

    async def ack(self, tag: int, *, multiple: bool = True) -> None:
        await self._quietly(lambda _: self._at_broker.ack(tag, multiple=multiple))

    async def close(self) -> None:
        self.lost.set()
        await self._quietly(lambda _: self._at_broker.close())

    async def _quietly(self, request: Callable[[MemoryDataPlane], Awaitable[None]]) -> None:
        try:
            await self._link.call(self._connection, request)
        except DualplaneError:
            self.lost.set()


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
        return not self.cut and not self._network.down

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
