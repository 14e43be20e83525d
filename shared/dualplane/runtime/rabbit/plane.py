"""Frames and results through RabbitMQ. A lease is an exclusive consumer on the channel that does the work."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence

from aiormq import spec
from aiormq.abc import AbstractChannel, DeliveredMessage

from dualplane.runtime.data import PREFETCH, Backlog, Consumer, Delivered, Missing, Sender
from dualplane.runtime.rabbit import companions, layout
from dualplane.runtime.rabbit.connections import Connections, Purpose
from dualplane.runtime.rabbit.properties import properties
from dualplane.schemas.errors import DualplaneError, Unavailable
from dualplane.schemas.names import DEFAULT_TENANT
from dualplane.schemas.queues import Queue


def _returns(message: DeliveredMessage) -> int:
    count = (message.header.properties.headers or {}).get("x-delivery-count")
    # Only on a redelivery is the header the broker's own, and not something that a producer made up.
    return max(count if isinstance(count, int) else 0, 1) if message.redelivered else 0


class _Lease:
    def __init__(self, connections: Connections, channel: AbstractChannel, queue: Queue) -> None:
        self.note: bytes | None = None
        self.backlog = 0
        self.lost = asyncio.Event()
        self.channel = channel
        self._connections = connections
        self._queue = queue
        channel.closing.add_done_callback(lambda _: self.lost.set())
        channel.on_consumer_cancel_callbacks.add(self._on_cancel)

    async def _on_cancel(self, _: spec.Basic.Cancel) -> None:
        self.lost.set()

    async def leave(self, note: bytes) -> None:
        async with self._connections.call():
            channel = await self._connections.shared_channel(self._queue.tenant)
            await companions.leave_note(channel, self._queue, note)

    async def ack(self, tag: int) -> None:
        with contextlib.suppress(DualplaneError):
            async with self._connections.call():
                await self.channel.basic_ack(tag, multiple=True, wait=False)

    async def send(self, body: bytes, *, persistent: bool = False) -> None:
        if self.lost.is_set():
            raise Unavailable("the connection to RabbitMQ was lost")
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
        await self._connections.close_channel(self.channel)


class RabbitDataPlane:
    def __init__(self, connections: Connections) -> None:
        self._connections = connections

    async def consume(self, queue: Queue, receive: Callable[[Delivered], None]) -> Consumer:
        async with self._lease(queue, "consume") as lease:
            # Each delivery is a task. They start in order, and keep it because this never awaits.
            async def on_message(message: DeliveredMessage) -> None:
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
                await companions.lock_producer(lease.channel, queue, lambda _: None)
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

    async def close(self) -> None:
        await self._connections.close()

    @contextlib.asynccontextmanager
    async def _lease(self, queue: Queue, purpose: Purpose) -> AsyncIterator[_Lease]:
        """A new channel, which stays open only if the block succeeds."""
        async with self._connections.call():
            lease = _Lease(self._connections, await self._connections.channel(queue.tenant, purpose), queue)
        try:
            async with self._connections.call():
                yield lease
        except BaseException:
            await lease.close()
            raise
