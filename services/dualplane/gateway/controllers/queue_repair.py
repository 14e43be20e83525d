"""Gives the brokers back the queues, bindings and caps that they have lost, and finishes half-done deletions."""

import contextlib

from dualplane.gateway.health.probes import RabbitProbe
from dualplane.gateway.queues.bindings import reader_records
from dualplane.gateway.queues.manager import QueueManager
from dualplane.gateway.state.site_plan import tenants
from dualplane.gateway.state.writer import StateWriter
from dualplane.policy.cluster.records import Records
from dualplane.runtime.control.plane import Conflict
from dualplane.runtime.data.brokers import BROKER_FAILURES
from dualplane.runtime.data.plane import Missing, Topology
from dualplane.runtime.service.timing import wall_s
from dualplane.schemas.names import tenant_of
from dualplane.schemas.records.cluster import RetiredQueue, StreamRecord

_ABANDONED_S = 20.0
"""No running gateway takes so long to delete a retired queue."""


async def repair_queues(writer: StateWriter, queues: QueueManager, topology: Topology, brokers: RabbitProbe) -> None:
    """Declares what a broker lacks. It deletes only retired queues, because the store may be what is wrong."""
    records = writer.records
    async with writer.lock:
        if _abandoned(records):
            with contextlib.suppress(*BROKER_FAILURES, Conflict):
                await writer.refresh()
                for retired in _abandoned(records):
                    await queues.delete_retired(retired)
        streams = list(records.of(StreamRecord).values())
        for tenant in sorted({*tenants(records), *(tenant_of(stream.name) for stream in streams)}):
            # Frame queues last, so that no result comes before it has somewhere to go.
            own = [stream for stream in streams if tenant_of(stream.name) == tenant]
            await queues.restore(tenant, [*reader_records(records, tenant), *own])
            with contextlib.suppress(Missing):  # Another gateway has just removed the tenant.
                await queues.bindings.repair(tenant)
        await queues.history.repair()
    await queues.caps.repair(brokers.nodes())  # At once, so that no restored queue lacks its cap.
    with contextlib.suppress(Missing):  # Another gateway has just removed a tenant.
        await topology.lift_ack_timeout(tenants(records))


def _abandoned(records: Records) -> list[RetiredQueue]:
    return [each for each in records.of(RetiredQueue).values() if abs(wall_s() - each.at) > _ABANDONED_S]
