"""What lowering rates cannot free: each stream's part of its tenant's guarantee, or else its minimum rate.

A video job can be slowed to nothing, so it takes no room here.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property, reduce

from dualplane.policy.placement.loads import Demand
from dualplane.policy.placement.rules import ADMISSION_LIMIT
from dualplane.policy.tenancy.entitlements import Load, Tenancy, wanted_rate
from dualplane.policy.tenancy.shares import indebtedness

_ROOMY = 0.95
_NOTABLE = 0.2
_ROUNDING = 1e-6


class Commitments:
    """The load on each worker that slowing streams down cannot free, and whose it is."""

    def __init__(self, tenancy: Tenancy) -> None:
        self.streams = defaultdict[str, dict[str, Demand]](dict)
        """By worker."""
        self._tenancy = tenancy
        self._share = tenancy.share_of_worker
        self._by_worker = defaultdict[str, Load](Load)
        self._by_tenant = defaultdict[str, Load](Load)
        self._owned_by_worker = defaultdict[str, Load](Load)
        self._needs = defaultdict[str, Load](Load)
        for worker, demand in tenancy.pool.placed.values():
            self._needs[demand.tenant] = self._needs_with(demand, worker)
        self._guaranteed = {tenant: self._guaranteed_part(tenant, load) for tenant, load in self._needs.items()}
        for stream, (worker, demand) in tenancy.pool.placed.items():
            self.add(stream, demand, worker)

    def add(self, stream: str, demand: Demand, worker: str) -> None:
        self.streams[worker][stream] = demand
        self._count(demand, worker, 1)

    def add_resumed(self, stream: str, demand: Demand, worker: str) -> None:
        """For a stream that had no worker."""
        self._needs[demand.tenant] = needs = self._needs_with(demand, worker)
        self._guaranteed[demand.tenant] = self._guaranteed_part(demand.tenant, needs)
        self.add(stream, demand, worker)

    def remove(self, stream: str, worker: str) -> None:
        self._count(self.streams[worker].pop(stream), worker, -1)

    def committed(self, demand: Demand, worker: str) -> Load:
        frame = self._tenancy.frame(demand, worker)
        owned_fps = self._guaranteed.get(demand.tenant, 0.0) * _needed_rate(demand, frame)
        return frame.times(max(owned_fps, min(demand.min_fps, demand.offered_fps)))

    def fullness(self, worker: str) -> float:
        return self._share(worker, self._by_worker[worker])

    def roomy_workers(self) -> set[str]:
        return {worker for worker in self._tenancy.pool.workers if self.fullness(worker) < _ROOMY}

    def has_room(self, demand: Demand, worker: str) -> bool:
        return self._share(worker, self._by_worker[worker].plus(self.committed(demand, worker))) <= _ROOMY

    def is_owed_room(self, demand: Demand, worker: str) -> bool:
        """For a stream without a worker: its tenant's guarantee covers it, and only borrowers are in its way."""
        is_covered = self._guaranteed_part(demand.tenant, self._needs_with(demand, worker)) >= 1 - _ROUNDING
        owned = self._owned_by_worker[worker].plus(self._need(demand, worker))
        return is_covered and self._share(worker, owned) <= _ROOMY

    def violates_guarantee(self, worker: str, *newcomers: Demand) -> bool:
        """It is over full, and a tenant with a guarantee shares it with another."""
        load = reduce(Load.plus, (self.committed(demand, worker) for demand in newcomers), self._by_worker[worker])
        if self._share(worker, load) <= 1:
            return False
        demands = [demand for demand in (*self.streams[worker].values(), *newcomers) if not demand.is_job]
        return len({demand.tenant for demand in demands}) > 1 and bool(self.owners(demands))

    def allows_move(self, demand: Demand, source: str, target: str) -> bool:
        """A move must break no guarantee. Nor may it crowd owners together for the sake of a borrower's load."""
        if self.violates_guarantee(target, demand):
            return False
        if demand.is_job or demand.tenant not in self._within_guarantee:
            return True
        owned, borrowed = self._owned_and_borrowed(source)
        owned_there, borrowed_there = self._owned_and_borrowed(target, demand)
        return owned_there < owned or max(borrowed, borrowed_there) < _NOTABLE

    def owners(self, demands: Iterable[Demand]) -> set[str]:
        sending = (demand.tenant for demand in demands if demand.offered_fps and not demand.is_job)
        return {tenant for tenant in sending if self._guaranteed.get(tenant)}

    def debt(self, tenant: str) -> float:
        """What it borrows even at its minimum rates, for its weight."""
        debt = indebtedness(self._tenancy.claim(tenant, self._by_tenant[tenant].amounts), self._tenancy.supply)
        return debt if debt > _ROUNDING else 0.0

    @cached_property
    def _within_guarantee(self) -> set[str]:
        return {tenant for tenant in self._tenancy.loads if self._tenancy.covered_now(tenant) >= 1 - _ROUNDING}

    def _owned_and_borrowed(self, worker: str, *newcomers: Demand) -> tuple[float, float]:
        """The shares of it that tenants within their guarantees are expected to take, and the others."""
        loads = {True: Load(), False: Load()}
        for demand in (each for each in (*self.streams[worker].values(), *newcomers) if not each.is_job):
            is_owned = demand.tenant in self._within_guarantee
            loads[is_owned] = loads[is_owned].plus(self._tenancy.frame(demand, worker), demand.expected_fps)
        return self._share(worker, loads[True]), self._share(worker, loads[False])

    def _need(self, demand: Demand, worker: str) -> Load:
        frame = self._tenancy.frame(demand, worker)
        return frame.times(_needed_rate(demand, frame))

    def _needs_with(self, demand: Demand, worker: str) -> Load:
        return self._needs[demand.tenant].plus(self._tenancy.in_pool([(worker, self._need(demand, worker))]))

    def _guaranteed_part(self, tenant: str, needs: Load) -> float:
        return self._tenancy.covered(tenant, needs, ADMISSION_LIMIT)

    def _count(self, demand: Demand, worker: str, times: int) -> None:
        committed, owned = self.committed(demand, worker), times * self._guaranteed[demand.tenant]
        self._owned_by_worker[worker] = self._owned_by_worker[worker].plus(self._need(demand, worker), owned)
        self._by_worker[worker] = self._by_worker[worker].plus(committed, times)
        in_pool = self._tenancy.in_pool([(worker, committed)])
        self._by_tenant[demand.tenant] = self._by_tenant[demand.tenant].plus(in_pool, times)


def _needed_rate(demand: Demand, frame: Load) -> float:
    """What it sends within its declared rate, and no more than a worker can be counted on for."""
    if demand.is_job:
        return 0.0
    rate = min(wanted_rate(demand, frame), demand.reserved_fps or float("inf"))
    return min(rate, ADMISSION_LIMIT / frame.compute) if frame.compute else rate
