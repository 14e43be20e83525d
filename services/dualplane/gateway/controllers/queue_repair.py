"""Gives the brokers back the queues, bindings and caps that they have lost, and finishes half-done deletions."""

import asyncio
import contextlib

from dualplane.gateway.health.probes import RabbitProbe
from dualplane.gateway.queues.bindings import reader_records
from dualplane.gateway.queues.manager import QueueManager
from dualplane.gateway.state.site_plan import tenants
from dualplane.runtime.control.plane import Conflict
from dualplane.runtime.control.store import Store
from dualplane.runtime.data.brokers import BROKER_FAILURES
from dualplane.runtime.data.plane import Missing, Topology
from dualplane.runtime.service.timing import wall_s
from dualplane.schemas.names import tenant_of
from dualplane.schemas.records.cluster import RetiredQueue, StreamRecord

_ABANDONED_S = 20.0
"""No gateway that lives takes so long to delete a retired queue."""


class QueueRepair:
    """Declares what a broker lacks. It deletes only retired queues, because the store may be what is wrong."""

    def __init__(
        self, store: Store, topology: Topology, queues: QueueManager, brokers: RabbitProbe, write_lock: asyncio.Lock
    ) -> None:
        self._store = store
        self._records = store.records
        self._topology = topology
        self._queues = queues
        self._brokers = brokers
        self._write_lock = write_lock

    async def reconcile(self) -> None:
        async with self._write_lock:
            await self._delete_abandoned()
            streams = list(self._records.of(StreamRecord).values())
            for tenant in sorted({*tenants(self._records), *(tenant_of(stream.name) for stream in streams)}):
                # Frame queues last, so that no result comes before it has somewhere to go.
                own = [stream for stream in streams if tenant_of(stream.name) == tenant]
                await self._queues.restore(tenant, [*reader_records(self._records, tenant), *own])
                with contextlib.suppress(Missing):  # Another gateway has just removed the tenant.
                    await self._queues.bindings.repair(tenant)
        await self._queues.caps.repair(self._brokers.nodes())  # At once, so that no restored queue lacks its cap.
        with contextlib.suppress(Missing):  # Another gateway has just removed a tenant.
            await self._topology.lift_ack_timeout(tenants(self._records))

    async def _delete_abandoned(self) -> None:
        if self._abandoned():
            with contextlib.suppress(*BROKER_FAILURES, Conflict):
                await self._store.refresh()
                for retired in self._abandoned():
                    await self._queues.delete_retired(retired)

    def _abandoned(self) -> list[RetiredQueue]:
        return [each for each in self._records.of(RetiredQueue).values() if abs(wall_s() - each.at) > _ABANDONED_S]
