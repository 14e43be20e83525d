"""Quotas in whole devices, for work that cannot share one: which jobs get them, and who gives back what was lent.

A plan depends only on what runs and what waits, so whoever carries it out needs no memory of earlier ones.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dualplane.policy.tenancy.guarantees import Devices, ceiling_parts, guaranteed_parts, is_of_type
from dualplane.policy.tenancy.shares import Claim, indebtedness
from dualplane.schemas.site.spec import Share, TenantSpec

DEVICES = "devices"

_ROUNDING = 1e-6


class DeviceQuota(NamedTuple):
    """A tenant's guarantee by kind of device, its weight and its ceilings, in whole devices."""

    guaranteed: Mapping[str, int] = {}
    weight: float = 1.0
    ceilings: Mapping[frozenset[str], int] = {}
    """The most that it may hold of these kinds together."""


def device_quotas(
    tenants: Mapping[str, TenantSpec], whole: Mapping[str, int], pool: Devices, capacity: Devices | None = None
) -> dict[str, DeviceQuota]:
    """`whole` are the devices that are given out whole. `pool` has those and the rest, which a share also spans."""
    parts = guaranteed_parts(tenants, pool, capacity)
    exact = {name: {kind: parts[name].get(kind, 0.0) * count for kind, count in whole.items()} for name in tenants}
    guaranteed = _apportion(exact, whole)
    return {
        name: DeviceQuota(guaranteed[name], spec.weight, _ceilings(spec.ceiling, whole, pool))
        for name, spec in tenants.items()
    }


def _floor(amount: float) -> int:
    return math.floor(amount + _ROUNDING)


def _ceilings(ceiling: Share, whole: Mapping[str, int], pool: Devices) -> dict[frozenset[str], int]:
    parts, groups = ceiling_parts(ceiling, pool), [frozenset(whole)]
    if isinstance(ceiling, dict):
        groups += [frozenset(kind for kind in whole if is_of_type(kind, name)) for name in ceiling]
        groups.append(frozenset(kind for kind in whole if not parts.get(kind)))
    return {kinds: _floor(sum(parts.get(kind, 0.0) * whole[kind] for kind in kinds)) for kinds in groups if kinds}


def _apportion(exact: Mapping[str, Devices], whole: Mapping[str, int]) -> dict[str, dict[str, int]]:
    """Rounds each amount up or down, so that half of one kind and half of another still make a device."""
    counts = {name: {kind: _floor(amount) for kind, amount in exact[name].items()} for name in exact}
    spare = {kind: count - sum(each[kind] for each in counts.values()) for kind, count in whole.items()}

    def round_up(name: str, tried: set[str]) -> bool:
        """Where a kind has none to spare, another tenant may be able to round up elsewhere instead."""
        for kind in sorted(whole, key=lambda kind: (counts[name][kind] - exact[name][kind], kind)):
            if kind in tried or exact[name][kind] - counts[name][kind] < _ROUNDING:
                continue
            tried.add(kind)
            if spare[kind]:
                spare[kind] -= 1
            else:
                rivals = (other for other in sorted(exact) if counts[other][kind] > _floor(exact[other][kind]))
                if (rival := next((other for other in rivals if round_up(other, tried)), None)) is None:
                    continue
                counts[rival][kind] -= 1
            counts[name][kind] += 1
            return True
        return False

    for name in sorted(exact):
        for _ in range(_floor(sum(exact[name].values())) - sum(counts[name].values())):
            round_up(name, set())
    return counts


Resources = Mapping[str, int]
"""`DEVICES`, and whatever else a box can run out of."""


class Box(NamedTuple):
    """A machine with devices of one kind. Its `room` is what it has without any of the jobs."""

    name: str
    kind: str
    room: Resources
    load: float = 0.0
    """From other work, where 1 is busy."""


class DeviceJob(NamedTuple):
    """A container job or a pod that needs whole devices."""

    id: str
    tenant: str | None
    """None for the cluster's own, which comes first, has no ceiling and is never evicted."""
    needs: Resources
    priority: int = 0
    """Counts only among its tenant's jobs."""
    created_s: float = 0.0
    box: str | None = None
    """None while it waits."""
    allowed: frozenset[str] = frozenset()
    """The boxes that could take it, if they had room."""
    leaving: bool = False
    stuck: bool = False
    """It has been leaving for too long, so nobody waits for its room."""
    protected: bool = False
    """To be evicted only if no other will do."""

    @property
    def devices(self) -> int:
        return self.needs.get(DEVICES, 0)


class Reclaim(NamedTuple):
    """The borrowers that are still to be evicted from a box. With none, enough jobs are leaving already."""

    box: str
    victims: list[DeviceJob]


@dataclass
class AllocationPlan:
    """What becomes of each waiting job: it starts, it has borrowers evicted, or it waits for a reason."""

    starts: dict[str, dict[str, float]] = field(default_factory=dict)
    """The boxes that it may start on now, with the load that each would then have. It is counted on the first."""
    reclaims: dict[str, Reclaim] = field(default_factory=dict)
    waits: dict[str, str] = field(default_factory=dict)


def allocate(boxes: Iterable[Box], jobs: Iterable[DeviceJob], quotas: Mapping[str, DeviceQuota]) -> AllocationPlan:
    """Owners take what is free, then what they have lent. The rest is lent to whoever has borrowed least."""
    ranked = sorted(jobs, key=lambda job: (job.tenant is not None, -job.priority, job.created_s, job.id))
    allocator = _Allocator(boxes, [job for job in ranked if job.box], quotas)
    waiting = [job for job in ranked if not job.box]
    waiting = [job for job in waiting if not allocator.start(job, allocator.owned_boxes(job))]
    waiting = [job for job in waiting if not allocator.take_back(job)]
    queues = defaultdict[str | None, deque[DeviceJob]](deque)
    for job in waiting:
        queues[job.tenant].append(job)
    while queues:
        tenant = min(queues, key=lambda tenant: (allocator.debt(tenant), queues[tenant][0].created_s))
        job = queues[tenant].popleft()
        if not allocator.start(job, allocator.open_boxes(job)):
            allocator.plan.waits[job.id] = allocator.why_waiting(job)
        if not queues[tenant]:
            del queues[tenant]
    return allocator.plan


def _fits(needs: Resources, room: Resources) -> bool:
    return all(amount <= room.get(name, 0) for name, amount in needs.items() if amount)


class _Allocator:
    """Builds a plan, and counts the room that is left on each box meanwhile."""

    def __init__(self, boxes: Iterable[Box], running: Sequence[DeviceJob], quotas: Mapping[str, DeviceQuota]) -> None:
        self.plan = AllocationPlan()
        self._quotas = quotas
        self._boxes = {box.name: box for box in sorted(boxes, key=lambda box: box.name)}
        self._free = {name: Counter(box.room) for name, box in self._boxes.items()}
        self._freeing = {name: Counter[str]() for name in self._boxes}
        self._supply = Counter[str]()
        self._held = defaultdict[str | None, Counter[str]](Counter)
        self._leaving = defaultdict[str | None, Counter[str]](Counter)
        self._borrowers = defaultdict[str, list[DeviceJob]](list)
        for box in self._boxes.values():
            self._supply[box.kind] += box.room.get(DEVICES, 0)
        owned = defaultdict[str | None, Counter[str]](Counter)
        for job in running:
            box = self._boxes[job.box or ""]
            self._count(job, box)
            if job.leaving:
                self._release(job, box)
            elif self._is_guaranteed(job, box.kind, owned[job.tenant]):
                owned[job.tenant][box.kind] += job.devices
            else:
                self._borrowers[box.name].append(job)

    def open_boxes(self, job: DeviceJob) -> list[Box]:
        """Those on which it would stay under its ceiling."""
        kinds = {kind for kind in self._supply if self._blocking_ceiling(job, kind) is None}
        return [box for box in self._boxes.values() if box.kind in kinds and box.name in job.allowed] if kinds else []

    def owned_boxes(self, job: DeviceJob) -> list[Box]:
        kinds = {kind for kind in self._supply if self._is_guaranteed(job, kind, self._held[job.tenant])}
        return [box for box in self.open_boxes(job) if box.kind in kinds] if kinds else []

    def debt(self, tenant: str | None) -> float:
        quota = self._quota(tenant)
        return indebtedness(Claim(self._held[tenant], quota.weight, quota.guaranteed), self._supply)

    def start(self, job: DeviceJob, boxes: Iterable[Box]) -> bool:
        loads = sorted((self._load(job, box), box.name) for box in boxes if _fits(job.needs, self._free[box.name]))
        if loads:
            self.plan.starts[job.id] = {name: load for load, name in loads}
            self._count(job, self._boxes[loads[0][1]])
        return bool(loads)

    def take_back(self, job: DeviceJob) -> bool:
        if not job.devices or not (owned := self.owned_boxes(job)):
            return False
        if self.start(job, self.open_boxes(job)):
            return True  # To borrow another kind costs nobody their work.
        if not (reclaim := min(self._reclaims(job, owned), key=self._harm, default=None)):
            return False
        box = self._boxes[reclaim.box]
        for victim in reclaim.victims:
            self._borrowers[box.name].remove(victim)
            self._release(victim, box)
        self._count(job, box)
        self.plan.reclaims[job.id] = reclaim
        return True

    def why_waiting(self, job: DeviceJob) -> str:
        if job.devices and self.owned_boxes(job):
            return f"{job.tenant or 'it'} may take devices back, but no one box would have room even then"
        if self.open_boxes(job):
            return f"{job.tenant} is beyond its guarantee, and nothing that fits is idle" if job.devices else "no room"
        kinds = {self._boxes[name].kind for name in job.allowed if name in self._boxes}
        ceilings = [most for kind in kinds if (most := self._blocking_ceiling(job, kind)) is not None]
        return f"{job.tenant} would pass its ceiling of {max(ceilings)}" if ceilings else "no box can take it"

    def _quota(self, tenant: str | None) -> DeviceQuota:
        return self._quotas.get(tenant or "", DeviceQuota())

    def _is_guaranteed(self, job: DeviceJob, kind: str, besides: Counter[str]) -> bool:
        if job.tenant is None or not job.devices:
            return True
        return besides[kind] + job.devices <= self._quota(job.tenant).guaranteed.get(kind, 0)

    def _blocking_ceiling(self, job: DeviceJob, kind: str) -> int | None:
        held, leaving = self._held[job.tenant], self._leaving[job.tenant]
        for kinds, most in self._quota(job.tenant).ceilings.items():
            if job.devices and kind in kinds and sum(held[each] + leaving[each] for each in kinds) + job.devices > most:
                return most
        return None

    def _load(self, job: DeviceJob, box: Box) -> float:
        devices = box.room.get(DEVICES, 0)
        return box.load + (1 - (self._free[box.name][DEVICES] - job.devices) / devices if devices else 0.0)

    def _count(self, job: DeviceJob, box: Box) -> None:
        self._free[box.name].subtract(job.needs)
        self._held[job.tenant][box.kind] += job.devices

    def _release(self, job: DeviceJob, box: Box) -> None:
        """It keeps its room, and counts towards its ceiling, until it is gone."""
        if not job.stuck:
            self._freeing[box.name].update(job.needs)
        self._held[job.tenant][box.kind] -= job.devices
        self._leaving[job.tenant][box.kind] += job.devices

    def _reclaims(self, job: DeviceJob, boxes: Iterable[Box]) -> Iterator[Reclaim]:
        """Takes all the borrowers off a box, and puts back those that still fit, the most deserving first."""
        debts = {tenant: self.debt(tenant) for tenant in self._held}
        for box in boxes:
            room, victims = self._free[box.name].copy(), []
            for freed in (self._freeing[box.name], *(each.needs for each in self._borrowers[box.name])):
                room.update(freed)
            if not _fits(job.needs, room):
                continue
            deserving = sorted(self._borrowers[box.name], key=lambda each: (not each.protected, debts[each.tenant]))
            for borrower in deserving:
                room.subtract(borrower.needs)
                if not _fits(job.needs, room):
                    room.update(borrower.needs)
                    victims.append(borrower)
            yield Reclaim(box.name, victims)

    def _harm(self, reclaim: Reclaim) -> tuple[float, ...]:
        victims = reclaim.victims
        return (
            sum(victim.protected for victim in victims),
            sum(victim.devices for victim in victims),
            -min((self.debt(victim.tenant) for victim in victims), default=0.0),
            max((victim.priority for victim in victims), default=0),
            -min((victim.created_s for victim in victims), default=0.0),
        )
