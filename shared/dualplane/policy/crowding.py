"""What lowering rates cannot free: each stream's part of its tenant's guarantee, or else its minimum rate."""

from collections import defaultdict

from dualplane.policy.loads import Demand
from dualplane.policy.placement import ADMISSION_LIMIT
from dualplane.policy.shares import dominant_share, guaranteed_part, indebtedness
from dualplane.policy.tenancy import Load, Tenancy, wanted_rate
from dualplane.schemas.control import GPU_MEMORY

_ROOMY = 0.95
_ROUNDING = 1e-6


class Crowding:
    def __init__(self, tenancy: Tenancy) -> None:
        self.streams = defaultdict[str, dict[str, Demand]](dict)
        """By worker."""
        self._tenancy = tenancy
        self._by_worker = defaultdict[str, Load](Load)
        self._by_tenant = defaultdict[str, Load](Load)
        needs = defaultdict[str, list[tuple[str, Load]]](list)
        for worker, demand in tenancy.pool.placed.values():
            frame = tenancy.frame(demand, worker)
            needs[demand.tenant].append((worker, frame.times(_needed_rate(demand, frame))))
        self._guaranteed = {
            tenant: guaranteed_part(
                tenancy.claim(tenant, tenancy.in_pool(own).amounts, ADMISSION_LIMIT), tenancy.supply
            )
            for tenant, own in needs.items()
        }
        for stream, (worker, demand) in tenancy.pool.placed.items():
            self.add(stream, demand, worker)

    def add(self, stream: str, demand: Demand, worker: str) -> None:
        self.streams[worker][stream] = demand
        self._count(demand, worker, 1)

    def remove(self, stream: str, worker: str) -> None:
        self._count(self.streams[worker].pop(stream), worker, -1)

    def firm(self, demand: Demand, worker: str) -> Load:
        frame = self._tenancy.frame(demand, worker)
        return frame.times(max(self._owned_rate(demand, frame), min(demand.min_fps, demand.offered_fps)))

    def fullness(self, worker: str, extra: Load = Load()) -> float:  # noqa: B008 - it is immutable.
        whole = Load(1.0, self._tenancy.pool.workers[worker].link_bytes_per_s)
        return dominant_share(self._by_worker[worker].plus(extra).amounts, whole.amounts)

    def has_room(self, demand: Demand, worker: str) -> bool:
        return self.fullness(worker, self.firm(demand, worker)) <= _ROOMY

    def wrongs_an_owner(self, worker: str, demand: Demand | None = None) -> bool:
        """It is over full, with the stream if one is given, and a tenant with a guarantee shares it with another."""
        if self.fullness(worker, self.firm(demand, worker) if demand else Load()) <= 1:
            return False
        demands = [*self.streams[worker].values(), *([demand] if demand else [])]
        return len({each.tenant for each in demands}) > 1 and bool(self.owners(worker, demands))

    def owners(self, worker: str, demands: list[Demand]) -> set[str]:
        return {each.tenant for each in demands if self._owned_rate(each, self._tenancy.frame(each, worker))}

    def debt(self, tenant: str, *, in_memory: bool = False) -> float:
        """What it borrows even at its minimum rates, for its weight."""
        wants = {GPU_MEMORY: self._tenancy.gpu_memory(tenant)} if in_memory else self._by_tenant[tenant].amounts
        debt = indebtedness(self._tenancy.claim(tenant, wants), self._tenancy.supply)
        return debt if debt > _ROUNDING else 0.0

    def _owned_rate(self, demand: Demand, frame: Load) -> float:
        return self._guaranteed.get(demand.tenant, 0.0) * _needed_rate(demand, frame)

    def _count(self, demand: Demand, worker: str, times: int) -> None:
        firm = self.firm(demand, worker)
        self._by_worker[worker] = self._by_worker[worker].plus(firm, times)
        in_pool = self._tenancy.in_pool([(worker, firm)])
        self._by_tenant[demand.tenant] = self._by_tenant[demand.tenant].plus(in_pool, times)


def _needed_rate(demand: Demand, frame: Load) -> float:
    """What it sends within its declared rate, and no more than a worker can be counted on for."""
    rate = min(wanted_rate(demand, frame), demand.reserved_fps or float("inf"))
    return min(rate, ADMISSION_LIMIT / frame.compute) if frame.compute else rate
