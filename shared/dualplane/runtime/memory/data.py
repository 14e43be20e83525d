"""The data plane in memory: queues with bounds, leases, acknowledgement and redelivery."""

import asyncio
import functools
import itertools
import random
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dualplane.runtime.data.plane import (
    PREFETCH,
    Binding,
    BrokerNode,
    Caps,
    Consumer,
    Delivered,
    Full,
    Locked,
    Missing,
    Permission,
    Permissions,
    QueueContents,
    QueueDepth,
    Sender,
)
from dualplane.runtime.service.timing import now_s
from dualplane.schemas.control.checkup import LaneCheck
from dualplane.schemas.control.heartbeat import Alarm, LaneReport
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.records.cluster import BrokerCapacityRecord
from dualplane.schemas.wire.queues import LOSS_SHOWN_S, Queue, QueueGroup, QueueLimit


class StoredMessage(NamedTuple):
    """A message in a queue."""

    body: bytes
    persistent: bool
    position: int = 0
    returns: int = 0


@dataclass
class _Consumer:
    receive: Callable[[Delivered], None]
    prefetch: int
    unacked: dict[int, StoredMessage] = field(default_factory=dict)


@dataclass
class MemoryQueue:
    """One queue. Like a real one it would serve several consumers in turn, and only the lock keeps them to one."""

    spec: Queue
    cap: QueueLimit | None = None
    disorder: random.Random | None = None
    keys: set[str] = field(default_factory=set)
    """Those that lead results to it."""
    ready: deque[StoredMessage] = field(default_factory=deque)
    ready_bytes: int = 0
    shed_s: float | None = None
    checkpoint: bytes | None = None
    feedback: bytes | None = None
    consumers: dict["MemoryLease", _Consumer] = field(default_factory=dict)
    producer: "MemoryLease | None" = None
    counter: "itertools.count[int]" = field(default_factory=lambda: itertools.count(1))

    @property
    def is_locked(self) -> bool:
        return bool(self.consumers)

    @property
    def max_bytes(self) -> int:
        return min(self.spec.max_bytes, (self.cap or self.spec).max_bytes)

    def offer(self, message: StoredMessage) -> bool:
        if self.spec.lossless and self._over_limit():
            return False
        self.ready.append(StoredMessage(message.body, message.persistent, next(self.counter)))
        self.ready_bytes += len(message.body)
        self._deliver()
        self.shed()
        return True

    def shed(self) -> None:
        while self.ready and not self.spec.lossless and self._over_limit():
            self._pop()
            if self.spec.notes_shedding:
                self.shed_s = now_s()

    def attach(self, holder: "MemoryLease", receive: Callable[[Delivered], None]) -> None:
        self.consumers[holder] = _Consumer(receive, prefetch=0)

    def set_prefetch(self, holder: "MemoryLease", prefetch: int) -> None:
        self.consumers[holder].prefetch = prefetch
        self._deliver()

    def ack(self, holder: "MemoryLease", tag: int, *, multiple: bool = True) -> None:
        unacked = self.consumers[holder].unacked
        for done in [held for held in unacked if held <= tag] if multiple else [tag]:
            unacked.pop(done, None)
        self._deliver()

    def release(self, holder: "MemoryLease") -> None:
        if self.producer is holder:
            self.producer = None
        if consumer := self.consumers.pop(holder, None):
            returned = [
                message._replace(returns=message.returns + 1 if self.spec.lossless else 1)
                for message in consumer.unacked.values()
            ]
            self._put_back(returned)
            self.ready_bytes += sum(len(message.body) for message in returned)
            self._deliver()

    def end_leases(self) -> None:
        for holder in (*self.consumers, self.producer):
            if holder:
                holder.end()

    def restart(self) -> None:
        self.end_leases()
        self.ready = deque(message for message in self.ready if message.persistent or self.spec.is_persistent)
        self.ready_bytes = sum(len(message.body) for message in self.ready)

    def _put_back(self, returned: list[StoredMessage]) -> None:
        """As on RabbitMQ, a durable subscription's go behind those that were returned before them."""
        again = [*itertools.takewhile(lambda message: message.returns, self.ready), *returned]
        if self.spec.carries == "results" and self.disorder:
            self.disorder.shuffle(again)
        elif self.spec.carries == "frames" or not self.spec.lossless:
            again.sort(key=lambda message: message.position)
        self.ready = deque([*again, *(message for message in self.ready if not message.returns)])

    def _deliver(self) -> None:
        consumers = self.consumers.values()
        while self.ready and (free := [each for each in consumers if len(each.unacked) < each.prefetch]):
            tag = next(self.counter)
            consumer = free[self.ready[0].position % len(free)]
            message = consumer.unacked[tag] = self._pop()
            consumer.receive(Delivered(message.body, tag, message.returns))

    def _pop(self) -> StoredMessage:
        message = self.ready.popleft()
        self.ready_bytes -= len(message.body)
        return message

    def _over_limit(self) -> bool:
        bounds = (self.spec.max_messages, self.cap and self.cap.max_messages)
        too_many = any(len(self.ready) > limit for limit in bounds if limit)
        return too_many or self.ready_bytes > self.max_bytes


class MemoryBroker:
    """A broker in memory, which is also its own `Topology`. It lists users, though its clients do not log in."""

    def __init__(self, disorder: random.Random | None = None) -> None:
        """With `disorder`, results queues give their returned messages in any order."""
        self._disorder = disorder
        self._tenants: dict[str, dict[str, MemoryQueue]] = {}
        self._caps: Caps = {}
        self.capacity = BrokerCapacityRecord(memory_bytes=2**33, disk_bytes=2**40)
        """What it claims to have."""
        self._users: set[str] = set()
        self._permissions: Permissions = {}

    def find(self, queue: Queue) -> MemoryQueue:
        return self._named(queue.tenant, queue.name)

    def route(self, tenant: str, keys: Sequence[str], message: StoredMessage) -> None:
        taken = [
            queue.offer(message)
            for queue in self._queues(tenant).values()
            if any(_topic_matches(bound, key) for bound in queue.keys for key in keys)
        ]
        if not all(taken):
            raise Full("the queue is full")

    def offer(self, tenant: str, names: Sequence[str], message: StoredMessage) -> set[str]:
        queues = self._queues(tenant)
        return {name for name in names if name in queues and not queues[name].offer(message)}

    def restart(self) -> None:
        for queues in self._tenants.values():
            for queue in queues.values():
                queue.restart()

    async def add_tenant(self, tenant: str) -> None:
        self._tenants.setdefault(tenant, {})

    async def remove_tenant(self, tenant: str) -> None:
        self._caps = {key: cap for key, cap in self._caps.items() if key[0] != tenant}
        self._permissions = {key: each for key, each in self._permissions.items() if key[1] != tenant}
        for queue in self._tenants.pop(tenant, {}).values():
            queue.end_leases()

    async def declare(self, queue: Queue, bindings: Sequence[Binding] | None = None) -> None:
        if queue.carries == "frames":
            await self.rebind(queue.tenant, add=bindings or (), remove=())
        declared = self._queues(queue.tenant).setdefault(
            queue.name, MemoryQueue(queue, self._cap_of(queue), self._disorder)
        )
        if queue.carries == "results":
            declared.keys.update([queue.binding] if bindings is None else (each.key for each in bindings))

    async def rebind(self, tenant: str, *, add: Sequence[Binding], remove: Sequence[Binding]) -> None:
        for name, key in add:
            self._named(tenant, name).keys.add(key)
        for name, key in remove:
            if found := self._queues(tenant).get(name):
                found.keys.discard(key)

    async def bindings(self, tenant: str) -> list[set[Binding]]:
        return [{Binding(name, key) for name, queue in self._queues(tenant).items() for key in queue.keys}]

    async def contents(self, queue: Queue) -> list[QueueContents]:
        found = self.find(queue)
        unacknowledged = sum(len(consumer.unacked) for consumer in found.consumers.values())
        return [QueueContents(len(found.ready), found.ready_bytes, found.max_bytes, found.is_locked, unacknowledged)]

    async def has_shed(self, queue: Queue) -> bool:
        shed_s = self.find(queue).shed_s
        return shed_s is not None and now_s() - shed_s < LOSS_SHOWN_S

    async def delete(self, queue: Queue) -> None:
        if found := self._tenants.get(queue.tenant, {}).pop(queue.name, None):
            found.end_leases()

    async def missing_queues(self, tenant: str, queues: Sequence[Queue]) -> list[Queue]:
        present = self._queues(tenant)
        return [queue for queue in queues if queue.name not in present]

    async def cap(self, tenant: str, group: QueueGroup, cap: QueueLimit | None) -> None:
        queues = self._queues(tenant)
        self._caps.pop((tenant, group), None)
        self._caps |= {(tenant, group): cap} if cap else {}
        for queue in queues.values():
            queue.cap = self._cap_of(queue.spec)
            queue.shed()

    async def lift_ack_timeout(self, tenants: Sequence[str]) -> None:
        pass

    async def caps(self) -> list[Caps]:
        return [dict(self._caps)]

    async def nodes(self) -> list[BrokerNode]:
        return [BrokerNode(self.capacity)]

    async def count_temporary_queues(self, tenant: str) -> int:
        return sum(queue.spec.group == "passing" for queue in self._queues(tenant).values())

    async def add_user(self, username: str, password: str) -> None:
        self._users.add(username)

    async def permit(self, username: str, tenant: str, permission: Permission, *, disconnect: bool) -> None:
        self._permissions[username, tenant] = permission

    async def permissions(self, username: str | None = None) -> list[Permissions]:
        return [{key: each for key, each in self._permissions.items() if username in (None, key[0])}]

    async def alarms(self) -> list[Alarm]:
        return []

    async def users(self) -> list[str]:
        return sorted(self._users)

    async def revoke(self, username: str) -> None:
        self._users.discard(username)
        self._permissions = {key: each for key, each in self._permissions.items() if key[0] != username}

    async def close(self) -> None:
        pass

    def _named(self, tenant: str, name: str) -> MemoryQueue:
        if found := self._queues(tenant).get(name):
            return found
        raise Missing("the queue does not exist on the broker")

    def _cap_of(self, queue: Queue) -> QueueLimit | None:
        if (large := self._caps.get((queue.tenant, "large"))) and queue.name in large.queues:
            return large
        caps = (self._caps.get((queue.tenant, group)) for group in (queue.group, queue.subgroup) if group)
        return next(filter(None, caps), None)

    def _queues(self, tenant: str) -> dict[str, MemoryQueue]:
        if tenant not in self._tenants:
            raise Missing("the broker has no such tenant")
        return self._tenants[tenant]


@functools.lru_cache(4096)
def _topic_matches(binding: str, key: str) -> bool:
    wanted, words = binding.split("."), key.split(".")
    return len(wanted) == len(words) and all(want in ("*", word) for want, word in zip(wanted, words, strict=True))


class MemoryLease:
    """A `Consumer` or a `Sender` on a `MemoryBroker`."""

    def __init__(self, plane: "MemoryDataPlane", queue: MemoryQueue) -> None:
        self.lost = asyncio.Event()
        self.misplaced = asyncio.Event()
        self.checkpoint: bytes | None = None
        self.backlog = 0
        self.on_end: Callable[[], None] = lambda: None
        self._plane = plane
        self._queue = queue
        plane.leases.append(self)

    def start(self, prefetch: int) -> None:
        """Lets a consumer's messages come."""
        if not self.lost.is_set():
            spec = self._queue.spec
            self.backlog = 0 if spec.lossless and spec.carries == "frames" else len(self._queue.ready)
            self._queue.set_prefetch(self, prefetch)

    def end(self) -> None:
        if not self.lost.is_set():
            self.lost.set()
            self._queue.release(self)
            self._plane.leases.remove(self)
            self.on_end()

    async def ack(self, tag: int, *, multiple: bool = True) -> None:
        if not self.lost.is_set():
            self._queue.ack(self, tag, multiple=multiple)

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
        self.leases: list[MemoryLease] = []

    async def consume(
        self, queue: Queue, receive: Callable[[Delivered], None], *, prefetch: int = PREFETCH
    ) -> Consumer:
        def arrive(delivered: Delivered) -> None:
            if not lease.lost.is_set():
                receive(delivered)

        def send(delivered: Delivered) -> None:
            asyncio.get_running_loop().call_soon(arrive, delivered)

        lease = await self.lock(queue, send)
        lease.start(prefetch)
        return lease

    async def lock(self, queue: Queue, send: Callable[[Delivered], None]) -> MemoryLease:
        """Takes the consumer's lease. Once that is started, the queue calls `send` in the midst of its own work."""
        await self.round_trip()
        found = self.broker.find(queue)
        if found.is_locked:
            raise Locked("someone else holds the queue")
        lease = MemoryLease(self, found)
        lease.checkpoint = found.checkpoint or None
        found.attach(lease, send)
        return lease

    async def produce(self, queue: Queue, *, exclusive: bool = True) -> Sender:
        await self.round_trip()
        found = self.broker.find(queue)
        if exclusive and found.producer:
            raise Locked("someone else holds the queue")
        lease = MemoryLease(self, found)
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
