"""Replays submits and ends in the order of time, scheduling after each, and sums up the waits."""

import heapq
import math
import statistics
from bisect import bisect_left, insort
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from dualplane.forecast.timeline import FinishedJobs, image_slowness
from dualplane.policy.jobs.queue import Booking, ClusterState, Host, QueuedJob, Rules, rank, starts
from dualplane.simulator.replay.cluster import Pools, ReplayJob, pool_of

_REFIT_GROWTH = 1.05
_REFIT_RUNS = 20
_RECENT_RUNS = 5
_GUESS_S = 600.0


class RunTimeEstimator(Protocol):
    """Predicts run times, and is told each true one when its job ends."""

    def run_s(self, job: ReplayJob) -> Mapping[str, float]:
        """By kind. Asked once, at its submit."""

    def note_end(self, job: ReplayJob, kind: str, run_s: float) -> None: ...


class LearnedRunTimes:
    """The median of the last five similar jobs, times each kind's slowness for its program.

    Only runs that have ended in this very replay count. Forecasts made beforehand would go by the trace's clock, on
    which no job waits, and so would learn of some ends early.
    """

    def __init__(self, kinds: Sequence[str]) -> None:
        self._kinds = kinds
        self._recent_s = defaultdict[Hashable, deque[float]](lambda: deque(maxlen=_RECENT_RUNS))
        self._predicted_s: dict[int, float] = {}
        self._factors: dict[int, list[float]] = {}
        self._unknown = [1.0] * len(kinds)
        self._runs: list[tuple[int, int, float]] = []
        self._refit_at = float(_REFIT_RUNS)

    def run_s(self, job: ReplayJob) -> Mapping[str, float]:
        recent_s = next(filter(None, map(self._recent_s.get, _groups(job))), [_GUESS_S])
        self._predicted_s[id(job)] = usual_s = statistics.median(recent_s)
        return {kind: usual_s * factor for kind, factor in zip(self._kinds, self._factors_of(job), strict=True)}

    def note_end(self, job: ReplayJob, kind: str, run_s: float) -> None:
        column = self._kinds.index(kind)
        for group in _groups(job):
            self._recent_s[group].append(max(run_s / self._factors_of(job)[column], 1.0))
        self._runs.append((job.program, column, math.log(max(run_s, 1.0) / self._predicted_s.pop(id(job)))))
        if len(self._kinds) > 1 and len(self._runs) >= self._refit_at:
            self._refit()

    def _factors_of(self, job: ReplayJob) -> list[float]:
        return self._factors.get(job.program, self._unknown)

    def _refit(self) -> None:
        self._refit_at = len(self._runs) * _REFIT_GROWTH + _REFIT_RUNS
        programs, kinds, errors_ln = map(np.array, zip(*self._runs, strict=True))
        runs = FinishedJobs(programs, programs, kinds, errors_ln)
        speeds = np.exp(-image_slowness(runs, programs.max() + 1, len(self._kinds)))
        *known, self._unknown = (speeds.mean(axis=1, keepdims=True) / speeds).tolist()
        self._factors = dict(enumerate(known))


def _groups(job: ReplayJob) -> tuple[Hashable, ...]:
    facts = job.facts
    return (facts.tenant, facts.user, facts.gpus, facts.cpus), (facts.tenant, facts.user), facts.tenant


class Policy(NamedTuple):
    """How jobs are ordered and placed, and how their run times are predicted. The defaults are the product's."""

    rank: Callable[[QueuedJob], float] = rank
    rules: Rules = Rules()
    estimator: Callable[[Sequence[str]], RunTimeEstimator] = LearnedRunTimes


class ReplayRun(NamedTuple):
    """When a job ran in a replay, and on which kind of GPU."""

    job: ReplayJob
    kind: str
    start_s: float
    end_s: float

    @property
    def wait_s(self) -> float:
        return self.start_s - self.job.facts.submit_s


class _Pool:
    def __init__(self, gpus: Mapping[str, int], policy: Policy) -> None:
        self.state = ClusterState(Host(kind, kind, count) for kind, count in gpus.items())
        self._policy = policy
        self._queue: list[QueuedJob] = []

    def add(self, job: QueuedJob) -> None:
        insort(self._queue, job, key=self._order)

    def schedule(self, now_s: float) -> list[Booking]:
        bookings = list(starts(self.state, self._queue, now_s, rules=self._policy.rules)) if self._queue else []
        for booking in bookings:
            del self._queue[bisect_left(self._queue, self._order(booking.job), key=self._order)]
        return bookings

    def _order(self, job: QueuedJob) -> tuple[float, str]:
        return self._policy.rank(job), job.id


def simulate(jobs: Sequence[ReplayJob], pools: Pools, policy: Policy) -> list[ReplayRun]:
    """`jobs` are sorted by submit time. Nothing is preempted."""
    estimator = policy.estimator(sorted({kind for pool in pools.values() for kind in pool}))
    by_name = {name: _Pool(gpus, policy) for name, gpus in pools.items()}
    submits_s = [*(job.facts.submit_s for job in jobs), math.inf]
    running: list[tuple[float, str, ReplayRun]] = []
    runs: list[ReplayRun] = []
    submitted = 0
    while running or submitted < len(jobs):
        now_s = min(submits_s[submitted], running[0][0] if running else math.inf)
        touched: dict[_Pool, None] = {}
        while running and running[0][0] <= now_s:
            _, job_id, run = heapq.heappop(running)
            touched[pool := by_name[pool_of(run.job.facts, pools)]] = None
            pool.state.release(job_id)
            estimator.note_end(run.job, run.kind, run.end_s - run.start_s)
        while submits_s[submitted] <= now_s:
            job = jobs[submitted]
            touched[pool := by_name[pool_of(job.facts, pools)]] = None
            pool.add(QueuedJob(f"{submitted:09}", now_s, estimator.run_s(job), job.gpus))
            submitted += 1
        for pool in touched:
            for queued, host, _, _ in pool.schedule(now_s):
                job = jobs[int(queued.id)]
                runs.append(run := ReplayRun(job, host.kind, now_s, now_s + job.work_s / job.speeds[host.kind]))
                heapq.heappush(running, (run.end_s, queued.id, run))
    return runs


class ReplayMetrics(NamedTuple):
    """The waits and the use of GPUs in one replay."""

    mean_wait_s: float
    p99_wait_s: float
    max_wait_s: float
    mean_completion_s: float
    """From submit to end."""
    waited: float
    """The part of the jobs that did not start at once."""
    work_per_gpu: float
    """The trace's GPU time, over the time for which GPUs were held."""


def metrics_of(runs: Sequence[ReplayRun]) -> ReplayMetrics:
    waits_s = np.array([run.wait_s for run in runs])
    runs_s = np.array([run.end_s - run.start_s for run in runs])
    held_s = float(runs_s @ [run.job.gpus for run in runs])
    return ReplayMetrics(
        mean_wait_s=float(waits_s.mean()),
        p99_wait_s=float(np.quantile(waits_s, 0.99)),
        max_wait_s=float(waits_s.max()),
        mean_completion_s=float((waits_s + runs_s).mean()),
        waited=float((waits_s > 0).mean()),
        work_per_gpu=sum(run.job.gpus * run.job.work_s for run in runs) / held_s if held_s else 1.0,
    )


def wait_cut(ours: ReplayMetrics, theirs: ReplayMetrics) -> float | None:
    """None if no job waited under theirs."""
    return 1 - ours.mean_wait_s / theirs.mean_wait_s if theirs.mean_wait_s else None


def work_gain(ours: ReplayMetrics, theirs: ReplayMetrics) -> float:
    return ours.work_per_gpu / theirs.work_per_gpu - 1


COST_OF_WAITING = 1e15
"""So high that a baseline takes any kind of GPU that is free before it waits for another."""


def by_submit(job: QueuedJob) -> float:
    return job.submit_s


def least_loaded(wait_s: float, run_s: float, load: float, speed: float) -> float:
    return COST_OF_WAITING + wait_s if wait_s else load


FIFO = Policy(by_submit, Rules(least_loaded, depth=1))
TYPE_BLIND = Policy(rules=Rules(least_loaded))
"""The baselines. Each differs from the product's policy only in what its name says."""
