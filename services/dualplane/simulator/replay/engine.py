"""Submits and ends in the order of time. After each, the pool that it touched holds a round."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from dualplane.policy.jobs.queue import Booking, ClusterState, Host, QueuedJob, Rules, rank, starts
from dualplane.simulator.replay.cluster import Pools, pool_of
from dualplane.simulator.replay.knowledge import Forecast, Knowledge
from dualplane.simulator.replay.workload import ReplayJob


class Policy(NamedTuple):
    """The defaults are the product's."""

    rank: Callable[[QueuedJob], float] = rank
    rules: Rules = Rules()
    knowledge: Callable[[Sequence[str]], Knowledge] = Forecast


class Run(NamedTuple):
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


def simulate(tasks: Sequence[ReplayJob], pools: Pools, policy: Policy) -> list[Run]:
    """`tasks` are sorted by submit time. Nothing is preempted."""
    knowledge = policy.knowledge(sorted({kind for pool in pools.values() for kind in pool}))
    by_name = {name: _Pool(gpus, policy) for name, gpus in pools.items()}
    submits_s = [*(task.facts.submit_s for task in tasks), math.inf]
    running: list[tuple[float, str, Run]] = []
    runs: list[Run] = []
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
                runs.append(run := Run(task, host.kind, now_s, now_s + task.work_s / task.speeds[host.kind]))
                heapq.heappush(running, (run.end_s, job.id, run))
    return runs
