"""Keeps each tenant's history queues on the brokers, and finds out what they have lost."""

import contextlib
import logging
from collections.abc import Collection

from dualplane.policy.tenancy.entitlements import tenant_specs
from dualplane.runtime.control.plane import Conflict
from dualplane.runtime.control.store import Store
from dualplane.runtime.data.brokers import DataPlanes, on_each
from dualplane.runtime.data.plane import Binding, Missing, Topology
from dualplane.runtime.service.timing import wall_s
from dualplane.schemas.api import causes
from dualplane.schemas.api.status import Problem
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.names import DEFAULT_TENANT
from dualplane.schemas.records.cluster import HistoryRecord, TenantRecord
from dualplane.schemas.wire.queues import HISTORY_KINDS, LOSS_SHOWN_S, HistoryKind, Queue, history_queue, history_queues

log = logging.getLogger(__name__)

_LOST: dict[HistoryKind, str] = {"events": "events", "reports": "uptime and outcomes", "pictures": "pictures"}
_CLEARS = f"This clears {LOSS_SHOWN_S // 60} minutes after the last loss"


class HistoryQueues:
    """The queues in which events, reports and pictures wait for the history service."""

    def __init__(self, store: Store, topology: Topology, data: DataPlanes, *, is_kept: bool) -> None:
        self.is_kept = is_kept
        """Whether the cluster keeps a history at all."""
        self.shedding: dict[tuple[str, HistoryKind], bool] = {}
        """By tenant and kind, whether the queue has lately been too full."""
        self._store = store
        self._topology = topology
        self._data = data
        self._unsaved_losses: dict[str, float] = {}

    def of(self, tenant: str) -> list[Queue]:
        return history_queues(tenant) if self.is_kept else []

    async def add_tenant(self, tenant: str) -> None:
        """Call before its record is written."""
        records = self._store.records
        if tenant != DEFAULT_TENANT and records.was_deleted(TenantRecord, tenant):
            # The new record hides the deletion, of which the history service may not have heard yet.
            deletions = self._record.deletions | {tenant: records.revision(TenantRecord, tenant) or 0}
            await self._store.put(self._record.model_copy(update={"deletions": deletions}))
            # A deleted tenant stays on the brokers until its outputs are done with, and with it what waited.
            lacking = await self._topology.missing_queues(tenant, self.of(tenant))
            for queue in set(self.of(tenant)).difference(lacking):
                await self._topology.delete(queue)
        for queue in self.of(tenant):
            await self._topology.declare(queue)

    async def restore(self, tenant: str, absent: Collection[Queue]) -> None:
        for queue in self.of(tenant):
            if queue in absent and tenant in tenant_specs(self._store.records):
                is_lost = await self._is_lost(queue)
                try:
                    await self._topology.declare(queue)
                finally:  # The next repair might find only its lock missing.
                    if is_lost:
                        self._note_loss(tenant)

    async def repair(self) -> None:
        """Call once each tenant's queues are restored."""
        tenants = sorted(tenant_specs(self._store.records)) if self.is_kept else []
        for tenant in tenants:
            with contextlib.suppress(Missing):  # Another gateway has just removed the tenant.
                await self._rebind(tenant)
        if not self.is_kept:
            for queue in (queue for tenant in self._record.tenants for queue in history_queues(tenant)):
                await self._topology.delete(queue)
        lost_at = {tenant: at for tenant, at in self._losses().items() if tenant in tenants}
        record = self._record.model_copy(update={"tenants": tenants, "lost_at": lost_at})
        with contextlib.suppress(Conflict, Unavailable):  # The next repair tries again.
            if record != self._record:
                await self._store.put(record)
            self._unsaved_losses.clear()

    async def poll(self) -> None:
        shedding = {}
        for tenant in tenant_specs(self._store.records) if self.is_kept else ():
            for kind in HISTORY_KINDS:
                try:
                    shedding[tenant, kind] = await self._topology.has_shed(history_queue(tenant, kind))
                except (Missing, Unavailable):  # A repair, or an alarm, sees to that.
                    shedding[tenant, kind] = self.shedding.get((tenant, kind), False)
        self.shedding = shedding

    def problems(self) -> list[Problem]:
        lines = {
            (tenant, "history"): "RabbitMQ lost its queues, so what waited there or came meanwhile is not in the "
            f"history; check that the broker keeps its disk. {_CLEARS}"
            for tenant in self._losses()
        }
        lines |= {
            (tenant, f"history of {_LOST[kind]}"): "too much waited for the history service, and the oldest is lost; "
            f"keep that service and its database running, or give RabbitMQ more disk. {_CLEARS}"
            for (tenant, kind), is_shedding in self.shedding.items()
            if is_shedding
        }
        return [
            Problem.of(f"{what} of tenant {tenant}", line, cause=causes.HISTORY).model_copy(update={"tenant": tenant})
            for (tenant, what), line in lines.items()
        ]

    @property
    def _record(self) -> HistoryRecord:
        empty = HistoryRecord()
        return self._store.records.of(HistoryRecord).get(empty.name, empty)

    def _losses(self) -> dict[str, float]:
        losses = self._record.lost_at | self._unsaved_losses
        return {tenant: at for tenant, at in losses.items() if wall_s() - at < LOSS_SHOWN_S}

    async def _is_lost(self, queue: Queue) -> bool:
        """It is no loss if only the queue's lock is missing."""
        try:
            await on_each(self._data, lambda plane: plane.backlog(queue), (Unavailable,))
        except Missing:
            return True
        return False

    def _note_loss(self, tenant: str) -> None:
        if tenant in self._record.tenants:  # Otherwise the cluster is new, or has just been upgraded.
            log.warning("a broker had lost a history queue of tenant %s", tenant, extra={"tenant": tenant})
            self._unsaved_losses[tenant] = wall_s()

    async def _rebind(self, tenant: str) -> None:
        wanted = {Binding(queue.name, queue.binding) for queue in self.of(tenant)}
        if unbound := wanted - set.intersection(*await self._topology.bindings(tenant)):
            await self._topology.rebind(tenant, add=sorted(unbound), remove=())
            self._note_loss(tenant)
