"""A lease: the channel that does a stream's work, and holds its lock."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from aiormq import spec
from aiormq.abc import AbstractChannel

from dualplane.runtime.data.plane import PREFETCH, Full
from dualplane.runtime.data.rabbit import layout, locks
from dualplane.runtime.data.rabbit.layout import properties
from dualplane.runtime.data.rabbit.loads import LeaseLoad
from dualplane.runtime.data.rabbit.pool import Connections
from dualplane.schemas.errors import DualplaneError, Unavailable
from dualplane.schemas.wire.queues import Queue

_FEEDBACK_TIMEOUT_S = 1.0


class RabbitLease:
    def __init__(
        self,
        connections: Connections,
        channel: AbstractChannel,
        load: LeaseLoad,
        save_checkpoint: Callable[[Queue, bytes], Awaitable[None]],
    ) -> None:
        self.checkpoint: bytes | None = None
        self.backlog = 0
        self.lost = asyncio.Event()
        self.channel = channel
        self.lock: locks.Lock | None = None
        self._has_sent = False
        self._save_checkpoint = save_checkpoint
        self._connections = connections
        self.misplaced = load.misplaced
        self.load = load
        self._queue = load.queue
        self._feedback: bytes | None = None
        channel.closing.add_done_callback(lambda _: self.lost.set())
        channel.on_consumer_cancel_callbacks.add(self._on_cancel)

    async def _on_cancel(self, cancel: spec.Basic.Cancel) -> None:
        if not (self.lock and self.lock.outlasts(cancel.consumer_tag)):
            self.lost.set()

    async def save_checkpoint(self, checkpoint: bytes) -> None:
        """Not on the lease's own channel: a broker alarm stalls a connection that publishes."""
        self._check_held()
        await self._save_checkpoint(self._queue, checkpoint)
        async with self._connections.call():
            await self.channel.basic_qos(prefetch_count=PREFETCH)  # Changes nothing, but only an open channel answers.
        self._check_held()

    async def send_feedback(self, feedback: bytes) -> None:
        with contextlib.suppress(DualplaneError, TimeoutError):
            async with asyncio.timeout(_FEEDBACK_TIMEOUT_S), self._connections.call():
                channel = await self._connections.shared_channel(self._queue.tenant)
                await locks.tell_producer(channel, self._queue, feedback)

    def hear(self, feedback: bytes) -> None:
        self._feedback = feedback

    def take_feedback(self) -> bytes | None:
        feedback, self._feedback = self._feedback, None
        return feedback

    async def ack(self, tag: int) -> None:
        with contextlib.suppress(DualplaneError):
            async with self._connections.call():
                await self.channel.basic_ack(tag, multiple=True, wait=False)

    async def ack_one(self, tag: int) -> None:
        with contextlib.suppress(DualplaneError):
            async with self._connections.call():
                await self.channel.basic_ack(tag, multiple=False, wait=False)

    async def send(self, body: bytes, *, persistent: bool = False) -> None:
        self._check_held()
        self.load.bytes += len(body)
        try:
            async with self._connections.call():
                await self.channel.basic_publish(
                    body,
                    exchange=layout.FRAMES_EXCHANGE,
                    routing_key=self._queue.binding,
                    properties=properties(persistent=persistent),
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
        self._connections.loads.remove(self.load)
        await self._connections.close_channel(self.channel)

    def _check_held(self) -> None:
        if self.lost.is_set():
            raise Unavailable("the connection to RabbitMQ was lost")
