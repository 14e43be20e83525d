"""What runs where, and when it is expected to end."""

import math
from bisect import bisect_left, bisect_right, insort
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from dualplane.policy.jobs.queue.terms import Host, QueuedJob, expected_end_s


class Allocation(NamedTuple):
    end_s: float
    id: str
    job: QueuedJob
    started_s: float


class HostState:
    """A host, the room that it has left, and its jobs in the order of their expected ends."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self.gpus, self.millicores, self.memory_bytes = host.gpus, host.millicores, host.memory_bytes
        self.stays: list[Allocation] = []

    def fits(self, job: QueuedJob) -> bool:
        return job.gpus <= self.gpus and job.millicores <= self.millicores and job.memory_bytes <= self.memory_bytes

    def take(self, job: QueuedJob, times: int = 1) -> None:
        self.gpus -= job.gpus * times
        self.millicores -= job.millicores * times
        self.memory_bytes -= job.memory_bytes * times

    def copy(self) -> "HostState":
        other = HostState(self.host)
        other.gpus, other.millicores, other.memory_bytes = self.gpus, self.millicores, self.memory_bytes
        other.stays = self.stays.copy()
        return other


class ClusterState:
    """It may be built anew for each round, or kept and told of each end: the decisions are the same."""

    def __init__(self, hosts: Iterable[Host]) -> None:
        self.bays = {host.name: HostState(host) for host in sorted(hosts)}
        self._stays: dict[str, tuple[HostState, Allocation]] = {}
        self.ids = self._stays.keys()
        supply = Counter[str]()
        for bay in self.bays.values():
            supply[bay.host.kind] += bay.host.gpus
        self._supply = dict(+supply)
        self._busy = dict.fromkeys(self._supply, 0)
        self._log_speeds = dict.fromkeys(self._supply, 0.0)
        self._witnesses = 0

    def occupy(self, job: QueuedJob, host: str, started_s: float) -> None:
        """Its `run_s` must have the kind that it runs on."""
        bay = self.bays[host]
        self._enter(bay, Allocation(started_s + job.run_s[job.kind_on(bay.host)], job.id, job, started_s))
        self._count(job, bay, 1)

    def release(self, job_id: str) -> None:
        bay, stay = self._stays.pop(job_id)
        del bay.stays[bisect_left(bay.stays, stay[:2])]
        self._count(stay.job, bay, -1)

    def extend_overdue(self, now_s: float) -> None:
        for bay in self.bays.values():
            if not bay.stays or bay.stays[0].end_s > now_s:
                continue
            count = bisect_right(bay.stays, now_s, key=lambda stay: stay.end_s)
            overdue, bay.stays = bay.stays[:count], bay.stays[count:]
            for stay in overdue:
                end_s = expected_end_s(stay.started_s, stay.job.run_s[stay.job.kind_on(bay.host)], now_s)
                self._enter(bay, Allocation(end_s, *stay[1:]))

    def market(self, kind: str, more_gpus: int) -> tuple[float, float]:
        """The kind's load with these, and its speed against the mean kind's for the jobs that run now."""
        load = (self._busy[kind] + more_gpus) / self._supply[kind]
        return load if load < 1 else 1.0, math.exp(self._log_speeds[kind] / self._witnesses) if self._witnesses else 1.0

    def _enter(self, bay: HostState, stay: Allocation) -> None:
        insort(bay.stays, stay)
        self._stays[stay.id] = bay, stay

    def _count(self, job: QueuedJob, bay: HostState, times: int) -> None:
        bay.take(job, times)
        if not job.gpus or bay.host.kind not in self._busy:
            return
        self._busy[bay.host.kind] += job.gpus * times
        logs = [math.log(run_s) for kind in self._supply if (run_s := job.run_s.get(kind, 0.0)) > 0]
        if len(logs) == len(self._supply):
            self._witnesses += times
            mean = sum(logs) / len(logs)
            for kind, log in zip(self._supply, logs, strict=True):
                self._log_speeds[kind] += (mean - log) * times
