"""Submits and ends in the order of time. After each, the pool that it touched holds a round."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dualplane.policy.jobs.queue import Booking, ClusterState, Host, QueuedJob, Rules, rank, starts
from dualplane.simulator.replay.cluster import Pools, ReplayJob, pool_of
from dualplane.simulator.replay.estimators import LearnedRunTimes, RunTimeEstimator


class Policy(NamedTuple):
    """The defaults are the product's."""

    rank: Callable[[QueuedJob], float] = rank
    rules: Rules = Rules()
    knowledge: Callable[[Sequence[str]], RunTimeEstimator] = LearnedRunTimes


class ReplayRun(NamedTuple):
    task: ReplayJob
    kind: str
    start_s: float
    end_s: float

    @property
    def wait_s(self) -> float:
        return self.start_s - self.task.facts.submit_s


class _Pool:
    def __init__(self, gpus: Mapping[str, int], policy: Policy) -> None:
        self.floor = ClusterState(Host(kind, kind, count) for kind, count in gpus.items())
        self._policy = policy
        self._places: list[tuple[float, str]] = []
        self._queue: list[QueuedJob] = []

    def add(self, job: QueuedJob) -> None:
        place = self._policy.rank(job), job.id
        index = bisect_left(self._places, place)
        self._places.insert(index, place)
        self._queue.insert(index, job)

    def hold_round(self, now_s: float) -> list[Booking]:
        slots = list(starts(self.floor, self._queue, now_s, rules=self._policy.rules)) if self._queue else []
        for slot in slots:
            index = bisect_left(self._places, (self._policy.rank(slot.job), slot.job.id))
            del self._places[index], self._queue[index]
        return slots


def simulate(tasks: Sequence[ReplayJob], pools: Pools, policy: Policy) -> list[ReplayRun]:
    """`tasks` are sorted by submit time. Nothing is preempted."""
    knowledge = policy.knowledge(sorted({kind for pool in pools.values() for kind in pool}))
    by_name = {name: _Pool(gpus, policy) for name, gpus in pools.items()}
    submits_s = [*(task.facts.submit_s for task in tasks), math.inf]
    running: list[tuple[float, str, ReplayRun]] = []
    runs: list[ReplayRun] = []
    submitted = 0
    while running or submitted < len(tasks):
        now_s = min(submits_s[submitted], running[0][0] if running else math.inf)
        touched: dict[_Pool, None] = {}
        while running and running[0][0] <= now_s:
            _, job_id, run = heapq.heappop(running)
            touched[pool := by_name[pool_of(run.task.facts, pools)]] = None
            pool.floor.release(job_id)
            knowledge.note_end(run.task, run.kind, run.end_s - run.start_s)
        while submits_s[submitted] <= now_s:
            task = tasks[submitted]
            touched[pool := by_name[pool_of(task.facts, pools)]] = None
            pool.add(QueuedJob(f"{submitted:09}", now_s, knowledge.run_s(task), task.gpus))
            submitted += 1
        for pool in touched:
            for job, host, _, _ in pool.hold_round(now_s):
                task = tasks[int(job.id)]
                runs.append(run := ReplayRun(task, host.kind, now_s, now_s + task.work_s / task.speeds[host.kind]))
                heapq.heappush(running, (run.end_s, job.id, run))
    return runs


class ReplayMetrics(NamedTuple):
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
    held_s = float(runs_s @ [run.task.gpus for run in runs])
    return ReplayMetrics(
        mean_wait_s=float(waits_s.mean()),
        p99_wait_s=float(np.quantile(waits_s, 0.99)),
        max_wait_s=float(waits_s.max()),
        mean_completion_s=float((waits_s + runs_s).mean()),
        waited=float((waits_s > 0).mean()),
        work_per_gpu=sum(run.task.gpus * run.task.work_s for run in runs) / held_s if held_s else 1.0,
    )


def wait_cut(ours: ReplayMetrics, theirs: ReplayMetrics) -> float | None:
    """None if no job waited under theirs."""
    return 1 - ours.mean_wait_s / theirs.mean_wait_s if theirs.mean_wait_s else None


def work_gain(ours: ReplayMetrics, theirs: ReplayMetrics) -> float:
    return ours.work_per_gpu / theirs.work_per_gpu - 1
