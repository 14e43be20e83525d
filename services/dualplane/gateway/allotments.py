"""Keeps the caps on the brokers' queues in step with each tenant's `max_queued`."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator

from dualplane.gateway.site_plan import tenants
from dualplane.gateway.tenant_limits import cap_bytes, check_room_for_reader, max_queued, standing_cap_bytes
from dualplane.policy.records import Records
from dualplane.runtime.data import Topology
from dualplane.schemas.queues import Group


class Allotments:
    def __init__(self, records: Records, topology: Topology) -> None:
        self._records = records
        self._topology = topology
        # A cap is worked out inside its turn, so the last one written is the newest.
        self._turns = defaultdict[tuple[str, Group], asyncio.Lock](asyncio.Lock)

    async def cap_standing(self, tenant: str) -> None:
        async with self._turns[tenant, "standing"]:
            await self._topology.cap(tenant, "standing", standing_cap_bytes(self._records, tenant))

    async def cap_passing(self, tenant: str) -> None:
        async with self._turns[tenant, "passing"]:
            each_bytes = None
            if limit_bytes := max_queued(self._records, tenant):
                each_bytes = cap_bytes(limit_bytes, "passing", await self._topology.count_passing(tenant))
            await self._topology.cap(tenant, "passing", each_bytes)

    @contextlib.asynccontextmanager
    async def room_for_reader(self, tenant: str) -> AsyncIterator[None]:
        """Declare one passing queue inside."""
        if (limit_bytes := max_queued(self._records, tenant)) is None:
            yield
            return
        async with self._turns[tenant, "passing"]:
            readers = await self._topology.count_passing(tenant) + 1
            check_room_for_reader(tenant, limit_bytes, readers)
            await self._topology.cap(tenant, "passing", cap_bytes(limit_bytes, "passing", readers))
            yield

    async def repair(self) -> None:
        """For a broker that was down or lost its caps, for readers that have left, and for races between gateways."""
        capped = await self._topology.capped()
        for tenant in tenants(self._records):
            if tenant in capped or max_queued(self._records, tenant):
                await self.cap_standing(tenant)
                await self.cap_passing(tenant)
