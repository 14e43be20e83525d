"""Declares and deletes the queues that belong to records, and the temporary ones of subscribers."""

import asyncio
import contextlib
import logging
from collections.abc import Iterable

from dualplane.gateway.queues.bindings import Bindings, ReaderRecord, queue_of, reader_records, required_queue
from dualplane.gateway.queues.caps import QueueCaps
from dualplane.gateway.queues.history import HistoryQueues
from dualplane.gateway.queues.retirement import copy_checkpoint, finish_queue
from dualplane.policy.cluster.membership import Membership
from dualplane.policy.tenancy.entitlements import tenant_specs
from dualplane.runtime.control.store import Store
from dualplane.runtime.data.brokers import BROKER_FAILURES, DataPlanes, on_each
from dualplane.runtime.data.plane import Missing, Topology
from dualplane.runtime.service.timing import wall_s
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.names import DEFAULT_TENANT, is_internal, tenant_of
from dualplane.schemas.records.base import DesiredRecord
from dualplane.schemas.records.cluster import OutputRecord, RetiredOutput, RetiredQueue, StreamRecord, TenantRecord
from dualplane.schemas.site.outputs import Selection
from dualplane.schemas.wire.queues import Queue, frame_queue, selection_queue

log = logging.getLogger(__name__)


def retires_frame_queue(old: DesiredRecord | None, new: DesiredRecord | None) -> bool:
    """Whether the change does away with the queue of a stream that someone may subscribe to."""
    return isinstance(old, StreamRecord) and not is_internal(old.name) and queue_of(old) != queue_of(new)


def _is_rerouted(old: DesiredRecord | None, new: DesiredRecord) -> bool:
    old_pattern, new_pattern = (each.pattern if isinstance(each, ReaderRecord) else None for each in (old, new))
    return queue_of(old) != queue_of(new) or old_pattern != new_pattern


class QueueManager:
    """The brokers' side of each change to the desired state.

    A queue is declared before its record is written and deleted after, so that nobody is sent to one that is not there.
    """

    def __init__(
        self, store: Store, membership: Membership, topology: Topology, data: DataPlanes, *, keep_history: bool = True
    ) -> None:
        self.history = HistoryQueues(store, topology, data, is_kept=keep_history)
        self.bindings = Bindings(store, membership, topology)
        self.caps = QueueCaps(store, membership, topology, keep_history=keep_history)
        self._store = store
        self._topology = topology
        self._data = data
        self.lost_outputs: dict[str, float] = {}
        """When each output's queue was found to be lost, until that is stored."""
        self.outputs_changed = asyncio.Event()

    async def before_write(self, old: DesiredRecord | None, new: DesiredRecord | None) -> None:
        old_queue, new_queue = queue_of(old), queue_of(new)
        if old_queue and old_queue.lossless and old_queue != new_queue:
            # A broker that is down would keep the queue for ever, and a full subscription holds back its streams.
            await on_each(self._data, lambda plane: plane.ping(), ())
        if isinstance(new, TenantRecord):
            await self._topology.add_tenant(new.name)
            if new.name in tenant_specs(self._store.records):
                await self.restore(new.name, ())
            else:
                await self.history.add_tenant(new.name)
        if isinstance(old, OutputRecord) and not new:
            earlier = self._store.records.of(RetiredOutput).get(old.name)
            selections = (*(earlier.unused_by(old) if earlier else ()), *old.selections)
            await self._store.put(RetiredOutput(name=old.name, selections=selections, at=wall_s()))
        if new and _is_rerouted(old, new):
            await self._declare(new)
        if old_queue and new_queue and retires_frame_queue(old, new):
            await copy_checkpoint(self._data, old_queue, new_queue)

    async def after_write(self, old: DesiredRecord | None, new: DesiredRecord | None) -> None:
        """A stream's retired queue is left to `delete_retired`."""
        if new and _is_rerouted(old, new):
            await self.bindings.after_write(old, new)
        if isinstance(old, OutputRecord):  # Its queues stay until the outputs service is done with them.
            with contextlib.suppress(*BROKER_FAILURES):  # The `OutputsController` does it again.
                for selection in new.earlier if isinstance(new, OutputRecord) else old.selections:
                    await self.stop_filling(old.name, selection)
            self.outputs_changed.set()
        elif (queue := queue_of(old)) and queue != queue_of(new) and not retires_frame_queue(old, new):
            await self._topology.delete(queue)
        staying = (DEFAULT_TENANT, *map(tenant_of, self._store.records.of(RetiredOutput)))
        if isinstance(old, TenantRecord) and not new and old.name not in staying:
            await self._topology.remove_tenant(old.name)

    async def delete_retired(self, retired: RetiredQueue) -> None:
        stream = self._store.records.of(StreamRecord).get(retired.name)
        queue = frame_queue(retired.name, retired.delivery)
        if queue != queue_of(stream):  # Otherwise the change was never stored, or has been undone.
            await finish_queue(self._data, retired.name, queue, is_deleted=stream is None)
            await self._topology.delete(queue)
        await self._store.delete(RetiredQueue, retired.name)

    async def stop_filling(self, output: str, selection: Selection) -> bool:
        """Unbinds one of an output's queues. Returns whether it is empty on every broker."""
        queue, depths = selection_queue(output, selection), []
        with contextlib.suppress(Missing):
            brokers = await self._topology.bindings(queue.tenant)
            if bound := {each for bindings in brokers for each in bindings if each.queue == queue.name}:
                await self._topology.rebind(queue.tenant, add=(), remove=sorted(bound))
        for plane in self._data.values():
            with contextlib.suppress(Missing):
                depths.append(await plane.backlog(queue))
        return not any(depth.waiting or depth.has_consumer for depth in depths)

    async def declare_temporary(self, queue: Queue) -> None:
        async with self.caps.room_for_reader(queue.tenant):
            try:
                await self._topology.declare(queue)
            except Missing:
                await self._topology.add_tenant(queue.tenant)
                await self.restore(queue.tenant, ())
                await self._topology.declare(queue)

    async def restore(self, tenant: str, records: Iterable[DesiredRecord]) -> None:
        """Declares what a broker has lost: the history's queues, and then those of the records, in their order."""
        queues = {queue: record for record in records if (queue := queue_of(record))}
        wanted = [*self.history.of(tenant), *queues]
        try:
            absent = set(await self._topology.missing_queues(tenant, wanted))
        except Missing:
            await self._topology.add_tenant(tenant)
            absent = set(wanted)
        if absent:  # Another gateway may have just deleted them, and nobody would know of one that came back.
            with contextlib.suppress(Unavailable):
                await self._store.refresh()
        await self.history.restore(tenant, absent)
        for queue, record in queues.items():
            if queue in absent and queue == queue_of(stored := self._store.records.of(type(record)).get(record.name)):
                assert stored is not None
                log.warning("a broker lacked all or part of the queue %s of tenant %s", queue.name, tenant)
                if isinstance(stored, OutputRecord):
                    await self._note_if_lost(stored.name, queue)
                await self._topology.declare(queue, self.bindings.of(stored))

    async def _note_if_lost(self, output: str, queue: Queue) -> None:
        """It is no loss if only the queue's lock is missing."""
        try:
            await on_each(self._data, lambda plane: plane.backlog(queue), (Unavailable,))
        except Missing:
            self.lost_outputs[output] = wall_s()

    async def _declare(self, record: DesiredRecord) -> None:
        queue = required_queue(record)
        try:
            await self._topology.declare(queue, self.bindings.of(record))
        except Missing:  # The broker lacks the tenant, or a queue that the stream's results go to.
            await self._store.refresh()
            await self._topology.add_tenant(queue.tenant)
            await self.restore(queue.tenant, reader_records(self._store.records, queue.tenant))
            await self._topology.declare(queue, self.bindings.of(record))
