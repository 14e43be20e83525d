"""Keeps a tenant's small jobs from starving its wide one.

The queue reserves room on a box. It knows nothing of room within a guarantee or under a ceiling, so that is kept here.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from dualplane.policy.jobs.queue import expected_end_s, is_overdue
from dualplane.policy.jobs.runs.containers import ContainerJob, Running
from dualplane.policy.jobs.runs.holdings import TenantUsage


class Precedence:
    def __init__(
        self, queue: Sequence[ContainerJob], running: Iterable[Running], holdings: TenantUsage, now: float
    ) -> None:
        self._now = now
        self._not_owning: set[tuple[str, str]] = set()
        self._must_end_by: dict[tuple[str, str], float] = {}
        """Both by job and kind."""
        last_ends = defaultdict[tuple[str, str], float](lambda: now)
        for each in running:
            end = expected_end_s(each.attempt.started_at, each.job.queued.run_s[each.kind], now)
            last_ends[each.job.tenant, each.kind] = max(last_ends[each.job.tenant, each.kind], end)
        guarantees_kept: set[tuple[str, str]] = set()
        ceilings_kept: dict[tuple[str, str], float] = {}
        for job in queue:
            overdue = is_overdue(job.queued, now)
            for kind in job.kinds:
                if (share := (job.tenant, kind)) in guarantees_kept:
                    self._not_owning.add((job.id, kind))
                elif overdue or holdings.awaits_guarantee(job, kind):
                    guarantees_kept.add(share)
                if share in ceilings_kept:
                    self._must_end_by[job.id, kind] = ceilings_kept[share]
                elif holdings.awaits_ceiling(job, kind):
                    ceilings_kept[share] = now if overdue else last_ends[share]

    def may_own(self, job: ContainerJob, kind: str) -> bool:
        """Otherwise it can only borrow, and so stays behind the reservations of the jobs ahead of it."""
        return (job.id, kind) not in self._not_owning and self.may_start(job, kind)

    def may_start(self, job: ContainerJob, kind: str) -> bool:
        return self._now + job.queued.run_s[kind] <= self._must_end_by.get((job.id, kind), math.inf)
