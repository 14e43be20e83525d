"""Admission between tenants: none passes its ceiling, and room that was only lent goes back to its owner."""

from collections.abc import Mapping
from functools import partial

from dualplane.policy.placement.loads import Demand, WorkerLoad
from dualplane.policy.placement.pool import Unplaced, make_room
from dualplane.policy.placement.rules import ADMISSION_LIMIT
from dualplane.policy.tenancy.entitlements import Load, Tenancy
from dualplane.policy.tenancy.shares import Claim, divide, dominant_share, guaranteed_part, indebtedness
from dualplane.schemas.control.messages import COMPUTE, GPU_MEMORY

_WHOLE = 1 - 1e-6
_WORKERS_TRIED = 3
_FULL = 0.8
_LEAST_ROOM = 0.1


class Admission:
    """Admits streams. Declared rates may reserve only `ADMISSION_LIMIT` of a tenant's share, as of a worker."""

    def __init__(self, tenancy: Tenancy) -> None:
        self._tenancy = tenancy
        self._pool = tenancy.pool
        self._declared = {tenant: tenancy.declared(tenant) for tenant in list(tenancy.loads)}
        self._no_lent_room: set[Demand] = set()

    def add(self, worker: str, demand: Demand, times: int = 1) -> None:
        self._tenancy.add(worker, demand, times)
        self._declared[demand.tenant] = self._declared_with(demand, worker, times)
        self._no_lent_room.clear()

    def rank(self, tenant: str) -> float:
        """The lowest goes first: the furthest below its guarantee, and then who has borrowed least for its weight."""
        wants = self._declared.get(tenant, Load()).amounts | {GPU_MEMORY: self._tenancy.gpu_memory(tenant)}
        supply = self._tenancy.supply
        below = dominant_share(wants, supply) - ADMISSION_LIMIT * self._tenancy.guaranteed_share(tenant)
        return below if below < 0 else indebtedness(self._tenancy.claim(tenant, wants, ADMISSION_LIMIT), supply)

    def place(self, demand: Demand) -> str | Unplaced:
        choice = self._pool.place(demand, admitted=False)
        if isinstance(choice, Unplaced) and choice.refused:
            choice = self._lent_room(demand) or choice
        elif isinstance(choice, str) and self._meets_borrowers(demand, choice):
            choice = self._owed_room(demand, self._pool.eligible(demand, self._pool.workers)) or choice
        if isinstance(choice, str) and (reason := self.over_ceiling(demand, choice)):
            return Unplaced(reason, refused=True)
        return choice

    def objection(self, demand: Demand, worker: str) -> str | None:
        """Why a stream, which is not counted on its worker now, could not stay there."""
        reason = self._pool.objection(demand, self._pool.workers[worker], admitted=False)
        if reason and self._room_with_loans(demand, [worker]) is None:
            return f"{worker} {reason}; {make_room(demand)}"
        return self.over_ceiling(demand, worker)

    def over_ceiling(self, demand: Demand, worker: str) -> str | None:
        tenancy, tenant = self._tenancy, demand.tenant
        ceiling, limits = tenancy.ceiling_share(tenant), tenancy.claim(tenant, {}).ceiling
        if COMPUTE not in limits:
            return None
        after = self._declared_with(demand, worker).compute
        if demand.reserved_fps and after * _WHOLE > ADMISSION_LIMIT * limits[COMPUTE]:
            needed = after / ADMISSION_LIMIT / tenancy.supply[COMPUTE]
            return f"tenant {tenant} has a ceiling of {ceiling:.0%}, and needs {needed:.0%}; lower fps, or raise it"
        return self.over_gpu_memory(demand, worker)

    def over_gpu_memory(self, demand: Demand, worker: str) -> str | None:
        tenancy, tenant = self._tenancy, demand.tenant
        ceiling, limits = tenancy.ceiling_share(tenant), tenancy.claim(tenant, {}).ceiling
        users = tenancy.users_of(demand.model_identity, worker)
        added = 0.0 if tenant in users else tenancy.model_memory(demand.model_identity, worker) / (len(users) + 1)
        if added and tenancy.gpu_memory(tenant, with_jobs=demand.is_job) + added > limits.get(GPU_MEMORY, float("inf")):
            return (
                f"tenant {tenant} has a ceiling of {ceiling:.0%}, and one more model would pass it in GPU memory; "
                "use a model that it has already, or raise it"
            )
        return None

    def _lent_room(self, demand: Demand) -> str | None:
        if demand in self._no_lent_room:
            return None
        self._no_lent_room.add(demand)
        return self._room_with_loans(demand, self._pool.eligible(demand, self._pool.workers))

    def _meets_borrowers(self, demand: Demand, worker: str) -> bool:
        """Whether the usual choice went by loads that would give way. Without a declared rate, it may need any room."""
        workers = [self._pool.workers[worker]] if demand.reserved_fps else self._pool.workers.values()
        if not demand.has_guarantee or all(self._pool.with_stream(w, demand).expected <= _FULL for w in workers):
            return False
        return any(part < _WHOLE for part in self._covered_of_others(demand.tenant).values())

    def _owed_room(self, demand: Demand, workers: list[str]) -> str | None:
        """For a stream within its tenant's guarantee, to which all give way that have declared more than theirs.

        The whole guarantee counts here, so that a pool that is measured a little slower today refuses no owner.
        """
        tenancy, tenant = self._tenancy, demand.tenant
        if demand.is_job or not demand.has_guarantee or not workers:
            return None
        if tenancy.covered(tenant, self._declared_with(demand, workers[0])) < _WHOLE:
            return None
        others = {other: load for other, load in self._declared.items() if other != tenant}
        parts = {other: tenancy.covered(other, load, ADMISSION_LIMIT) for other, load in others.items()}
        kept = {other: part for other, part in parts.items() if part < _WHOLE}
        nothing = dict.fromkeys(kept, 0.0)
        fitting = [name for name in workers if self._shortfall(demand, name) * _WHOLE <= self._lent_on(name, nothing)]
        fitting.sort(key=partial(self._crowding, demand, self._covered_of_others(tenant)))
        return next((name for name in fitting[:_WORKERS_TRIED] if self._leaves_guarantees(demand, name, kept)), None)

    def _leaves_guarantees(self, demand: Demand, worker: str, kept: Mapping[str, float]) -> bool:
        """Whether the guaranteed parts of the borrowers' streams would fit there too, or could move elsewhere."""
        pool = self._pool

        def room(load: WorkerLoad) -> float:
            return 1 - load.reserved + self._lent_on(load.name, kept)

        def need(stream: Demand, name: str) -> float:
            return kept[stream.tenant] * stream.reserved_fps * pool.frame_cost(stream, pool.workers[name])

        if (left := room(pool.with_stream(pool.workers[worker], demand))) >= 0:
            return True
        rooms = {name: room(each) for name, each in pool.workers.items() if name != worker}
        for stream in (each for name, each in pool.placed.values() if name == worker and each.tenant in kept):
            if target := next(
                (name for name in pool.eligible(stream, rooms) if need(stream, name) <= rooms[name]), None
            ):
                rooms[target] -= need(stream, target)
                if (left := left + need(stream, worker)) >= 0:
                    return True
        return False

    def _covered_of_others(self, tenant: str) -> dict[str, float]:
        """The part of each other tenant's load that is within its guarantee."""
        return {other: self._tenancy.covered_now(other) for other in self._tenancy.loads if other != tenant}

    def _crowding(self, demand: Demand, covered: Mapping[str, float], worker: str) -> float:
        """With the stream, the part that its tenant would take of what the others' guarantees leave of the worker."""
        tenancy, theirs = self._tenancy, Load()
        here = {tenant: own[worker].expected for tenant, own in tenancy.loads.items() if worker in own}
        ours = here.pop(demand.tenant, Load()).plus(tenancy.frame(demand, worker), demand.expected_fps)
        for tenant, load in here.items():
            theirs = theirs.plus(load, covered[tenant])
        return tenancy.share_of_worker(worker, ours) / max(1 - tenancy.share_of_worker(worker, theirs), _LEAST_ROOM)

    def _shortfall(self, demand: Demand, worker: str) -> float:
        return self._pool.with_stream(self._pool.workers[worker], demand).reserved - ADMISSION_LIMIT

    def _room_with_loans(self, demand: Demand, workers: list[str]) -> str | None:
        """Of the workers that would have room once borrowers gave way, the one where they would have to give least.

        A guarantee is also good for room that is scattered over the pool, which moves will gather.
        """
        if owed := self._owed_room(demand, workers):
            return owed
        if not workers or (kept := self._kept_by_others(demand, workers[0])) is None:
            return None
        shortfalls = {name: self._shortfall(demand, name) for name in workers}
        nearest = sorted(workers, key=shortfalls.__getitem__)
        unmet = {name: shortfalls[name] * _WHOLE - self._lent_on(name, kept) for name in nearest}
        if chosen := next((name for name in nearest if unmet[name] <= 0), None):
            return chosen
        if not self._is_guaranteed(demand, workers[0]):
            return None
        return next((name for name in nearest[:_WORKERS_TRIED] if unmet[name] <= self._movable(name, kept)), None)

    def _lent_on(self, worker: str, kept: Mapping[str, float]) -> float:
        loads = ((tenant, own.get(worker)) for tenant, own in self._tenancy.loads.items())
        return sum((1 - kept.get(tenant, 1.0)) * each.declared.compute for tenant, each in loads if each)

    def _movable(self, worker: str, kept: Mapping[str, float]) -> float:
        """The share of it that other tenants have a right to, but could have elsewhere."""
        others = {name: each for name, each in self._pool.workers.items() if name != worker}
        freed = 0.0
        for demand in (demand for name, demand in self._pool.placed.values() if name == worker):
            targets = (each for each in others.values() if not self._pool.objection(demand, each, admitted=False))
            if demand.tenant in kept and demand.reserved_fps and (target := next(targets, None)):
                others[target.name] = self._pool.with_stream(target, demand)
                freed += kept[demand.tenant] * demand.reserved_fps * self._tenancy.frame(demand, worker).compute
        return freed

    def _is_guaranteed(self, demand: Demand, worker: str) -> bool:
        return self._tenancy.covered(demand.tenant, self._declared_with(demand, worker), ADMISSION_LIMIT) >= _WHOLE

    def _kept_by_others(self, demand: Demand, worker: str) -> dict[str, float] | None:
        """The part of their declared rates that each has the better claim to. None if ours is not good for all."""
        declared = self._declared | {demand.tenant: self._declared_with(demand, worker)}
        claims: dict[str, Claim] = {
            tenant: self._tenancy.claim(tenant, load.amounts, ADMISSION_LIMIT) for tenant, load in declared.items()
        }
        supply = {name: ADMISSION_LIMIT * amount for name, amount in self._tenancy.supply.items()}
        kept = {tenant: guaranteed_part(claim, supply) for tenant, claim in claims.items()}
        if not self._is_guaranteed(demand, worker):
            kept = divide(claims, supply)
        return kept if kept.pop(demand.tenant) >= _WHOLE else None

    def _declared_with(self, demand: Demand, worker: str, times: int = 1) -> Load:
        own = self._tenancy.in_pool([(worker, self._tenancy.frame(demand, worker))])
        return self._declared.get(demand.tenant, Load()).plus(own, times * demand.reserved_fps)
