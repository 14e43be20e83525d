"""The GPUs that a trace is replayed on. They are only counted: a job takes any GPUs of one kind in its pool."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from dualplane.policy.jobs.facts import JobFacts

Pools = Mapping[str, Mapping[str, int]]
"""GPUs by tenant and kind."""

EVERYONE = ""
"""The pool of every tenant that has none of its own."""
ONE_KIND = "gpu"
BOX_GPUS = 8
_ENOUGH = 0.9


def whole_gpus(job: JobFacts) -> int:
    return math.ceil(job.gpus)


def quotas_from_demand(jobs: Iterable[JobFacts]) -> dict[str, int]:
    """For each tenant, what would let no job wait for nine tenths of the time in which it has any."""
    changes = defaultdict[str, list[tuple[float, int]]](list)
    for job in jobs:
        changes[job.tenant] += (job.submit_s, whole_gpus(job)), (job.submit_s + (job.duration_s or 0), -whole_gpus(job))
    return {tenant: _usual_peak(sorted(each)) for tenant, each in changes.items()}


def _usual_peak(changes: Sequence[tuple[float, int]]) -> int:
    spent_s = defaultdict[int, float](float)
    gpus, since_s = 0, 0.0
    for at_s, change in changes:
        if gpus > 0:
            spent_s[gpus] += at_s - since_s
        gpus, since_s = gpus + change, at_s
    left_s = _ENOUGH * sum(spent_s.values())
    for gpus in sorted(spent_s):
        left_s -= spent_s[gpus]
        if left_s <= 0:
            return gpus
    return 1


def in_equal_parts(quotas: Mapping[str, int], kinds: Sequence[str]) -> Pools:
    """Of several kinds, each part is rounded up to whole boxes."""
    step = BOX_GPUS if len(kinds) > 1 else 1
    return {name: dict.fromkeys(kinds, step * math.ceil(gpus / len(kinds) / step)) for name, gpus in quotas.items()}


def in_proportion(quotas: Mapping[str, int], gpus: Mapping[str, int]) -> Pools:
    """Deals these GPUs out, each to the tenant that is furthest below its part."""
    total = sum(quotas.values())
    pools = {tenant: Counter[str]() for tenant in quotas}
    dealt = 0
    for kind, count in gpus.items():
        dealt += count
        for tenant, quota in quotas.items():
            pools[tenant][kind] = count * quota // total
        for _ in range(count - sum(pool[kind] for pool in pools.values())):
            shortfalls = {tenant: dealt * quota / total - pools[tenant].total() for tenant, quota in quotas.items()}
            pools[max(shortfalls, key=shortfalls.__getitem__)][kind] += 1
    return {tenant: dict(+pool) for tenant, pool in pools.items()}


def pooled(pools: Pools) -> Pools:
    return {EVERYONE: dict(sum(map(Counter, pools.values()), Counter[str]()))}


def pool_of(job: JobFacts, pools: Pools) -> str:
    return job.tenant if job.tenant in pools else EVERYONE
