"""The boxes, the tenants' guarantees and the jobs of a replay."""

import math
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dualplane.policy.jobs.facts import JobFacts

ONE_KIND = "gpu"
BOX_GPUS = 8
_COVERED_SHARE = 0.9

Throughputs = Mapping[str, Mapping[str, float]]
"""By program and kind, in any unit."""


class ReplayCluster(NamedTuple):
    """GPUs by kind, which come in boxes of one kind, and who is guaranteed them."""

    gpus: Mapping[str, int]
    quotas: Mapping[str, float] = {}
    """All the GPUs of each kind are guaranteed to these tenants, in this proportion."""
    box_gpus: int = BOX_GPUS


class ReplayJob(NamedTuple):
    """A trace's job, with what only the replay knows: its speed on each kind of GPU."""

    facts: JobFacts
    gpus: int
    program: str
    speeds: Mapping[str, float]

    @property
    def work_s(self) -> float:
        """Its run time at the mean of the kinds' throughputs."""
        return self.facts.duration_s or 0.0

    @property
    def is_narrowed(self) -> bool:
        return self.gpus < self.facts.gpus

    def run_s(self, kind: str) -> float:
        return self.work_s / self.speeds[kind]


def replay_jobs(
    jobs: Sequence[JobFacts], kinds: Sequence[str], widest: int, throughputs: Throughputs | None, seed: int = 0
) -> list[ReplayJob]:
    """Each job draws a program. One that is wider than a box runs on one box, for as much GPU time."""
    speeds = {
        program: {kind: rates[kind] * len(kinds) / sum(rates[each] for each in kinds) for kind in kinds}
        for program, rates in (throughputs or {"": dict.fromkeys(kinds, 1.0)}).items()
    }
    replayed = []
    for job, program in zip(jobs, random.Random(seed).choices(sorted(speeds), k=len(jobs)), strict=True):
        if (gpus := math.ceil(job.gpus)) > widest:
            job = job._replace(duration_s=(job.duration_s or 0.0) * gpus / widest)
        replayed.append(ReplayJob(job, min(gpus, widest), program, speeds[program]))
    return replayed


def in_equal_parts(gpus: float, kinds: Sequence[str]) -> dict[str, int]:
    """Each is rounded up to whole boxes."""
    return dict.fromkeys(kinds, BOX_GPUS * max(math.ceil(gpus / len(kinds) / BOX_GPUS), 1))


def sized_for(jobs: Sequence[ReplayJob], kinds: Sequence[str], since_s: float) -> ReplayCluster:
    """Equal parts of each kind that cover the demand for nine tenths of the time from then on.

    Several tenants are each guaranteed the part of the GPU time that they ask for.
    """
    until_s = jobs[-1].facts.submit_s
    submits_s, gpus = np.array([job.facts.submit_s for job in jobs]), np.array([job.gpus for job in jobs])
    ends_s = submits_s + [job.work_s for job in jobs]
    starts_s, ends_s = (np.clip(times_s, since_s, max(until_s, since_s + 1)) for times_s in (submits_s, ends_s))
    order = np.argsort(changes_s := np.concatenate([starts_s, ends_s]), kind="stable")
    demand, spans_s = np.concatenate([gpus, -gpus])[order].cumsum()[:-1], np.diff(changes_s[order])
    usual = np.quantile(demand, _COVERED_SHARE, weights=spans_s, method="inverted_cdf") if spans_s.any() else 0
    asked = Counter[str]()
    for job, gpu_s in zip(jobs, gpus * (ends_s - starts_s), strict=True):
        asked[job.facts.tenant] += gpu_s
    return ReplayCluster(in_equal_parts(usual, kinds), dict(+asked) if len(asked) > 1 else {})
