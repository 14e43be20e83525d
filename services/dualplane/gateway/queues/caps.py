"""Keeps the caps on the brokers' queues in step with each tenant's `max_queued`, and its default with the brokers."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable

from dualplane.policy.cluster.membership import Membership
from dualplane.policy.tenancy.entitlements import tenant_specs
from dualplane.policy.tenancy.history_budgets import history_caps
from dualplane.policy.tenancy.limits import QueueLimits
from dualplane.policy.tenancy.queue_budgets import has_room_changed, live_needs, moves_needing_room, stored_room
from dualplane.runtime.control.plane import Conflict
from dualplane.runtime.control.store import Store
from dualplane.runtime.data.plane import BrokerNode, Missing, Topology
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.records.cluster import BrokerCapacityRecord
from dualplane.schemas.wire.queues import QueueGroup, QueueLimit, frame_queue

_UNEVEN = QueueLimit(0)
"""Stands for a cap on which the brokers differ, and equals none that is wanted."""


class QueueCaps:
    """Sets the brokers' policies that bound each tenant's queues."""

    def __init__(self, store: Store, membership: Membership, topology: Topology, *, keep_history: bool = True) -> None:
        self._keep_history = keep_history
        self._store = store
        self._membership = membership
        self._topology = topology
        self._applied: dict[tuple[str, QueueGroup], QueueLimit] = {}
        """What the brokers are known to have. Each repair asks them again."""
        self.room_made_for: list[str] = []
        """The moving streams whose queues have been made large. A migrator waits for this."""
        # A cap is worked out under its lock, so the last one written is the newest.
        self._permanent_lock = asyncio.Lock()
        self._temporary_locks = defaultdict[str, asyncio.Lock](asyncio.Lock)

    @property
    def limits(self) -> QueueLimits:
        return QueueLimits(self._store.records)

    async def cap_permanent(self) -> None:
        """All but temporary queues. Of every tenant, since one's queues change the others' defaults."""
        async with self._permanent_lock:
            limits, known = self.limits, sorted(tenant_specs(self._store.records))
            self._applied = {key: cap for key, cap in self._applied.items() if key[0] in known}
            if not self._membership.is_cut_off:  # Or we could take the room of a move that we do not know of.
                await self._cap_large(limits)
            history = history_caps(self._store.records) if self._keep_history else {}
            for tenant in known:
                for group, cap in (limits.permanent_caps(tenant) | history.get(tenant, {})).items():
                    await self._cap(tenant, group, cap)

    async def make_room_for_moves(self) -> None:
        granted, waiting = self._moves()
        if waiting or granted != self.room_made_for:
            await self.cap_permanent()

    async def cap_temporary(self, tenant: str) -> None:
        async with self._temporary_locks[tenant]:
            with contextlib.suppress(Missing):  # As in `_cap`.
                readers = await self._topology.count_temporary_queues(tenant)
                await self._cap(tenant, "passing", self.limits.temporary_cap(tenant, readers))

    @contextlib.asynccontextmanager
    async def room_for_reader(self, tenant: str) -> AsyncIterator[None]:
        """Declare one temporary queue inside."""
        async with self._temporary_locks[tenant]:
            limits, readers = self.limits, 1
            with contextlib.suppress(Missing):
                readers += await self._topology.count_temporary_queues(tenant)
            limits.check_room_for_reader(tenant, readers)
            await self._cap(tenant, "passing", limits.temporary_cap(tenant, readers))
            yield

    async def repair(self, nodes: Iterable[BrokerNode]) -> None:
        """For a broker that changed or lost its caps, for readers that have left, and for races between gateways."""
        await self._store_capacity([node.capacity for node in nodes if node.capacity])
        async with self._permanent_lock:
            brokers = await self._topology.caps()
            self._applied = {
                key: cap if all(other.get(key) == cap for other in brokers) else _UNEVEN
                for caps in brokers
                for key, cap in caps.items()
            }
        await self.cap_permanent()
        for tenant in sorted(tenant_specs(self._store.records)):
            await self.cap_temporary(tenant)

    def _moves(self) -> tuple[list[str], list[str]]:
        """The moving streams for which any gateway has made room, and those that wait for it."""
        records, gateways = self._store.records, self._membership.alive("gateway")
        made = {*self.room_made_for, *(name for each in gateways for name in each.heartbeat.room_made_for)}
        waiting = [name for name in moves_needing_room(records, self._membership) if name not in made]
        return sorted(name for name in made if records.assignment(name).move), waiting

    async def _cap_large(self, limits: QueueLimits) -> None:
        needs, (granted, waiting) = live_needs(self._store.records, self._membership), self._moves()
        queues = {name: frame_queue(name, "live") for name in (*granted, *waiting)}

        def queues_of(tenant: str, streams: list[str]) -> list[str]:
            return [queues[name].name for name in streams if queues[name].tenant == tenant]

        for tenant in limits.explicit:
            await self._cap(tenant, "large", None)
        for tenant, budget in limits.budgets.items():
            own_granted, own_waiting = queues_of(tenant, granted), queues_of(tenant, waiting)
            cap = budget.large_cap(needs[tenant], self._large_queues(tenant), own_granted, own_waiting)
            await self._cap(tenant, "large", cap, ask_broker=bool(own_granted or own_waiting))
        self.room_made_for = sorted(
            name for name, each in queues.items() if each.name in self._large_queues(each.tenant)
        )

    def _large_queues(self, tenant: str) -> frozenset[str]:
        large = self._applied.get((tenant, "large"))
        return large.queues if large else frozenset()

    async def _store_capacity(self, capacities: list[BrokerCapacityRecord]) -> None:
        """It is stored, so that all gateways give the same answers, also while RabbitMQ is down."""
        if not capacities:
            return
        disks = [each.disk_bytes for each in capacities if each.disk_bytes is not None]
        memory_bytes = min(each.memory_bytes for each in capacities)
        least = BrokerCapacityRecord(memory_bytes=memory_bytes, disk_bytes=min(disks, default=None))
        if has_room_changed(least, stored_room(self._store.records)):
            with contextlib.suppress(Conflict, Unavailable):  # The next repair tries again.
                await self._store.put(least)

    async def _cap(self, tenant: str, group: QueueGroup, cap: QueueLimit | None, *, ask_broker: bool = False) -> None:
        """`ask_broker` ignores what we last saw there, since another gateway may have changed the cap."""
        if self._applied.get((tenant, group)) == cap and not ask_broker:
            return
        with contextlib.suppress(Missing):  # The broker lacks the tenant, and the next repair sees to both.
            await self._topology.cap(tenant, group, cap)
            self._applied.pop((tenant, group), None)
            self._applied |= {(tenant, group): cap} if cap else {}
