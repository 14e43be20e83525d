"""One client's view of the in-memory broker."""

import asyncio
from collections.abc import Callable, Sequence

from dualplane.runtime.data.plane import PREFETCH, Consumer, Delivered, Full, Locked, QueueDepth, Sender
from dualplane.runtime.memory.broker import MemoryBroker, MemoryQueue, StoredMessage
from dualplane.schemas.control.checkup import LaneCheck
from dualplane.schemas.control.heartbeat import LaneReport
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.wire.queues import Queue


class _Lease:
    def __init__(self, plane: "MemoryDataPlane", queue: MemoryQueue) -> None:
        self.lost = asyncio.Event()
        self.misplaced = asyncio.Event()
        self.checkpoint: bytes | None = None
        self.backlog = 0
        self._plane = plane
        self._queue = queue
        plane.leases.append(self)

    def end(self) -> None:
        if not self.lost.is_set():
            self.lost.set()
            self._queue.release(self)
            self._plane.leases.remove(self)

    async def ack(self, tag: int) -> None:
        if not self.lost.is_set():
            self._queue.ack(self, tag)

    async def ack_one(self, tag: int) -> None:
        if not self.lost.is_set():
            self._queue.ack_one(self, tag)

    async def send_feedback(self, feedback: bytes) -> None:
        self._queue.feedback = feedback

    def take_feedback(self) -> bytes | None:
        if self._queue.producer is not self:
            return None
        feedback, self._queue.feedback = self._queue.feedback, None
        return feedback

    async def save_checkpoint(self, checkpoint: bytes) -> None:
        await self._plane.round_trip()
        if self.lost.is_set():
            raise Unavailable("the connection to the broker was lost")
        self._queue.checkpoint = checkpoint

    async def send(self, body: bytes, *, persistent: bool = False) -> None:
        await self._plane.round_trip()
        queue = self._plane.broker.find(self._queue.spec)
        if self.lost.is_set():
            raise Unavailable("the connection to the broker was lost")
        if not queue.offer(StoredMessage(body, persistent)):
            raise Full("the queue is full")

    async def close(self) -> None:
        self.end()


class MemoryDataPlane:
    """The `DataPlane` of a `MemoryBroker`."""

    def __init__(self, broker: MemoryBroker) -> None:
        self.broker = broker
        self.leases: list[_Lease] = []

    async def consume(
        self, queue: Queue, receive: Callable[[Delivered], None], *, prefetch: int = PREFETCH
    ) -> Consumer:
        await self.round_trip()
        found = self.broker.find(queue)
        if found.is_locked:
            raise Locked("someone else holds the queue")
        lease = _Lease(self, found)
        lease.checkpoint = found.checkpoint or None
        lease.backlog = 0 if queue.lossless and queue.carries == "frames" else len(found.ready)

        def arrive(delivered: Delivered) -> None:
            if not lease.lost.is_set():
                receive(delivered)

        def send(delivered: Delivered) -> None:
            asyncio.get_running_loop().call_soon(arrive, delivered)

        found.attach(lease, send, prefetch)
        return lease

    async def produce(self, queue: Queue, *, exclusive: bool = True) -> Sender:
        await self.round_trip()
        found = self.broker.find(queue)
        if exclusive and found.producer:
            raise Locked("someone else holds the queue")
        lease = _Lease(self, found)
        if exclusive:
            found.producer = lease
        return lease

    async def publish(self, tenant: str, keys: Sequence[str], body: bytes, *, persistent: bool) -> None:
        await self.round_trip()
        self.broker.route(tenant, keys, StoredMessage(body, persistent))

    async def offer(self, tenant: str, queues: Sequence[str], body: bytes) -> set[str]:
        await self.round_trip()
        return self.broker.offer(tenant, queues, StoredMessage(body, True))

    async def read_checkpoint(self, queue: Queue) -> bytes | None:
        await self.round_trip()
        return self.broker.find(queue).checkpoint or None

    async def save_checkpoint(self, queue: Queue, checkpoint: bytes) -> None:
        await self.round_trip()
        self.broker.find(queue).checkpoint = checkpoint

    async def ping(self) -> None:
        await self.round_trip()

    async def backlog(self, queue: Queue) -> QueueDepth:
        await self.round_trip()
        found = self.broker.find(queue)
        return QueueDepth(len(found.ready), bool(found.consumers))

    async def examine(self, *, throughput: bool) -> list[LaneCheck]:
        return []

    def lanes(self) -> list[LaneReport]:
        return []

    async def close(self) -> None:
        for lease in list(self.leases):
            lease.end()

    async def round_trip(self) -> None:
        await asyncio.sleep(0)
