"""Frames and results through RabbitMQ. A lease is an exclusive consumer on the channel that does the work."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncIterator, Callable, Sequence

from aiormq import spec
from aiormq.abc import AbstractChannel, DeliveredMessage

from dualplane.runtime.addresses import by_broker
from dualplane.runtime.data import PREFETCH, Backlog, Consumer, Delivered, Missing, Sender
from dualplane.runtime.rabbit import companions, layout
from dualplane.runtime.rabbit.connections import Connections
from dualplane.runtime.rabbit.loads import Load
from dualplane.runtime.rabbit.properties import properties
from dualplane.runtime.rabbit.wire import Purpose
from dualplane.schemas.control import LaneReport
from dualplane.schemas.errors import DualplaneError, Unavailable
from dualplane.schemas.names import DEFAULT_TENANT
from dualplane.schemas.queues import Queue

_ADVICE_TIMEOUT_S = 1.0


def _returns(message: DeliveredMessage) -> int:
    count = (message.header.properties.headers or {}).get("x-delivery-count")
    # Only on a redelivery is the header the broker's own, and not something that a producer made up.
    return max(count if isinstance(count, int) else 0, 1) if message.redelivered else 0


class _Lease:
    def __init__(self, connections: Connections, channel: AbstractChannel, load: Load) -> None:
        self.note: bytes | None = None
        self.backlog = 0
        self.lost = asyncio.Event()
        self.channel = channel
        self._connections = connections
        self.misplaced = load.misplaced
        self.load = load
        self._queue = load.queue
        self._advice: bytes | None = None
        channel.closing.add_done_callback(lambda _: self.lost.set())
        channel.on_consumer_cancel_callbacks.add(self._on_cancel)

    async def _on_cancel(self, _: spec.Basic.Cancel) -> None:
        self.lost.set()

    async def leave(self, note: bytes) -> None:
        async with self._connections.call():
            channel = await self._connections.shared_channel(self._queue.tenant)
            await companions.leave_note(channel, self._queue, note)

    async def advise(self, advice: bytes) -> None:
        with contextlib.suppress(DualplaneError, TimeoutError):
            async with asyncio.timeout(_ADVICE_TIMEOUT_S), self._connections.call():
                channel = await self._connections.shared_channel(self._queue.tenant)
                await companions.tell_producer(channel, self._queue, advice)

    def hear(self, advice: bytes) -> None:
        self._advice = advice

    def take_advice(self) -> bytes | None:
        advice, self._advice = self._advice, None
        return advice

    async def ack(self, tag: int) -> None:
        with contextlib.suppress(DualplaneError):
            async with self._connections.call():
                await self.channel.basic_ack(tag, multiple=True, wait=False)

    async def send(self, body: bytes, *, persistent: bool = False) -> None:
        if self.lost.is_set():
            raise Unavailable("the connection to RabbitMQ was lost")
        self.load.bytes += len(body)
        async with self._connections.call():
            await self.channel.basic_publish(
                body,
                exchange=layout.FRAMES_EXCHANGE,
                routing_key=self._queue.binding,
                properties=properties(persistent=persistent),
                mandatory=True,  # Or a frame for a deleted queue would be confirmed.
            )

    async def close(self) -> None:
        self.lost.set()
        self._connections.loads.remove(self.load)
        await self._connections.close_channel(self.channel)


class RabbitDataPlane:
    def __init__(self, connections: Connections) -> None:
        self._connections = connections

    async def consume(self, queue: Queue, receive: Callable[[Delivered], None]) -> Consumer:
        async with self._lease(queue, "consume") as lease:
            # Each delivery is a task. They start in order, and keep it because this never awaits.
            async def on_message(message: DeliveredMessage) -> None:
                lease.load.bytes += len(message.body)
                if not lease.lost.is_set():
                    receive(Delivered(message.body, message.delivery_tag or 0, _returns(message)))

            await lease.channel.basic_qos(prefetch_count=PREFETCH)
            own_lock = layout.consumer_lock(queue) == queue.name
            if not own_lock:
                await companions.lock_consumer(lease.channel, queue)
            if queue.carries == "frames":
                lease.note = await companions.take_note(lease.channel, queue)
                if lease.note is None and not queue.lossless:
                    lease.backlog = (await lease.channel.queue_declare(queue.name, passive=True)).message_count or 0
            await lease.channel.basic_consume(queue.name, on_message, exclusive=own_lock)
            return lease

    async def produce(self, queue: Queue, *, exclusive: bool = True) -> Sender:
        async with self._lease(queue, "publish") as lease:
            if exclusive:
                await companions.lock_producer(lease.channel, queue, lease.hear)
            return lease

    async def publish(self, tenant: str, keys: Sequence[str], body: bytes, *, persistent: bool) -> None:
        async with self._connections.call():
            channel = await self._connections.shared_channel(tenant)
            await channel.basic_publish(
                body,
                exchange=layout.RESULTS_EXCHANGE,
                routing_key=keys[0],
                # The broker routes by the keys in BCC too, which lets one message serve a batch of many streams.
                properties=properties(persistent=persistent, headers={"BCC": [*keys[1:]]} if keys[1:] else None),
            )

    async def ping(self) -> None:
        with contextlib.suppress(Missing):  # No gateway has made the tenant yet.
            async with self._connections.call():
                await (await self._connections.channel(DEFAULT_TENANT, "consume")).close()

    async def backlog(self, queue: Queue) -> Backlog:
        async with self._lease(queue, "consume") as lease:
            declared = await lease.channel.queue_declare(queue.name, passive=True)
        await lease.close()
        return Backlog(declared.message_count or 0, bool(declared.consumer_count))

    def lanes(self) -> list[LaneReport]:
        return self._connections.lanes()

    async def close(self) -> None:
        await self._connections.close()

    @contextlib.asynccontextmanager
    async def _lease(self, queue: Queue, purpose: Purpose) -> AsyncIterator[_Lease]:
        """A new channel, which stays open only if the block succeeds."""
        load = self._connections.loads.add(queue, purpose)
        try:
            async with self._connections.call():
                lease = _Lease(self._connections, await self._connections.channel(queue.tenant, purpose, load), load)
        except BaseException:
            self._connections.loads.remove(load)
            raise
        try:
            async with self._connections.call():
                yield lease
        except BaseException:
            await lease.close()
            raise


def rabbit_planes(
    urls: str,
    *,
    heartbeat_s: int,
    login: tuple[str, str] | None = None,
    tls: ssl.SSLContext | None = None,
    measured: bool = False,
) -> dict[str, RabbitDataPlane]:
    brokers = by_broker(urls)
    return {
        name: RabbitDataPlane(
            Connections(
                lanes, heartbeat_s=heartbeat_s, login=login, tls=tls, measured=measured, has_stand_in=len(brokers) > 1
            )
        )
        for name, lanes in brokers.items()
    }
