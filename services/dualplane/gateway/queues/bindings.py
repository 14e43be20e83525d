"""Keeps each durable subscription and output bound to just the streams that its pattern matches.

The broker matches whole names only, so a partial pattern such as `till-*` takes one binding for each stream.
"""

import contextlib
from collections.abc import Iterator
from functools import lru_cache

from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.runtime.control.store import Store
from dualplane.runtime.data.brokers import BROKER_FAILURES
from dualplane.runtime.data.plane import Binding, Missing, Topology
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.names import is_internal, is_partial, matches, routing_key, tenant_of
from dualplane.schemas.records.base import DesiredRecord
from dualplane.schemas.records.cluster import OutputRecord, StreamRecord, SubscriptionRecord
from dualplane.schemas.wire.queues import Queue, durable_queue, frame_queue, selection_queue

ReaderRecord = SubscriptionRecord | OutputRecord
"""What has a queue for the results of the streams that match its pattern."""


def queue_of(record: DesiredRecord | None) -> Queue | None:
    if isinstance(record, StreamRecord):
        return frame_queue(record.name, record.spec.delivery)
    if isinstance(record, SubscriptionRecord):
        return durable_queue(record.name, record.pattern)
    if isinstance(record, OutputRecord):
        return selection_queue(record.name, record.selection)
    return None


def required_queue(record: DesiredRecord) -> Queue:
    queue = queue_of(record)
    assert queue is not None
    return queue


@lru_cache(maxsize=1024)  # Every repair asks again for each queue.
def keys_for(queue: Queue, pattern: str, streams: frozenset[str]) -> frozenset[str]:
    if not is_partial(pattern):
        return frozenset([queue.binding])
    return frozenset(_key(queue, stream) for stream in streams if matches(pattern, stream))


def reader_records(records: Records, tenant: str) -> Iterator[ReaderRecord]:
    yield from (each for each in records.of(SubscriptionRecord).values() if tenant_of(each.name) == tenant)
    yield from (each for each in records.of(OutputRecord).values() if tenant_of(each.name) == tenant)


def _key(queue: Queue, stream: str) -> str:
    return queue.binding.removesuffix("*") + routing_key(stream)


class Bindings:
    """Binds readers' queues to streams.

    Gateways share no lock. Each binds, writes, reads the store and binds again, so one of two sees both writes.
    """

    def __init__(self, store: Store, membership: Membership, topology: Topology) -> None:
        self._store = store
        self._records = store.records
        self._membership = membership
        self._topology = topology
        self._unused: dict[str, set[Binding]] = {}
        """By tenant, those of no known stream, as the last repair found them."""

    def of(self, record: DesiredRecord) -> list[Binding]:
        """Those that lead a stream's results to where they are kept, or that lead to a reader's queue."""
        tenant = tenant_of(record.name)
        if isinstance(record, StreamRecord):
            partial = (each for each in reader_records(self._records, tenant) if is_partial(each.pattern))
            queues = (required_queue(each) for each in partial if matches(each.pattern, record.name))
            return [Binding(queue.name, _key(queue, record.name)) for queue in queues]
        if isinstance(record, ReaderRecord):
            queue = required_queue(record)
            return [Binding(queue.name, key) for key in sorted(keys_for(queue, record.pattern, self._streams(tenant)))]
        return []

    async def after_write(self, old: DesiredRecord | None, new: DesiredRecord) -> None:
        """Call once `new` is stored. What fails here is left to the next repair."""
        if is_internal(new.name):
            return
        with contextlib.suppress(*BROKER_FAILURES):
            await self._store.refresh()
            wanted = self.of(new)
            keeps_queue = isinstance(old, ReaderRecord) and required_queue(old).name == required_queue(new).name
            outdated = set(self.of(old)).difference(wanted) if old and keeps_queue else set()
            await self._topology.rebind(tenant_of(new.name), add=wanted, remove=sorted(outdated))

    async def repair(self, tenant: str) -> None:
        if not any(reader_records(self._records, tenant)):
            self._unused.pop(tenant, None)
            return
        brokers = await self._topology.bindings(tenant)
        surplus = await self._surplus(tenant, set[Binding]().union(*brokers))
        await self._rebind(tenant, brokers, surplus)
        if surplus:
            with contextlib.suppress(Unavailable):  # Another gateway may have come to want one of them meanwhile.
                await self._store.refresh()
                await self._rebind(tenant, await self._topology.bindings(tenant), set())

    async def _rebind(self, tenant: str, brokers: list[set[Binding]], surplus: set[Binding]) -> None:
        everywhere = set.intersection(*brokers)
        for queue, wanted in self._wanted(tenant).items():
            remove = sorted(each for each in surplus if each.queue == queue)
            # With a removal all of them, for a broker that was not listed.
            if (add := sorted(wanted if remove else wanted - everywhere)) or remove:
                with contextlib.suppress(Missing):  # It was just deleted, or the next repair declares it.
                    await self._topology.rebind(tenant, add=add, remove=remove)

    async def _surplus(self, tenant: str, present: set[Binding]) -> set[Binding]:
        """One of no known stream gets a second look: its stream may be about to be stored, or have results to come."""
        unused_before, self._unused[tenant] = self._unused.get(tenant, set()), set()
        if not self._unwanted(tenant, present):
            return set()
        try:
            await self._store.refresh()
        except Unavailable:
            return set()
        known = {"*", *map(routing_key, self._streams(tenant))}
        unwanted = self._unwanted(tenant, present)
        self._unused[tenant] = {each for each in unwanted if each.key.rpartition(".")[2] not in known}
        return unwanted - (self._unused[tenant] - unused_before)

    def _unwanted(self, tenant: str, present: set[Binding]) -> set[Binding]:
        wanted = self._wanted(tenant)
        return {each for each in present if each.queue in wanted and each not in wanted[each.queue]}

    def _wanted(self, tenant: str) -> dict[str, set[Binding]]:
        """By the queue's name."""
        streams = self._streams(tenant)
        patterns = {required_queue(each): each.pattern for each in reader_records(self._records, tenant)}
        return {
            queue.name: {Binding(queue.name, key) for key in keys_for(queue, pattern, streams)}
            for queue, pattern in patterns.items()
        }

    def _streams(self, tenant: str) -> frozenset[str]:
        """Also those that are no longer stored, while a worker or an ingest service may still send for them."""
        running = (stream for member in self._membership.members() for stream in member.streams)
        return frozenset(name for name in (*self._records.of(StreamRecord), *running) if tenant_of(name) == tenant)
