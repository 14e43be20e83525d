"""Replays submits, ends and preemptions in the order of time, with the scheduler's own dispatcher."""

import heapq
import math
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from dualplane.policy.jobs.dispatch import Dispatcher, most_of_a_tenant
from dualplane.policy.jobs.queue import QueuedJob, Rules
from dualplane.policy.jobs.quotas import TenantUsage
from dualplane.policy.jobs.runners import RunnerBox, RunningJob
from dualplane.policy.tenancy.device_allocation import device_quotas
from dualplane.schemas.site.spec import TenantSpec
from dualplane.simulator.replay.cluster import ReplayCluster, ReplayJob

GRACE_S = 10.0
"""A preempted job takes this long to leave, as a runner allows by default."""
_IDLE_ROUND_S = 600.0
"""While jobs wait, a round is held this often even if nothing has happened."""


class Submission(NamedTuple):
    """A job, and what the scheduler is told of it."""

    job: ReplayJob
    queued: QueuedJob


class ReplayRun(NamedTuple):
    """One start of a job in a replay."""

    job: ReplayJob
    box: str
    kind: str
    start_s: float
    end_s: float
    was_preempted: bool = False

    @property
    def wait_s(self) -> float:
        """With the time in attempts that were preempted."""
        return self.start_s - self.job.facts.submit_s


def simulate(submissions: Sequence[Submission], cluster: ReplayCluster, rules: Rules) -> list[ReplayRun]:
    """`submissions` are sorted by time. A preempted job starts again from its beginning."""
    return _Replay(submissions, cluster, rules).run()


def _boxes(cluster: ReplayCluster) -> dict[str, RunnerBox]:
    boxes = (
        RunnerBox(f"{kind}-{first:07}", {str(gpu): kind for gpu in range(min(cluster.box_gpus, count - first))})
        for kind, count in cluster.gpus.items()
        for first in range(0, count, cluster.box_gpus)
    )
    return {box.name: box for box in boxes}


class _Replay:
    def __init__(self, submissions: Sequence[Submission], cluster: ReplayCluster, rules: Rules) -> None:
        boxes, total = _boxes(cluster), sum(cluster.quotas.values())
        specs = {tenant: TenantSpec(guaranteed=float(quota / total)) for tenant, quota in cluster.quotas.items()}
        quotas = device_quotas(specs, cluster.gpus, cluster.gpus)
        usage = TenantUsage(boxes.values(), {tenant: quota._replace(ceilings={}) for tenant, quota in quotas.items()})
        self._dispatcher = Dispatcher(boxes, usage, rules, 0.0)
        self._coming = deque(queued for _, queued in submissions)
        self._jobs = {queued.id: job for job, queued in submissions}
        self._places = {queued.id: (rules.rank(queued), queued.id) for _, queued in submissions}
        self._queues: dict[str, list[QueuedJob]] = {}
        self._running: dict[str, tuple[RunningJob, ReplayRun]] = {}
        self._ends: list[tuple[float, str]] = []
        self._runs: list[ReplayRun] = []

    def run(self) -> list[ReplayRun]:
        next_round_s = math.inf
        while self._coming or self._running or self._queues:
            submit_s = self._coming[0].submit_s if self._coming else math.inf
            now_s = min(submit_s, self._ends[0][0] if self._ends else math.inf, next_round_s)
            while self._ends and self._ends[0][0] <= now_s:
                self._end(*heapq.heappop(self._ends))
            while self._coming and self._coming[0].submit_s <= now_s:
                self._enqueue(self._coming.popleft())
            next_round_s = self._hold_round(now_s) if self._queues else math.inf
        return self._runs

    def _hold_round(self, now_s: float) -> float:
        """Says when the next is due."""
        most = most_of_a_tenant(len(self._queues))
        decisions = self._dispatcher.decide({tenant: queue[:most] for tenant, queue in self._queues.items()}, now_s)
        for victim in decisions.victims:
            run = self._running[victim.job.id][1]
            if run.end_s > now_s + GRACE_S:
                self._note_run(victim, run._replace(end_s=now_s + GRACE_S, was_preempted=True))
        for name, started in decisions.starts.items():
            job, queue = self._jobs[name], self._queues[started.job.tenant]
            del queue[bisect_left(queue, self._places[name], key=self._place)]
            if not queue:
                del self._queues[started.job.tenant]
            self._note_run(
                started, ReplayRun(job, started.runner, started.kind, now_s, now_s + job.run_s(started.kind))
            )
        if not self._queues:
            return math.inf
        has_more = decisions.starts and any(len(queue) >= most // 2 for queue in self._queues.values())
        return now_s + (GRACE_S if decisions.claims or has_more else _IDLE_ROUND_S)

    def _note_run(self, running: RunningJob, run: ReplayRun) -> None:
        self._running[running.job.id] = running, run
        heapq.heappush(self._ends, (run.end_s, running.job.id))

    def _end(self, end_s: float, name: str) -> None:
        if name not in self._running or self._running[name][1].end_s != end_s:
            return  # That attempt was preempted.
        running, run = self._running.pop(name)
        self._dispatcher.remove(running)
        self._runs.append(run)
        if run.was_preempted:
            self._enqueue(running.job._replace(was_preempted=True))

    def _enqueue(self, job: QueuedJob) -> None:
        insort(self._queues.setdefault(job.tenant, []), job, key=self._place)

    def _place(self, job: QueuedJob) -> tuple[float, str]:
        return self._places[job.id]
