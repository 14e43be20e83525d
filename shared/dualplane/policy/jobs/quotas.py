"""What each tenant's container jobs hold, against its guarantee and its ceiling. GPUs count whole."""

import heapq
import math
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.jobs.active import MILLI, ContainerJob, RunningJob
from dualplane.policy.jobs.queue import expected_end_s, is_overdue
from dualplane.policy.jobs.runners import RunnerBox
from dualplane.policy.tenancy.device_allocation import DeviceQuota, device_quotas
from dualplane.policy.tenancy.entitlements import all_devices, relative_capacity, tenant_specs
from dualplane.policy.tenancy.guarantees import CPU
from dualplane.policy.tenancy.shares import Claim, indebtedness


class TenantUsage:
    """What each tenant's jobs hold, and its quota. Amounts are by kind, and `cpu` is in millicores."""

    def __init__(self, boxes: Collection[RunnerBox], records: Records, membership: Membership) -> None:
        gpus = Counter(kind for box in boxes for kind in box.gpus.values())
        cpu = {CPU: sum(box.millicores for box in boxes)}
        self._supply = {**gpus, **cpu}
        self._by_streams = _taken_by_streams(boxes)
        self._held = defaultdict[str, Counter[str]](Counter)
        self._claimed = defaultdict[str, Counter[str]](Counter)
        self._rooms = {kind: _room_with(kind, boxes) for kind in self._supply}
        self.quotas: dict[str, DeviceQuota] = defaultdict(DeviceQuota)
        """Their guarantees are less what streams have of the same devices."""
        specs, pool = tenant_specs(records), _pool(boxes, membership)
        capacity = relative_capacity(membership.alive("worker"), records, membership).by_kind
        # Apart, or a ceiling would add cores to GPUs.
        of_gpus, of_cpu = (device_quotas(specs, whole, pool, capacity) for whole in (gpus, cpu))
        for tenant, spec in specs.items():
            guaranteed = Counter({**of_gpus[tenant].guaranteed, **of_cpu[tenant].guaranteed})
            ceilings = {
                kinds: most
                for kinds, most in {**of_gpus[tenant].ceilings, **of_cpu[tenant].ceilings}.items()
                if most < sum(self._supply[kind] for kind in kinds)
            }
            self.quotas[tenant] = DeviceQuota(guaranteed - self._by_streams[tenant], spec.weight, ceilings)
        for box in boxes:
            for each in box.running:
                self.add(each)

    def add(self, running: RunningJob) -> None:
        self._held[running.job.tenant][running.kind] += running.job.amount
        self._claimed[running.job.tenant][running.kind] += self._claim(running.job, running.kind)

    def is_guaranteed(self, job: ContainerJob, kind: str) -> bool:
        return self._fits_guarantee(job, kind, self._claimed[job.tenant])

    def is_under_ceiling(self, job: ContainerJob, kind: str, *, alone: bool = False) -> bool:
        """`alone` supposes that its tenant has nothing else."""
        return self._fits_ceiling(job, kind, *(() if alone else (self._held[job.tenant], self._by_streams[job.tenant])))

    def awaits_guarantee(self, job: ContainerJob, kind: str) -> bool:
        """Whether only its tenant's running jobs keep it from being guaranteed."""
        return self._fits_guarantee(job, kind, Counter()) and not self.is_guaranteed(job, kind)

    def awaits_streams(self, job: ContainerJob, kind: str) -> bool:
        """Whether its tenant's streams leave too little of the ceiling for it, even with no other job."""
        return not self._fits_ceiling(job, kind, self._by_streams[job.tenant])

    def awaits_ceiling(self, job: ContainerJob, kind: str) -> bool:
        return self._fits_ceiling(job, kind, self._by_streams[job.tenant]) and not self.is_under_ceiling(job, kind)

    def debt(self, tenant: str, held: Mapping[str, int] | None = None) -> float:
        quota = self.quotas[tenant]
        return indebtedness(Claim(held or self._held[tenant], quota.weight, quota.guaranteed), self._supply)

    def borrowers(self, running: Iterable[RunningJob]) -> set[str]:
        """A tenant's jobs fill its guarantee by priority and then by their start. These are the rest."""
        owned, rest = defaultdict[str, Counter[str]](Counter), set()
        staying = (each for each in running if not each.leaving)
        for each in sorted(staying, key=lambda each: (-each.job.queued.priority, each.attempt.started_at, each.job.id)):
            job, own = each.job, owned[each.job.tenant]
            if self._fits_guarantee(job, each.kind, own):
                own[each.kind] += self._claim(job, each.kind)
            else:
                rest.add(job.id)
        return rest

    def in_lending_order(self, queue: Iterable[ContainerJob]) -> Iterator[ContainerJob]:
        """Each turn goes to the tenant that would by then have borrowed least for its weight."""
        queues = defaultdict[str, deque[tuple[int, ContainerJob]]](deque)
        for place, job in enumerate(queue):
            queues[job.tenant].append((place, job))
        held = {tenant: self._held[tenant].copy() for tenant in queues}
        ranks = sorted((self.debt(tenant), own[0][0], tenant) for tenant, own in queues.items())
        while ranks:
            tenant = heapq.heappop(ranks)[2]
            _, job = queues[tenant].popleft()
            yield job
            held[tenant][max(job.kinds, key=lambda kind: self._supply.get(kind, 0))] += job.amount
            if queues[tenant]:
                heapq.heappush(ranks, (self.debt(tenant, held[tenant]), queues[tenant][0][0], tenant))

    def _claim(self, job: ContainerJob, kind: str) -> int:
        """Against a guarantee it also counts for the devices that its cores or its memory would leave idle."""
        devices, millicores, memory_bytes = self._rooms.get(kind, (0, 0, 0))
        by_cores = devices * job.queued.millicores // max(millicores, 1)
        return max(job.amount, by_cores, devices * job.queued.memory_bytes // max(memory_bytes, 1))

    def _fits_guarantee(self, job: ContainerJob, kind: str, besides: Counter[str]) -> bool:
        return besides[kind] + self._claim(job, kind) <= self.quotas[job.tenant].guaranteed.get(kind, 0)

    def _fits_ceiling(self, job: ContainerJob, kind: str, *besides: Counter[str]) -> bool:
        return all(
            job.amount + sum(held[each] for held in besides for each in kinds) <= most
            for kinds, most in self.quotas[job.tenant].ceilings.items()
            if kind in kinds
        )


def _room_with(kind: str, boxes: Iterable[RunnerBox]) -> tuple[int, int, int]:
    """The devices of that kind, and the millicores and bytes of memory beside them."""
    having = [box for box in boxes if not box.is_silent and (kind == CPU or kind in box.gpus.values())]
    millicores = sum(box.millicores for box in having)
    gpus = sum(each == kind for box in having for each in box.gpus.values())
    return millicores if kind == CPU else gpus, millicores, sum(box.memory_bytes for box in having)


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


class QuotaReservations:
    """Keeps a tenant's small jobs from starving its wide one.

    The queue reserves room on a box. It knows nothing of room within a guarantee or under a ceiling, which this does.
    """

    def __init__(
        self, queue: Sequence[ContainerJob], running: Iterable[RunningJob], usage: TenantUsage, now: float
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
                elif overdue or usage.awaits_guarantee(job, kind):
                    guarantees_kept.add(share)
                if share in ceilings_kept:
                    self._must_end_by[job.id, kind] = ceilings_kept[share]
                elif usage.awaits_ceiling(job, kind):
                    ceilings_kept[share] = now if overdue else last_ends[share]

    def may_own(self, job: ContainerJob, kind: str) -> bool:
        """Otherwise it can only borrow, and so stays behind the reservations of the jobs ahead of it."""
        return (job.id, kind) not in self._not_owning and self.may_start(job, kind)

    def may_start(self, job: ContainerJob, kind: str) -> bool:
        return self._now + job.queued.run_s[kind] <= self._must_end_by.get((job.id, kind), math.inf)
