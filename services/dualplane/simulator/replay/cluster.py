"""The GPUs and the jobs of a replay. GPUs are only counted: a job takes any GPUs of one kind in its pool."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from dualplane.policy.jobs.facts import JobFacts

Pools = Mapping[str, Mapping[str, int]]
"""GPUs by tenant and kind."""

EVERYONE = ""
"""The pool of every tenant that has none of its own."""
ONE_KIND = "gpu"
BOX_GPUS = 8
_COVERED_SHARE = 0.9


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
    left_s = _COVERED_SHARE * sum(spent_s.values())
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


Throughputs = Mapping[str, Mapping[str, float]]
"""By program and kind, in any unit."""


class ReplayJob(NamedTuple):
    """A trace's job, with what only the replay knows: its speed on each kind of GPU."""

    facts: JobFacts
    gpus: int
    work_s: float
    """Its run time at the mean of the kinds' throughputs."""
    program: int
    speeds: Mapping[str, float]

    @property
    def is_narrowed(self) -> bool:
        return self.gpus < whole_gpus(self.facts)


def replay_jobs(
    jobs: Sequence[JobFacts], pools: Pools, throughputs: Throughputs | None, seed: int = 0
) -> list[ReplayJob]:
    """Each job draws a program. One that is wider than its pool runs on what there is, for as much GPU time."""
    kinds = sorted({kind for pool in pools.values() for kind in pool})
    rates = [throughputs[name] for name in sorted(throughputs)] if throughputs else [dict.fromkeys(kinds, 1.0)]
    speeds = [{kind: rate[kind] * len(kinds) / sum(rate[each] for each in kinds) for kind in kinds} for rate in rates]
    widest = {name: max(pool.values(), default=0) for name, pool in pools.items()}
    rng = random.Random(seed)
    replayed = []
    for job in jobs:
        gpus = min(whole_gpus(job), widest[pool_of(job, pools)])
        stretch, program = whole_gpus(job) / gpus, rng.randrange(len(speeds))
        replayed.append(ReplayJob(job, gpus, (job.duration_s or 0.0) * stretch, program, speeds[program]))
    return replayed
