"""What each tenant's container jobs hold, against its guarantee and its ceiling. GPUs count whole."""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping

from dualplane.policy.device_quotas import Quota, device_quotas
from dualplane.policy.guarantees import CPU
from dualplane.policy.inventory import all_devices, measure_worth
from dualplane.policy.job_runs.boxes import RunnerBox
from dualplane.policy.job_runs.containers import MILLI, Container, Running
from dualplane.policy.records import Records
from dualplane.policy.roster import Roster
from dualplane.policy.shares import Claim, indebtedness
from dualplane.policy.tenancy import tenant_specs


class Holdings:
    """Amounts are by kind, and `cpu` is in millicores."""

    def __init__(self, boxes: Collection[RunnerBox], records: Records, roster: Roster) -> None:
        gpus = Counter(kind for box in boxes for kind in box.gpus.values())
        cpu = {CPU: sum(box.millicores for box in boxes)}
        self._supply = {**gpus, **cpu}
        self._by_streams = _taken_by_streams(boxes)
        self._held = defaultdict[str, Counter[str]](Counter)
        self.quotas: dict[str, Quota] = defaultdict(Quota)
        """Their guarantees are less what streams have of the same devices."""
        specs, pool = tenant_specs(records), _pool(boxes, roster)
        worth = measure_worth(roster.alive("worker"), records, roster).by_kind
        # Apart, or a ceiling would add cores to GPUs.
        of_gpus, of_cpu = (device_quotas(specs, whole, pool, worth) for whole in (gpus, cpu))
        for tenant, spec in specs.items():
            guaranteed = Counter({**of_gpus[tenant].guaranteed, **of_cpu[tenant].guaranteed})
            ceilings = {
                kinds: most
                for kinds, most in {**of_gpus[tenant].ceilings, **of_cpu[tenant].ceilings}.items()
                if most < sum(self._supply[kind] for kind in kinds)
            }
            self.quotas[tenant] = Quota(guaranteed - self._by_streams[tenant], spec.weight, ceilings)
        for box in boxes:
            for each in box.running:
                self.add(each)

    def add(self, running: Running) -> None:
        self._held[running.job.tenant][running.kind] += running.job.amount

    def is_guaranteed(self, job: Container, kind: str) -> bool:
        return self._held[job.tenant][kind] + job.amount <= self.quotas[job.tenant].guaranteed.get(kind, 0)

    def is_under_ceiling(self, job: Container, kind: str, *, alone: bool = False) -> bool:
        """`alone` supposes that its tenant has nothing else."""
        held, by_streams = self._held[job.tenant], self._by_streams[job.tenant]
        return all(
            job.amount + (0 if alone else sum(held[each] + by_streams[each] for each in kinds)) <= most
            for kinds, most in self.quotas[job.tenant].ceilings.items()
            if kind in kinds
        )

    def debt(self, tenant: str, held: Mapping[str, int] | None = None) -> float:
        quota = self.quotas[tenant]
        return indebtedness(Claim(held or self._held[tenant], quota.weight, quota.guaranteed), self._supply)

    def borrowers(self, running: Iterable[Running]) -> set[str]:
        """A tenant's jobs fill its guarantee by priority and then by their start. These are the rest."""
        owned, rest = defaultdict[str, Counter[str]](Counter), set()
        staying = (each for each in running if not each.leaving)
        for each in sorted(staying, key=lambda each: (-each.job.queued.priority, each.attempt.started_at, each.job.id)):
            job, own = each.job, owned[each.job.tenant]
            if own[each.kind] + job.amount <= self.quotas[job.tenant].guaranteed.get(each.kind, 0):
                own[each.kind] += job.amount
            else:
                rest.add(job.id)
        return rest

    def in_lending_order(self, queue: Iterable[Container]) -> Iterator[Container]:
        """Each turn goes to the tenant that would by then have borrowed least for its weight."""
        lines = defaultdict[str, deque[tuple[int, Container]]](deque)
        for place, job in enumerate(queue):
            lines[job.tenant].append((place, job))
        held = {tenant: self._held[tenant].copy() for tenant in lines}
        turns = sorted((self.debt(tenant), line[0][0], tenant) for tenant, line in lines.items())
        while turns:
            tenant = heapq.heappop(turns)[2]
            _, job = lines[tenant].popleft()
            yield job
            held[tenant][max(job.kinds, key=lambda kind: self._supply.get(kind, 0))] += job.amount
            if lines[tenant]:
                heapq.heappush(turns, (self.debt(tenant, held[tenant]), lines[tenant][0][0], tenant))


def _pool(boxes: Iterable[RunnerBox], roster: Roster) -> dict[str, float]:
    """With what jobs hold on silent runners, or that would escape a ceiling."""
    pool = defaultdict(float, all_devices(roster))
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
