"""Turns the tenants' shares of the pool into quotas for each worker.

1. A guarantee covers declared rates, and then the streams that declare none.
2. Declared rates beyond it are lent what is left, by weighted dominant-resource fairness.
3. Anything else, a flood or a backlog, has what is left of its tenant's guarantee, and then shares the rest likewise.

Video jobs have what their tenant's streams leave of its guarantee and its ceiling. What they borrow beyond the
guarantee is also left by other tenants' streams, unless those want more than their worker.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from dualplane.policy.placement.rules import ADMISSION_LIMIT
from dualplane.policy.tenancy.entitlements import Load, Tenancy, TenantLoad
from dualplane.policy.tenancy.shares import Amounts, Claim, Key, divide, dominant_share, part_within
from dualplane.schemas.control.messages import BANDWIDTH, COMPUTE, GPU_MEMORY, TenantQuota

_HEADROOM = 1 / ADMISSION_LIMIT
_MARGIN = 0.15
"""Beyond the headroom, as far as the guarantee goes. A frame is charged more than its model's time, which drifts."""
_ROUNDS = 8
_WHOLE = 0.99
_SETTLED = 0.02
_NOMINAL = 0.02
"""The share of a worker that an idle tenant counts as, so that it keeps some weight to start with."""

Cell = tuple[str, str]
"""A tenant and a worker."""
Loads = Mapping[Cell, Load]


def plan_quotas(tenancy: Tenancy) -> dict[str, dict[str, TenantQuota]]:
    """By worker, and then by tenant."""
    held = {(tenant, worker): each for tenant, own in tenancy.loads.items() for worker, each in own.items()}
    cells = {cell: each for cell, each in held.items() if each.streams}
    jobs = {cell: each.wanted_by_jobs for cell, each in held.items() if each.jobs}
    declared = {cell: each.declared.times(_HEADROOM) for cell, each in cells.items()}
    whole = {cell: _whole_worker(each) for cell, each in cells.items()}
    ceilings = _spread_ceilings(tenancy, {cell: each.wanted for cell, each in cells.items()}, {})
    wanted = {cell: _within(each.wanted, ceilings[cell]) for cell, each in cells.items()}

    promised, owned, standby = _spend_guarantees(tenancy, cells)
    in_use = _sum(owned, _within_guarantee(tenancy, {cell: wanted[cell].beyond(owned[cell]) for cell in cells}, owned))
    for_jobs = _within_guarantee(tenancy, jobs, in_use)
    lent, _ = _lend(tenancy, {cell: declared[cell].beyond(promised[cell]) for cell in cells}, _sum(owned, for_jobs), {})
    unclaimed = _within_guarantee(tenancy, whole, owned, lent)
    weights = _weights(tenancy, wanted, _sum(owned, lent, unclaimed), lent)
    lacking = _ahead_of_jobs(tenancy, wanted, _sum(in_use, lent), jobs)
    ahead, _ = _lend(tenancy, lacking, _sum(in_use, for_jobs, lent), {})

    own = _as_quotas(_sum(owned, standby), _sum(lent, unclaimed, ahead), weights, ceilings)
    if jobs:
        guaranteed, ceilings = _sum(in_use, for_jobs), _spread_ceilings(tenancy, jobs, wanted)
        wanted = _sum(wanted, jobs)
        wanted |= {cell: _within(wanted[cell], ceilings[cell]) for cell in jobs}
        weights = _weights(tenancy, wanted, _sum(guaranteed, lent), lent)
        joints = _as_quotas({cell: guaranteed[cell] for cell in jobs}, _sum(lent, ahead), weights, ceilings)
        for cell, joint in joints.items():
            own[cell] = own.get(cell, joint).model_copy(update={"with_jobs": joint})
    quotas = defaultdict[str, dict[str, TenantQuota]](dict)
    for (tenant, worker), each in own.items():
        quotas[worker][tenant] = each
    return quotas


def _spend_guarantees(tenancy: Tenancy, cells: Mapping[Cell, TenantLoad]) -> tuple[Loads, Loads, Loads]:
    """What they cover of the declared rates, what of all streams, and what is kept ready beyond that.

    A tenant that asks for no more than its guarantee needs it just where its streams are, so it goes first. One that
    asks for more can have its guarantee on whichever of its workers has room.
    """
    owned = _sum()

    def spend(asks: Loads) -> Loads:
        given = _within_guarantee(tenancy, asks, owned)
        owned.update(_sum(owned, given))
        return given

    declared = {cell: each.declared for cell, each in cells.items()}
    undeclared = {cell: each.undeclared for cell, each in cells.items()}
    declared_first, declared_later = _owners_and_borrowers(tenancy, declared, declared)
    undeclared_first, undeclared_later = _owners_and_borrowers(tenancy, undeclared, _sum(declared, undeclared))
    promised = spend(declared_first)
    spend(undeclared_first)
    promised = _sum(promised, spend({cell: load.times(_MARGIN) for cell, load in declared_first.items()}))
    # For streams that may start at any moment, sooner than their rate can be measured. Until then it is lent.
    open_ended = {cell: _whole_worker(cells[cell]) for cell in undeclared_first if cells[cell].open_ended}
    standby = _within_guarantee(tenancy, open_ended, owned)
    promised = _sum(promised, spend(declared_later))
    spend(undeclared_later)
    return promised, owned, standby


def _owners_and_borrowers(tenancy: Tenancy, asks: Loads, totals: Loads) -> tuple[Loads, Loads]:
    """The asks with their headroom: of the tenants whose totals are within their guarantees, and of the others."""
    owners = {tenant for tenant, total in _by_tenant(tenancy, totals).items() if tenancy.covered(tenant, total) == 1}
    ample = {cell: load.times(_HEADROOM) for cell, load in asks.items()}
    first = {cell: load for cell, load in ample.items() if cell[0] in owners}
    return first, {cell: load for cell, load in ample.items() if cell not in first}


def _as_quotas(
    guaranteed: Loads, reserved: Loads, weights: Mapping[Cell, float], ceilings: Mapping[Cell, dict[str, float]]
) -> dict[Cell, TenantQuota]:
    return {
        cell: TenantQuota(
            guaranteed=load.amounts, reserved=reserved[cell].amounts, weight=weights[cell], ceiling=ceilings[cell]
        )
        for cell, load in guaranteed.items()
    }


def _weights(tenancy: Tenancy, wanted: Loads, assured: Loads, lent: Loads) -> dict[Cell, float]:
    """For what is wanted beyond all that is assured."""
    used = {cell: _within(load, assured[cell].amounts) for cell, load in wanted.items()}
    used_loans = {cell: _within(load, used[cell].amounts) for cell, load in lent.items()}
    return _lend(tenancy, {cell: load.beyond(used[cell]) for cell, load in wanted.items()}, used, used_loans)[1]


def _ahead_of_jobs(tenancy: Tenancy, wanted: Loads, assured: Loads, jobs: Loads) -> dict[Cell, Load]:
    """What streams that share a worker with a job still lack, where the job's yielding is enough for them all."""
    totals = _by_worker(wanted)
    roomy = {
        worker
        for _, worker in jobs
        if part_within(totals[worker].amounts, _rooms(tenancy)[worker].times(_WHOLE).amounts) == 1
    }
    return {cell: load.times(_HEADROOM).beyond(assured[cell]) for cell, load in wanted.items() if cell[1] in roomy}


def _within(load: Load, limits: Amounts) -> Load:
    return load.times(part_within(load.amounts, limits))


def _within_guarantee(tenancy: Tenancy, asks: Loads, spent: Loads, *lent: Loads) -> dict[Cell, Load]:
    """As much of the asks as fits both what is left of each guarantee and what is left of each worker.

    What a full worker cannot give a tenant goes to its asks on the others.
    """
    given = _sum()
    for _ in range(_ROUNDS):
        more, full = _in_proportion(tenancy, asks, _sum(spent, given), *lent)
        given = _sum(given, more)
        asks = {cell: ask.beyond(more[cell]) for cell, ask in asks.items() if cell[1] not in full}
        if not (full and asks):
            break
    return given


def _in_proportion(tenancy: Tenancy, asks: Loads, spent: Loads, *lent: Loads) -> tuple[Loads, set[str]]:
    """The same part of each of a tenant's asks, but less on a worker that this fills. Returns those workers too."""
    asked, gone = _by_tenant(tenancy, asks), _by_tenant(tenancy, spent)
    known, parts = [name for name in (COMPUTE, BANDWIDTH) if name in tenancy.supply], {}
    for tenant, total in asked.items():
        guaranteed, taken = tenancy.claim(tenant, {}).guaranteed, gone[tenant].amounts
        parts[tenant] = part_within(total.amounts, {name: guaranteed[name] - taken[name] for name in known})
    given = {cell: ask.times(parts[cell[0]]) for cell, ask in asks.items()}
    rooms = _rooms(tenancy, spent, *lent)
    fits = {worker: part_within(total.amounts, rooms[worker].amounts) for worker, total in _by_worker(given).items()}
    full = {worker for worker, part in fits.items() if part < 1}
    return {cell: load.times(fits[cell[1]]) for cell, load in given.items()}, full


def _lend(tenancy: Tenancy, asks: Loads, taken: Loads, earlier: Loads) -> tuple[dict[Cell, Load], dict[Cell, float]]:
    """Each worker divides its own room, and a tenant's weight goes to where it borrows. Repeated, that evens out the
    pool: who gets much on one worker has less weight on the others. Returns what is lent, and those weights.
    """
    rooms, before = _rooms(tenancy, taken), _by_tenant(tenancy, earlier)
    by_worker = defaultdict[str, list[Cell]](list)
    for cell in asks:
        by_worker[cell[1]].append(cell)
    memory = {tenant: max(tenancy.borrowed_memory(tenant), 0.0) for tenant, _ in asks}
    weights, given = {cell: tenancy.spec(cell[0]).weight for cell in asks}, dict[Cell, Load]()
    for _ in range(_ROUNDS):
        for worker, cells in by_worker.items():
            parts = divide({cell: Claim(asks[cell].amounts, weights[cell]) for cell in cells}, rooms[worker].amounts)
            given |= {cell: asks[cell].times(part) for cell, part in parts.items()}
        totals = {
            tenant: dominant_share(total.plus(before[tenant]).amounts | {GPU_MEMORY: memory[tenant]}, tenancy.supply)
            for tenant, total in _by_tenant(tenancy, given).items()
        }
        former, weights = weights, {cell: _weight(tenancy, cell, load, totals[cell[0]]) for cell, load in given.items()}
        if given == asks or all(math.isclose(weights[cell], former[cell], rel_tol=_SETTLED) for cell in asks):
            break
    return given, weights


def _weight(tenancy: Tenancy, cell: Cell, here: Load, everywhere: float) -> float:
    tenant, worker = cell
    nominal = _NOMINAL * tenancy.capacity.by_worker[worker]
    share = dominant_share(tenancy.in_pool([(worker, here)]).amounts, tenancy.supply)
    return tenancy.spec(tenant).weight * (share + nominal) / (everywhere + nominal)


def _spread_ceilings(tenancy: Tenancy, asks: Loads, spent: Loads) -> dict[Cell, dict[str, float]]:
    """What is spent on each worker, and of the rest a part in proportion to its ask, with what is to spare evenly."""
    asked, gone, places = _by_tenant(tenancy, asks), _by_tenant(tenancy, spent), Counter(tenant for tenant, _ in asks)
    left = {
        tenant: {
            name: max(most - gone[tenant].amounts[name], 0.0)
            for name, most in tenancy.claim(tenant, {}).ceiling.items()
            if name != GPU_MEMORY
        }
        for tenant in places
    }
    ceilings: dict[Cell, dict[str, float]] = {}
    for (tenant, worker), ask in asks.items():
        units, total = {COMPUTE: tenancy.capacity.by_worker[worker], BANDWIDTH: 1.0}, asked[tenant].amounts
        ceilings[tenant, worker] = {
            name: spent.get((tenant, worker), Load()).amounts[name]
            + ask.amounts[name] * part_within({name: total[name]}, left[tenant])
            + max(most - total[name], 0.0) / places[tenant] / units[name]
            for name, most in left[tenant].items()
        }
    return ceilings


def _whole_worker(held: TenantLoad) -> Load:
    sample = held.wanted.plus(held.declared)
    return sample.times(1 / sample.compute) if sample.compute > 0 else Load(1.0)


def _rooms(tenancy: Tenancy, *taken: Loads) -> dict[str, Load]:
    totals = _by_worker(_sum(*taken))
    return {name: Load(1.0, each.link_bytes_per_s).beyond(totals[name]) for name, each in tenancy.pool.workers.items()}


def _sum(*parts: Loads) -> dict[Cell, Load]:
    return _grouped(item for part in parts for item in part.items())


def _by_worker(loads: Loads) -> dict[str, Load]:
    return _grouped((worker, load) for (_, worker), load in loads.items())


def _by_tenant(tenancy: Tenancy, loads: Loads) -> dict[str, Load]:
    return _grouped((tenant, tenancy.in_pool([(worker, load)])) for (tenant, worker), load in loads.items())


def _grouped(loads: Iterable[tuple[Key, Load]]) -> dict[Key, Load]:
    totals = defaultdict[Key, Load](Load)
    for key, load in loads:
        totals[key] = totals[key].plus(load)
    return totals
