"""The periodic look at each tenant's load on each worker, which keeps the pool fairly shared."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.placement.pool import PlacementPolicy, Pool
from dualplane.policy.streams.audiences import readers_by_tenant
from dualplane.policy.tenancy.entitlements import Tenancy, is_shared
from dualplane.policy.tenancy.queue_budgets import max_waiting_bytes
from dualplane.policy.tenancy.reclaiming import Reassignment, Reclaimer
from dualplane.policy.tenancy.worker_quotas import plan_quotas
from dualplane.schemas.control.messages import QuotaUpdate, TenantQuota
from dualplane.schemas.records.cluster import Assignment

PERIOD_S = 0.5

_PERIOD_PER_STREAM_S = 0.001
_SLACK_S = 0.05


class LoadReview(NamedTuple):
    """The quotas to send to each worker, and the streams to move, pause or resume."""

    quotas: dict[str, QuotaUpdate]
    reassignments: list[Reassignment]


@dataclass
class LoadMonitor:
    """Works out each worker's quotas, and takes back what was lent."""

    policy: PlacementPolicy = Pool
    _reclaimer: Reclaimer = field(default_factory=Reclaimer)
    _reviewed_s: float = -math.inf

    def is_due(self, records: Records, now_s: float, *, has_changed: bool) -> bool:
        """Sooner after a change, and less often on a large site, where a review takes long."""
        by_size_s = _PERIOD_PER_STREAM_S * len(records.of(Assignment))
        period_s = by_size_s / 2 if has_changed else max(PERIOD_S, by_size_s)
        return now_s - self._reviewed_s >= period_s - _SLACK_S

    def review(self, records: Records, membership: Membership, now_s: float) -> LoadReview:
        self._reviewed_s = now_s
        workers = [worker.name for worker in membership.alive("worker")]
        readers, waiting = readers_by_tenant(records), max_waiting_bytes(records)
        planned, reassignments = dict[str, dict[str, TenantQuota]](), list[Reassignment]()
        if is_shared(records) or any(each.paused for each in records.of(Assignment).values()):
            tenancy = Tenancy(self.policy(records, membership), records, membership)
            planned, reassignments = plan_quotas(tenancy), self._reclaimer.plan(tenancy, records, membership, now_s)
        without_pictures = records.tenants_without_pictures()
        quotas = {
            worker: QuotaUpdate(
                terms=planned.get(worker, {}),
                readers=readers,
                max_waiting_bytes=waiting[worker],
                without_pictures=without_pictures,
            )
            for worker in workers
        }
        return LoadReview(quotas, reassignments)
