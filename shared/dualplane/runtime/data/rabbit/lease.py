"""A lease: the channel that does a stream's work, and holds its lock."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from aiormq import spec
from aiormq.abc import AbstractChannel
from aiormq.exceptions import DeliveryError
from pamqp.common import FieldTable

from dualplane.runtime.data.plane import PREFETCH, Full
from dualplane.runtime.data.rabbit import layout
from dualplane.runtime.data.rabbit.loads import LeaseLoad
from dualplane.runtime.data.rabbit.locks import Lock
from dualplane.runtime.data.rabbit.pool import ConnectionPool
from dualplane.schemas.errors import DualplaneError, Unavailable
from dualplane.schemas.wire.queues import Queue

_FEEDBACK_TIMEOUT_S = 1.0


class RabbitLease:
    """A `Consumer` or a `Sender` on RabbitMQ. It ends when its channel closes, or the broker cancels its lock."""

    def __init__(
        self,
        pool: ConnectionPool,
        channel: AbstractChannel,
        load: LeaseLoad,
        save_checkpoint: Callable[[Queue, bytes], Awaitable[None]],
    ) -> None:
        self.checkpoint: bytes | None = None
        self.backlog = 0
        self.lost = asyncio.Event()
        self.channel = channel
        self.lock: Lock | None = None
        self._has_sent = False
        self._save_checkpoint = save_checkpoint
        self._pool = pool
        self.misplaced = load.misplaced
        self.load = load
        self._queue = load.queue
        self._feedback: bytes | None = None
        channel.closing.add_done_callback(lambda _: self.lost.set())
        channel.on_consumer_cancel_callbacks.add(self._on_cancel)

    async def _on_cancel(self, cancel: spec.Basic.Cancel) -> None:
        if not (self.lock and self.lock.survives(cancel.consumer_tag)):
            self.lost.set()

    async def save_checkpoint(self, checkpoint: bytes) -> None:
        """Not on the lease's own channel: a broker alarm stalls a connection that publishes."""
        self._check_held()
        await self._save_checkpoint(self._queue, checkpoint)
        async with self._pool.call():
            await self.channel.basic_qos(prefetch_count=PREFETCH)  # Changes nothing, but only an open channel answers.
        self._check_held()

    async def send_feedback(self, feedback: bytes) -> None:
        with contextlib.suppress(DualplaneError, TimeoutError):
            async with asyncio.timeout(_FEEDBACK_TIMEOUT_S), self._pool.call():
                channel = await self._pool.shared_channel(self._queue.tenant)
                await _publish_feedback(channel, self._queue, feedback)

    def receive_feedback(self, feedback: bytes) -> None:
        self._feedback = feedback

    def take_feedback(self) -> bytes | None:
        feedback, self._feedback = self._feedback, None
        return feedback

    async def ack(self, tag: int) -> None:
        await self._ack(tag, multiple=True)

    async def ack_one(self, tag: int) -> None:
        await self._ack(tag, multiple=False)

    async def send(self, body: bytes, *, persistent: bool = False) -> None:
        self._check_held()
        self.load.bytes += len(body)
        try:
            async with self._pool.call():
                await self.channel.basic_publish(
                    body,
                    exchange=layout.FRAMES_EXCHANGE,
                    routing_key=self._queue.binding,
                    properties=layout.properties(persistent=persistent),
                    mandatory=True,  # Or a frame for a deleted queue would be confirmed.
                )
        except Full:
            # A channel of RabbitMQ 3.10 that first meets a queue while it has no leader is refused for good.
            if not self._has_sent and (self.lock is None or self.lock.has_copies):
                self.lost.set()
            raise
        self._has_sent = True

    async def close(self) -> None:
        self.lost.set()
        self._pool.loads.remove(self.load)
        await self._pool.close_channel(self.channel)

    async def _ack(self, tag: int, *, multiple: bool) -> None:
        with contextlib.suppress(DualplaneError):
            async with self._pool.call():
                await self.channel.basic_ack(tag, multiple=multiple, wait=False)

    def _check_held(self) -> None:
        if self.lost.is_set():
            raise Unavailable("the connection to RabbitMQ was lost")


async def _publish_feedback(channel: AbstractChannel, queue: Queue, body: bytes) -> None:
    lock = layout.producer_lock(queue)
    headers: FieldTable = {"BCC": [*layout.copies(lock)]}
    with contextlib.suppress(DeliveryError):  # From a copy whose node is down. The others have it.
        await channel.basic_publish(
            body, routing_key=lock, properties=layout.properties(persistent=False, headers=headers)
        )


async def get_checkpoint(channel: AbstractChannel, queue: Queue) -> bytes | None:
    """Puts it back, since its reader may die before it has saved another."""
    message = await channel.basic_get(layout.checkpoints(queue))
    if message.delivery_tag:
        await channel.basic_reject(message.delivery_tag, requeue=True)
    return message.body or None


async def put_checkpoint(channel: AbstractChannel, queue: Queue, checkpoint: bytes) -> None:
    await channel.basic_publish(
        checkpoint, routing_key=layout.checkpoints(queue), properties=layout.properties(persistent=True)
    )
