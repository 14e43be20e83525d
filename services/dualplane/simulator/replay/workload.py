"""A trace's jobs with what only the replay knows: how long each would take on each kind of GPU."""

import random
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dualplane.policy.jobs.facts import JobFacts
from dualplane.simulator.replay.cluster import Pools, pool_of, whole_gpus

Throughputs = Mapping[str, Mapping[str, float]]
"""By program and kind, in any unit."""


class ReplayJob(NamedTuple):
    facts: JobFacts
    gpus: int
    work_s: float
    """Its run time at the mean of the kinds' throughputs."""
    program: int
    speeds: Mapping[str, float]

    @property
    def is_narrowed(self) -> bool:
        return self.gpus < whole_gpus(self.facts)


def tasks_of(jobs: Sequence[JobFacts], pools: Pools, throughputs: Throughputs | None, seed: int = 0) -> list[ReplayJob]:
    """Each job draws a program. One that is wider than its pool runs on what there is, for as much GPU time."""
    kinds = sorted({kind for pool in pools.values() for kind in pool})
    rates = [throughputs[name] for name in sorted(throughputs)] if throughputs else [dict.fromkeys(kinds, 1.0)]
    speeds = [{kind: rate[kind] * len(kinds) / sum(rate[each] for each in kinds) for kind in kinds} for rate in rates]
    widest = {name: max(pool.values(), default=0) for name, pool in pools.items()}
    chance = random.Random(seed)
    tasks = []
    for job in jobs:
        gpus = min(whole_gpus(job), widest[pool_of(job, pools)])
        stretch, program = whole_gpus(job) / gpus, chance.randrange(len(speeds))
        tasks.append(ReplayJob(job, gpus, (job.duration_s or 0.0) * stretch, program, speeds[program]))
    return tasks
