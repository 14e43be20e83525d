"""What each tenant's container jobs hold, against its guarantee and its ceiling. GPUs count whole."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence

from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.jobs.active import MILLI
from dualplane.policy.jobs.backfill import MayUse
from dualplane.policy.jobs.queue import QueuedJob, expected_end_s, is_overdue
from dualplane.policy.jobs.runners import RunnerBox, RunningJob
from dualplane.policy.tenancy.device_allocation import DeviceQuota, device_quotas
from dualplane.policy.tenancy.entitlements import all_devices, relative_capacity, tenant_specs
from dualplane.policy.tenancy.guarantees import CPU
from dualplane.policy.tenancy.shares import Claim, indebtedness

Queues = Mapping[str, Sequence[QueuedJob]]
"""The waiting jobs of each tenant that has any, in their order."""


def runner_quotas(boxes: Collection[RunnerBox], records: Records, membership: Membership) -> dict[str, DeviceQuota]:
    """What each tenant's shares come to on the runners."""
    supply, specs, pool = _supply(boxes), tenant_specs(records), _pool(boxes, membership)
    capacity = relative_capacity(membership.alive("worker"), records, membership).by_kind
    gpus = {kind: count for kind, count in supply.items() if kind != CPU}
    # Apart, or a ceiling would add cores to GPUs.
    of_gpus, of_cpu = (device_quotas(specs, whole, pool, capacity) for whole in (gpus, {CPU: supply[CPU]}))
    quotas = {}
    for tenant, spec in specs.items():
        ceilings = {
            kinds: most
            for kinds, most in {**of_gpus[tenant].ceilings, **of_cpu[tenant].ceilings}.items()
            if most < sum(supply[kind] for kind in kinds)
        }
        quotas[tenant] = DeviceQuota({**of_gpus[tenant].guaranteed, **of_cpu[tenant].guaranteed}, spec.weight, ceilings)
    return quotas


class TenantUsage:
    """What each tenant's jobs hold, and its quota. Amounts are by kind, and `cpu` is in millicores."""

    def __init__(self, boxes: Collection[RunnerBox], quotas: Mapping[str, DeviceQuota]) -> None:
        self._supply = _supply(boxes)
        self._by_streams = _taken_by_streams(boxes)
        self._running = defaultdict[str, dict[str, RunningJob]](dict)
        self._held = defaultdict[str, Counter[str]](Counter)
        self._claimed = defaultdict[str, Counter[str]](Counter)
        self._borrowers: dict[str, set[str]] = {}
        self._debts: dict[str, float] = {}
        """Both by tenant, until its jobs change."""
        self._rooms = {kind: _room_with(kind, boxes) for kind in self._supply}
        self._quotas: dict[str, DeviceQuota] = defaultdict(DeviceQuota)
        """Their guarantees are less what streams have of the same devices."""
        for tenant, quota in quotas.items():
            self._quotas[tenant] = quota._replace(guaranteed=Counter(quota.guaranteed) - self._by_streams[tenant])
        for box in boxes:
            for each in box.running:
                self.add(each)

    def add(self, running: RunningJob) -> None:
        self._running[running.job.tenant][running.job.id] = running
        self._count(running, 1)

    def remove(self, running: RunningJob) -> None:
        del self._running[running.job.tenant][running.job.id]
        self._count(running, -1)

    def note_leaving(self, running: RunningJob) -> None:
        self._borrowers.pop(running.job.tenant, None)

    def claim(self, job: QueuedJob, kind: str) -> int:
        """Against a guarantee it also counts for the devices that its cores or its memory would leave idle."""
        gpus, millicores, memory_bytes = job.needs
        if not millicores and not memory_bytes:
            return gpus
        devices, all_millicores, all_bytes = self._rooms.get(kind, (0, 1, 1))
        return max(job.amount, devices * millicores // all_millicores, devices * memory_bytes // all_bytes)

    def unused_guarantees(self, tenant: str) -> list[str]:
        """The kinds of which it has less than it is guaranteed."""
        claimed = self._claimed[tenant]
        return [kind for kind, count in self._quotas[tenant].guaranteed.items() if claimed.get(kind, 0) < count]

    def is_guaranteed(self, job: QueuedJob, kind: str, promised: int = 0) -> bool:
        """`promised` is the part of the guarantee that other waiting jobs are about to take."""
        return self._fits_guarantee(job, kind, self._claimed[job.tenant].get(kind, 0) + promised)

    def could_own(self, job: QueuedJob, kind: str) -> bool:
        """Whether it would be guaranteed if its tenant had no other job."""
        return self._fits_guarantee(job, kind, 0)

    def is_under_ceiling(self, job: QueuedJob, kind: str, *, alone: bool = False) -> bool:
        """`alone` supposes that its tenant has nothing else."""
        return self._fits_ceiling(job, kind, *(() if alone else (self._held[job.tenant], self._by_streams[job.tenant])))

    def awaits_streams(self, job: QueuedJob, kind: str) -> bool:
        """Whether its tenant's streams leave too little of the ceiling for it, even with no other job."""
        return not self._fits_ceiling(job, kind, self._by_streams[job.tenant])

    def ceiling_rule(self, queues: Queues, now: float, served: Container[str] = ()) -> MayUse:
        """Keeps jobs under their ceilings, and reserves room there, so that small jobs do not starve a wide one."""
        limited = {tenant for tenant in queues if self._quotas[tenant].ceilings}
        must_end_by: dict[tuple[str, str], float] = {}
        for tenant in limited:
            kept: dict[str, float] = {}
            for job in (job for job in queues[tenant] if job.id not in served):
                for kind in job.run_s:
                    if kind in kept:
                        must_end_by[job.id, kind] = kept[kind]
                    elif not self.awaits_streams(job, kind) and not self.is_under_ceiling(job, kind):
                        kept[kind] = now if is_overdue(job, now) else self._last_end(tenant, kind, now)

        def may_use(job: QueuedJob, kind: str) -> bool:
            return job.tenant not in limited or (
                self.is_under_ceiling(job, kind) and now + job.run_s[kind] <= must_end_by.get((job.id, kind), math.inf)
            )

        return may_use

    def debt(self, tenant: str) -> float:
        if tenant not in self._debts:
            quota = self._quotas[tenant]
            self._debts[tenant] = indebtedness(Claim(self._held[tenant], quota.weight, quota.guaranteed), self._supply)
        return self._debts[tenant]

    def borrowers(self) -> set[str]:
        """A tenant's jobs fill its guarantee by priority and then by their start. These are the rest."""
        for tenant in self._running.keys() - self._borrowers.keys():
            owned, self._borrowers[tenant] = defaultdict[str, int](int), set()
            staying = (each for each in self._running[tenant].values() if not each.leaving)
            for each in sorted(staying, key=lambda each: (-each.job.priority, each.started_at, each.job.id)):
                if self._fits_guarantee(each.job, each.kind, owned[each.kind]):
                    owned[each.kind] += self.claim(each.job, each.kind)
                else:
                    self._borrowers[tenant].add(each.job.id)
        return set[str]().union(*self._borrowers.values())

    def in_lending_order(
        self, queues: Queues, served: Container[str], rank: Callable[[QueuedJob], float]
    ) -> Iterator[QueuedJob]:
        """Each turn goes to the tenant that would by then have borrowed least for its weight."""
        rest = [(job for job in queue if job.id not in served) for queue in queues.values()]
        if len(rest) == 1:
            return rest[0]
        turns = (
            self._turns(tenant, queue, rank(queues[tenant][0])) for tenant, queue in zip(queues, rest, strict=True)
        )
        return (turn[-1] for turn in heapq.merge(*turns))

    def _turns(
        self, tenant: str, queue: Iterable[QueuedJob], rank: float
    ) -> Iterator[tuple[float, float, str, QueuedJob]]:
        debt, held, quota = self.debt(tenant), dict(self._held[tenant]), self._quotas[tenant]
        for job in queue:
            yield debt, rank, tenant, job
            kind = max(job.run_s, key=self._supply.__getitem__)
            held[kind] = held.get(kind, 0) + job.amount
            debt = max(debt, (held[kind] - quota.guaranteed.get(kind, 0)) / (self._supply[kind] or 1) / quota.weight)

    def _count(self, running: RunningJob, times: int) -> None:
        job, kind = running.job, running.kind
        self._held[job.tenant][kind] += job.amount * times
        self._claimed[job.tenant][kind] += self.claim(job, kind) * times
        self._borrowers.pop(job.tenant, None)
        self._debts.pop(job.tenant, None)

    def _last_end(self, tenant: str, kind: str, now: float) -> float:
        theirs = (each for each in self._running[tenant].values() if each.kind == kind)
        return max((expected_end_s(each.started_at, each.job.run_s[kind], now) for each in theirs), default=now)

    def _fits_guarantee(self, job: QueuedJob, kind: str, besides: int) -> bool:
        return besides + self.claim(job, kind) <= self._quotas[job.tenant].guaranteed.get(kind, 0)

    def _fits_ceiling(self, job: QueuedJob, kind: str, *besides: Counter[str]) -> bool:
        return all(
            job.amount + sum(held[each] for held in besides for each in kinds) <= most
            for kinds, most in self._quotas[job.tenant].ceilings.items()
            if kind in kinds
        )


def _supply(boxes: Collection[RunnerBox]) -> Counter[str]:
    supply = Counter(kind for box in boxes for kind in box.gpus.values())
    supply[CPU] = sum(box.millicores for box in boxes)
    return supply


def _room_with(kind: str, boxes: Iterable[RunnerBox]) -> tuple[int, int, int]:
    """The devices of that kind, and the millicores and bytes of memory beside them."""
    having = [box for box in boxes if not box.is_silent and (kind == CPU or kind in box.gpus.values())]
    millicores = sum(box.millicores for box in having)
    gpus = sum(each == kind for box in having for each in box.gpus.values())
    return millicores if kind == CPU else gpus, max(millicores, 1), max(sum(box.memory_bytes for box in having), 1)


def _pool(boxes: Iterable[RunnerBox], membership: Membership) -> dict[str, float]:
    """With what jobs hold on silent runners, or that would escape a ceiling."""
    pool = defaultdict(float, all_devices(membership))
    for box in (box for box in boxes if box.is_silent):
        pool[CPU] += box.millicores / MILLI
        for kind in box.gpus.values():
            pool[kind] += 1
    return dict(pool)


def _taken_by_streams(boxes: Iterable[RunnerBox]) -> defaultdict[str, Counter[str]]:
    """Of the devices that a worker and a runner both list."""
    exact = defaultdict[tuple[str, str], float](float)
    for box in boxes:
        for (tenant, device), used in box.streams.used.items():
            if device == CPU:
                exact[tenant, CPU] += min(used * MILLI, box.millicores)
            elif device in box.gpus:
                exact[tenant, box.gpus[device]] += min(used, 1.0)
    taken = defaultdict[str, Counter[str]](Counter)
    for (tenant, kind), amount in exact.items():
        taken[tenant][kind] = round(amount)
    return taken
