"""A lease is the channel that does a stream's work, and holds the lock that keeps out a second holder."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial

from aiormq import spec
from aiormq.abc import AbstractChannel, DeliveredMessage

from dualplane.runtime.data.plane import PREFETCH, Full, Missing
from dualplane.runtime.data.rabbit import layout
from dualplane.runtime.data.rabbit.errors import broker_call
from dualplane.runtime.data.rabbit.pool import ConnectionPool, LeaseLoad
from dualplane.runtime.service.timing import cancel_all, now_s
from dualplane.schemas.errors import DualplaneError, Unavailable
from dualplane.schemas.wire.queues import Queue

_PROBE_TIMEOUT_S = 75.0
"""Longer than the broker blocks: a blocked channel cannot be closed without its connection."""
_STRAGGLER_WAIT_S = 0.2
_SAME_OUTAGE_S = 5.0
_ELECTION_S = 1.0
"""RabbitMQ closes the whole connection of whoever asks a queue without a leader for its checkpoint."""

_FEEDBACK_TIMEOUT_S = 1.0


class Lock:
    """An exclusive consumer on one queue, or, on a cluster, on most of its copies."""

    def __init__(self, names: list[str]) -> None:
        self.has_copies = len(names) > 1
        self._held = [*names]

    async def take(self, channel: AbstractChannel, receive: Callable[[bytes], None]) -> None:
        """Always in the same order, so that of two rivals one wins. `receive` gets what is sent to the holder."""

        async def on_message(name: str, message: DeliveredMessage) -> None:
            if self._held[:1] == [name]:  # Every copy gets it.
                receive(message.body)

        for name in [*self._held]:
            await channel.basic_consume(name, partial(on_message, name), exclusive=True, no_ack=True, consumer_tag=name)

    def survives(self, cancelled_tag: str | None) -> bool:
        """Whether the broker has ended only a consumer that the lock can do without."""
        if cancelled_tag not in self._held:
            return False
        self._held.remove(cancelled_tag)
        return len(self._held) >= layout.LOCK_MAJORITY


class ReplicaProbe:
    """Finds the copies of a lock whose nodes are up.

    RabbitMQ 4.2 blocks a channel for a minute when it names a classic queue whose node is down, and the channel
    keeps its locks meanwhile. So each copy is first tried on a channel that holds nothing.
    """

    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        self._probes: dict[tuple[str, str], asyncio.Task[bool]] = {}
        self._degraded_until_s = 0.0
        self._elected_s = 0.0

    async def reachable(self, tenant: str, copies: list[str]) -> list[str]:
        """In their order. When a node may just have gone, it returns once the queues should have new leaders."""
        found = await self._answering(tenant, copies)
        if layout.LOCK_MAJORITY <= len(found) < len(copies):
            if now_s() > self._degraded_until_s:
                self._elected_s = now_s() + _ELECTION_S
            self._degraded_until_s = now_s() + _SAME_OUTAGE_S
            await asyncio.sleep(max(self._elected_s - now_s(), 0))
        return found

    async def _answering(self, tenant: str, copies: list[str]) -> list[str]:
        """Once a majority has answered, it waits only a moment for the rest."""
        probes = {copy: self._probe_of(tenant, copy) for copy in copies}

        def found() -> list[str]:
            return [copy for copy, probe in probes.items() if probe.done() and probe.result()]

        async with self._pool.call():
            while pending := [probe for probe in probes.values() if not probe.done()]:
                if len(found()) >= layout.LOCK_MAJORITY:
                    await asyncio.wait(pending, timeout=_STRAGGLER_WAIT_S)
                    break
                if len(found()) + len(pending) < layout.LOCK_MAJORITY:
                    break
                await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            return found()

    async def close(self) -> None:
        await cancel_all(self._probes.values())

    def _probe_of(self, tenant: str, copy: str) -> asyncio.Task[bool]:
        """One at a time for each copy, which bounds the blocked channels."""
        key = (tenant, copy)

        def forget(probe: asyncio.Task[bool]) -> None:
            del self._probes[key]
            if not probe.cancelled():
                probe.exception()  # Of no interest once nobody waits for it.

        if key not in self._probes:
            self._probes[key] = asyncio.create_task(self._probe(tenant, copy))
            self._probes[key].add_done_callback(forget)
        return self._probes[key]

    async def _probe(self, tenant: str, copy: str) -> bool:
        async with self._pool.call():
            channel = await self._pool.channel(tenant, "consume")
        try:
            async with broker_call(f"the node of {copy}", _PROBE_TIMEOUT_S):
                await channel.basic_get(copy)  # Needs only the right to read, and closing puts a message back.
        except Missing:
            return False
        await self._pool.close_channel(channel)
        return True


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
        lock = layout.producer_lock(self._queue)
        properties = layout.properties(persistent=False, headers={"BCC": [*layout.copies(lock)]})
        with contextlib.suppress(DualplaneError, TimeoutError):  # A copy whose node is down refuses. The others get it.
            async with asyncio.timeout(_FEEDBACK_TIMEOUT_S), self._pool.call():
                channel = await self._pool.shared_channel(self._queue.tenant)
                await channel.basic_publish(feedback, routing_key=lock, properties=properties)

    def receive_feedback(self, feedback: bytes) -> None:
        self._feedback = feedback

    def take_feedback(self) -> bytes | None:
        feedback, self._feedback = self._feedback, None
        return feedback

    async def ack(self, tag: int, *, multiple: bool = True) -> None:
        with contextlib.suppress(DualplaneError):
            async with self._pool.call():
                await self.channel.basic_ack(tag, multiple=multiple, wait=False)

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

    def _check_held(self) -> None:
        if self.lost.is_set():
            raise Unavailable("the connection to RabbitMQ was lost")
