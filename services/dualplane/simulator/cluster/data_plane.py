"""A simulated process's data plane: the real pool and lanes, over simulated connections to the in-memory broker.

Each call goes over the same kind of connection as the real plane's, and takes as many round trips.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

from yarl import URL

from dualplane.runtime.data.plane import PREFETCH, Consumer, Delivered, QueueDepth, Sender
from dualplane.runtime.data.rabbit.connection import ConnectOptions, Purpose
from dualplane.runtime.data.rabbit.pool import ConnectionPool, LeaseLoad
from dualplane.runtime.memory.data import MemoryDataPlane, MemoryLease
from dualplane.schemas.control.checkup import LaneCheck
from dualplane.schemas.control.heartbeat import LaneReport
from dualplane.schemas.errors import DualplaneError, Unavailable
from dualplane.schemas.names import DEFAULT_TENANT
from dualplane.schemas.wire.queues import Queue
from dualplane.simulator.cluster.connection import Endpoint, SimulatedBroker, SimulatedConnection, Socket
from dualplane.simulator.cluster.network import NetworkLink

_HEARTBEAT_S = 2
_ROUND_TRIPS_BEFORE_CONSUMING = 3
"""Between taking the lock and asking for messages: for the prefetch, the checkpoint and the backlog."""


def simulated_planes(
    endpoint: Endpoint, links: Sequence[NetworkLink], brokers: Mapping[str, SimulatedBroker], *, measured: bool = False
) -> dict[str, "SimulatedDataPlane"]:
    """One for each broker, by its name, with a lane over each of the host's links."""

    def connect(
        url: URL, tenant: str, via: str | None, options: ConnectOptions, on_break: Callable[[], None]
    ) -> SimulatedConnection:
        broker, number = brokers[url.query["broker"]], int(url.query["via"].removeprefix("eth"))
        path = links[number], broker.links[number % len(broker.links)]
        return SimulatedConnection(endpoint, broker, path, url.query["via"], options, on_break)

    def pool_of(broker: str) -> ConnectionPool:
        urls = ",".join(_lane_url(broker, number, link) for number, link in enumerate(links))
        has_fallback = len(brokers) > 1
        return ConnectionPool(
            urls, heartbeat_s=_HEARTBEAT_S, measured=measured, has_fallback=has_fallback, connect=connect
        )

    return {name: SimulatedDataPlane(pool_of(name)) for name in sorted(brokers)}


def _lane_url(broker: str, number: int, link: NetworkLink) -> str:
    url = f"amqp://{broker}.net{number}.invalid?broker={broker}&via=eth{number}&connections={link.connections}"
    return f"{url}&mbps={link.set_mbps}" if link.set_mbps else url


class SimulatedDataPlane:
    """The `DataPlane` of a `SimulatedBroker`."""

    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        self._shared: dict[str, Socket] = {}
        self.loads: list[LeaseLoad] = []
        """Of its leases."""

    async def consume(
        self, queue: Queue, receive: Callable[[Delivered], None], *, prefetch: int = PREFETCH
    ) -> Consumer:
        lease = await self._new_lease(queue, "consume")

        def arrive(delivered: Delivered) -> None:
            lease.load.bytes += len(delivered.body)
            if not lease.lost.is_set():
                receive(delivered)

        def depart(delivered: Delivered) -> None:
            lease.socket.push(len(delivered.body), partial(arrive, delivered))

        async def start() -> None:
            lease.at_broker.start(prefetch)
            lease.backlog = lease.at_broker.backlog

        async with lease.taken(lambda plane: plane.lock(queue, depart)):
            for _ in range(_ROUND_TRIPS_BEFORE_CONSUMING):
                await lease.socket.ping()
            lease.checkpoint = lease.at_broker.checkpoint
            await lease.socket.call(start)
        return lease

    async def produce(self, queue: Queue, *, exclusive: bool = True) -> Sender:
        lease = await self._new_lease(queue, "publish")
        async with lease.taken(lambda plane: plane.produce(queue, exclusive=exclusive)):
            return lease

    async def publish(self, tenant: str, keys: Sequence[str], body: bytes, *, persistent: bool) -> None:
        socket = await self.shared_socket(tenant)
        await socket.call(partial(socket.at_broker.publish, tenant, keys, body, persistent=persistent), len(body))

    async def offer(self, tenant: str, queues: Sequence[str], body: bytes) -> set[str]:
        socket = await self.shared_socket(tenant)
        return await socket.call(partial(socket.at_broker.offer, tenant, queues, body), len(body) * len(queues))

    async def read_checkpoint(self, queue: Queue) -> bytes | None:
        socket = await self._socket(queue.tenant, "consume")
        return await socket.call(partial(socket.at_broker.read_checkpoint, queue))

    async def save_checkpoint(self, queue: Queue, checkpoint: bytes) -> None:
        socket = await self.shared_socket(queue.tenant)
        await socket.call(partial(socket.at_broker.save_checkpoint, queue, checkpoint), len(checkpoint))

    async def ping(self) -> None:
        await self._socket(DEFAULT_TENANT, "consume")

    async def backlog(self, queue: Queue) -> QueueDepth:
        socket = await self._socket(queue.tenant, "consume")
        return await socket.call(partial(socket.at_broker.backlog, queue))

    def lanes(self) -> list[LaneReport]:
        return self._pool.lanes()

    async def examine(self, *, throughput: bool) -> list[LaneCheck]:
        return await self._pool.examine(throughput=False)

    async def close(self) -> None:
        await self._pool.close()

    async def shared_socket(self, tenant: str) -> Socket:
        if (socket := self._shared.get(tenant)) is None or socket.is_closed:
            async with self._pool.call():
                socket = self._shared[tenant] = cast(Socket, await self._pool.shared_channel(tenant))
        return socket

    async def _socket(self, tenant: str, purpose: Purpose, load: LeaseLoad | None = None) -> Socket:
        async with self._pool.call():
            return cast(Socket, await self._pool.channel(tenant, purpose, load))

    async def _new_lease(self, queue: Queue, purpose: Purpose) -> "_SimulatedLease":
        load = self._pool.loads.add(queue, purpose)
        self.loads.append(load)

        def forget() -> None:
            self.loads.remove(load)
            self._pool.loads.remove(load)

        try:
            return _SimulatedLease(self, await self._socket(queue.tenant, purpose, load), load, forget)
        except BaseException:
            forget()
            raise


class _SimulatedLease:
    at_broker: MemoryLease
    """From when the broker has granted it."""

    def __init__(self, plane: SimulatedDataPlane, socket: Socket, load: LeaseLoad, forget: Callable[[], None]) -> None:
        self.lost = asyncio.Event()
        self.misplaced = load.misplaced
        self.checkpoint: bytes | None = None
        self.backlog = 0
        self.socket = socket
        self.load = load
        self._plane = plane
        self._forget = forget
        self._is_granted = self._is_closed = False
        socket.on_close[self.lost.set] = None

    @contextlib.asynccontextmanager
    async def taken(self, request: Callable[[MemoryDataPlane], Awaitable[Any]]) -> AsyncIterator[None]:
        """It is kept only if the block succeeds."""

        async def grant() -> None:
            self.at_broker, self._is_granted = await request(self.socket.at_broker), True
            self.at_broker.on_end = lambda: self.socket.push(0, self.lost.set)

        try:
            await self.socket.call(grant)
            yield
        except BaseException:
            await self.close()
            raise

    async def send(self, body: bytes, *, persistent: bool = False) -> None:
        self._check_held()
        self.load.bytes += len(body)
        await self.socket.call(partial(self.at_broker.send, body, persistent=persistent), len(body))

    async def save_checkpoint(self, checkpoint: bytes) -> None:
        """As on RabbitMQ it is written whoever holds the lease by then, which only the second call finds out."""
        self._check_held()
        await self._plane.save_checkpoint(self.load.queue, checkpoint)
        await self.socket.ping()
        self._check_held()

    async def send_feedback(self, feedback: bytes) -> None:
        with contextlib.suppress(DualplaneError):
            socket = await self._plane.shared_socket(self.load.queue.tenant)
            await socket.call(partial(self.at_broker.send_feedback, feedback), len(feedback))

    def take_feedback(self) -> bytes | None:
        return self.at_broker.take_feedback()

    async def ack(self, tag: int, *, multiple: bool = True) -> None:
        self.socket.tell(partial(self.at_broker.ack, tag, multiple=multiple))

    async def close(self) -> None:
        async def release() -> None:
            if self._is_granted:
                self.at_broker.end()

        if self._is_closed:
            return
        self._is_closed = True
        self.lost.set()
        self._forget()
        self.socket.on_close.pop(self.lost.set, None)
        try:
            await self.socket.call(release)
        except Unavailable:
            self.socket.close()  # Or the broker might keep a lock that nobody here knows of.

    def _check_held(self) -> None:
        if self.lost.is_set():
            raise Unavailable("the connection to the broker was lost")
