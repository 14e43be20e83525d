"""Frames and results through RabbitMQ. A lease is an exclusive consumer on the channel that does the work."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncIterator, Callable, Sequence

from aiormq.abc import AbstractChannel, DeliveredMessage
from aiormq.exceptions import ChannelNotFoundEntity, DeliveryError

from dualplane.runtime.data.plane import PREFETCH, Consumer, Delivered, Missing, QueueDepth, Sender
from dualplane.runtime.data.rabbit import layout
from dualplane.runtime.data.rabbit.connection import Purpose
from dualplane.runtime.data.rabbit.layout import properties
from dualplane.runtime.data.rabbit.lease import Lock, RabbitLease, ReplicaProbe
from dualplane.runtime.data.rabbit.pool import ConnectionPool
from dualplane.runtime.net.addresses import by_broker
from dualplane.runtime.service.timing import now_s
from dualplane.schemas.control.checkup import LaneCheck
from dualplane.schemas.control.heartbeat import LaneReport
from dualplane.schemas.names import DEFAULT_TENANT
from dualplane.schemas.wire.queues import Queue

_RENEWAL_S = 1.0
_RECOUNT_PAUSES_S = (0.01, 0.05, 0.2)


def _returns(message: DeliveredMessage) -> int:
    count = (message.header.properties.headers or {}).get("x-delivery-count")
    # Only on a redelivery is the header the broker's own, and not something that a producer made up.
    return max(count if isinstance(count, int) else 0, 1) if message.redelivered else 0


async def _get_checkpoint(channel: AbstractChannel, queue: Queue) -> bytes | None:
    """Puts it back, since its reader may die before it has saved another."""
    message = await channel.basic_get(layout.checkpoints(queue))
    if message.delivery_tag:
        await channel.basic_reject(message.delivery_tag, requeue=True)
    return message.body or None


async def _count_results(channel: AbstractChannel, queue: Queue) -> int:
    """The lock may come free an instant before the queue has taken back what the last consumer held."""
    declared = await channel.queue_declare(queue.name, passive=True)
    for pause_s in _RECOUNT_PAUSES_S:
        if not declared.consumer_count:
            break
        await asyncio.sleep(pause_s)
        declared = await channel.queue_declare(queue.name, passive=True)
    return declared.message_count or 0


class RabbitDataPlane:
    """The `DataPlane` of one RabbitMQ node or cluster."""

    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        self._locks_have_copies: bool | None = None
        self._renew_at_s = 0.0
        self._replica_probe = ReplicaProbe(pool)

    async def consume(
        self, queue: Queue, receive: Callable[[Delivered], None], *, prefetch: int = PREFETCH
    ) -> Consumer:
        lock = layout.consumer_lock(queue)
        own_lock = lock == queue.name
        async with self._lease(queue, "consume") if own_lock else self._locked(queue, "consume", lock) as lease:
            # Each delivery is a task. They start in order, and keep it because this never awaits.
            async def on_message(message: DeliveredMessage) -> None:
                lease.load.bytes += len(message.body)
                if not lease.lost.is_set():
                    receive(Delivered(message.body, message.delivery_tag or 0, _returns(message)))

            await lease.channel.basic_qos(prefetch_count=prefetch)
            if queue.carries == "frames":
                lease.checkpoint = await _get_checkpoint(lease.channel, queue)
                if not queue.lossless:
                    lease.backlog = (await lease.channel.queue_declare(queue.name, passive=True)).message_count or 0
            else:
                lease.backlog = await _count_results(lease.channel, queue)
            await lease.channel.basic_consume(queue.name, on_message, exclusive=own_lock)
            return lease

    async def produce(self, queue: Queue, *, exclusive: bool = True) -> Sender:
        lock = layout.producer_lock(queue)
        async with self._locked(queue, "publish", lock) if exclusive else self._lease(queue, "publish") as lease:
            return lease

    async def publish(self, tenant: str, keys: Sequence[str], body: bytes, *, persistent: bool) -> None:
        async with self._pool.call(), self._shared_channel(tenant) as channel:
            await channel.basic_publish(
                body,
                exchange=layout.RESULTS_EXCHANGE,
                routing_key=keys[0],
                # The broker routes by the keys in BCC too, which lets one message serve a batch of many streams.
                properties=properties(persistent=persistent, headers={"BCC": [*keys[1:]]} if keys[1:] else None),
            )

    async def offer(self, tenant: str, queues: Sequence[str], body: bytes) -> set[str]:
        async with self._pool.call():
            channel = await self._pool.shared_channel(tenant)
            sending = [
                channel.basic_publish(body, routing_key=each, properties=properties(persistent=True)) for each in queues
            ]
            answers = await asyncio.gather(*sending, return_exceptions=True)
            for answer in answers:
                if isinstance(answer, BaseException) and not isinstance(answer, DeliveryError):
                    raise answer
            full = {name for name, answer in zip(queues, answers, strict=True) if isinstance(answer, DeliveryError)}
            if full:
                await self._renew(channel)
            return full

    async def read_checkpoint(self, queue: Queue) -> bytes | None:
        async with self._pool.temporary_channel(queue.tenant) as channel:
            return await _get_checkpoint(channel, queue)

    async def save_checkpoint(self, queue: Queue, checkpoint: bytes) -> None:
        async with self._pool.call(), self._shared_channel(queue.tenant) as channel:
            await channel.basic_publish(
                checkpoint, routing_key=layout.checkpoints(queue), properties=properties(persistent=True)
            )

    async def ping(self) -> None:
        with contextlib.suppress(Missing):  # No gateway has made the tenant yet.
            async with self._pool.query_channel(DEFAULT_TENANT) as channel:
                await channel.basic_qos(prefetch_count=1)

    async def backlog(self, queue: Queue) -> QueueDepth:
        async with self._pool.query_channel(queue.tenant) as channel:
            declared = await channel.queue_declare(queue.name, passive=True)
        return QueueDepth(declared.message_count or 0, bool(declared.consumer_count))

    def lanes(self) -> list[LaneReport]:
        return self._pool.lanes()

    async def examine(self, *, throughput: bool) -> list[LaneCheck]:
        return await self._pool.examine(throughput=throughput)

    async def close(self) -> None:
        await self._replica_probe.close()
        await self._pool.close()

    @contextlib.asynccontextmanager
    async def _shared_channel(self, tenant: str) -> AsyncIterator[AbstractChannel]:
        channel = await self._pool.shared_channel(tenant)
        try:
            yield channel
        except DeliveryError:
            await self._renew(channel)
            raise

    async def _renew(self, channel: AbstractChannel) -> None:
        """On a cluster a refusal may be the channel's fault, as in `send`, so it is renewed now and then."""
        if self._locks_have_copies is not False and now_s() >= self._renew_at_s:
            self._renew_at_s = now_s() + _RENEWAL_S
            await self._pool.close_channel(channel)

    @contextlib.asynccontextmanager
    async def _locked(self, queue: Queue, purpose: Purpose, name: str) -> AsyncIterator[RabbitLease]:
        """A tenant cannot ask which kind of lock a queue has, so it tries first the kind that it last found."""
        expected = bool(self._locks_have_copies)
        for has_copies in (expected, not expected):
            names = await self._replica_probe.reachable(queue.tenant, layout.copies(name)) if has_copies else [name]
            if has_copies and len(names) < layout.LOCK_MAJORITY:
                continue
            async with self._lease(queue, purpose) as lease:
                lease.lock = Lock(names)
                try:
                    await lease.lock.take(lease.channel, lease.receive_feedback)
                except ChannelNotFoundEntity:
                    await lease.close()
                    continue
                self._locks_have_copies = has_copies
                yield lease
                return
        raise Missing("the queue does not exist on the broker")

    @contextlib.asynccontextmanager
    async def _lease(self, queue: Queue, purpose: Purpose) -> AsyncIterator[RabbitLease]:
        """A new channel, which stays open only if the block succeeds."""
        load = self._pool.loads.add(queue, purpose)
        try:
            async with self._pool.call():
                channel = await self._pool.channel(queue.tenant, purpose, load)
                lease = RabbitLease(self._pool, channel, load, self.save_checkpoint)
        except BaseException:
            self._pool.loads.remove(load)
            raise
        try:
            async with self._pool.call():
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
    """One plane for each independent broker in `urls`, by its name."""
    brokers = by_broker(urls)
    return {
        name: RabbitDataPlane(
            ConnectionPool(
                lanes, heartbeat_s=heartbeat_s, login=login, tls=tls, measured=measured, has_fallback=len(brokers) > 1
            )
        )
        for name, lanes in brokers.items()
    }
