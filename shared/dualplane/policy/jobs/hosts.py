"""Which jobs run on which host, and when each is expected to end."""

import heapq
import math
from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from dualplane.policy.jobs.queue import Needs, QueuedJob, expected_end_s
from dualplane.policy.tenancy.guarantees import CPU


class Host(NamedTuple):
    """A box and its GPUs, which are of one kind. A job must fit on one host."""

    name: str
    kind: str
    gpus: int
    millicores: int = 0
    memory_bytes: int = 0
    takes_cpu_jobs: bool = True

    def kind_for(self, job: QueuedJob) -> str:
        return self.kind if job.needs.gpus else CPU


class Allocation(NamedTuple):
    """The room that a job holds on a host, and when it is expected to end."""

    end_s: float
    id: str
    job: QueuedJob
    started_s: float


class HostState:
    """A host, the room that it has left, and its jobs in the order of their expected ends."""

    def __init__(self, host: Host) -> None:
        self.host, self.name = host, host.name
        self.gpus, self.millicores, self.memory_bytes = host.gpus, host.millicores, host.memory_bytes
        self.allocations: list[Allocation] = []
        self._room_at_s: dict[Needs, float] = {}

    def fits(self, needs: Needs) -> bool:
        gpus, millicores, memory_bytes = needs
        return gpus <= self.gpus and millicores <= self.millicores and memory_bytes <= self.memory_bytes

    def room_at_s(self, needs: Needs) -> float:
        """Minus infinity if there is room now, and infinity if there never is."""
        if (at_s := self._room_at_s.get(needs)) is None:
            at_s = self._room_at_s[needs] = self._find_room(needs)
        return at_s

    def add(self, held: Allocation) -> None:
        insort(self.allocations, held)
        self._take(held.job.needs, 1)

    def remove(self, held: Allocation) -> None:
        del self.allocations[bisect_left(self.allocations, held[:2])]
        self._take(held.job.needs, -1)

    def copy(self) -> "HostState":
        other = HostState(self.host)
        other.gpus, other.millicores, other.memory_bytes = self.gpus, self.millicores, self.memory_bytes
        other.allocations = self.allocations.copy()
        return other

    def _take(self, needs: Needs, times: int) -> None:
        self.gpus -= needs.gpus * times
        self.millicores -= needs.millicores * times
        self.memory_bytes -= needs.memory_bytes * times
        self._room_at_s.clear()

    def _find_room(self, needs: Needs) -> float:
        if self.fits(needs):
            return -math.inf
        gpus, millicores = needs.gpus - self.gpus, needs.millicores - self.millicores
        memory = needs.memory_bytes - self.memory_bytes
        for held in self.allocations:
            freed = held.job.needs
            gpus, millicores, memory = gpus - freed.gpus, millicores - freed.millicores, memory - freed.memory_bytes
            if gpus <= 0 and millicores <= 0 and memory <= 0:
                return held.end_s
        return math.inf


class ClusterState:
    """What runs where. It may be built anew for each round, or kept and told of each end: the decisions are equal."""

    def __init__(self, hosts: Iterable[Host]) -> None:
        self.hosts = {host.name: HostState(host) for host in sorted(hosts)}
        self.of_kind = defaultdict[str, list[HostState]](list)
        self.with_room = defaultdict[str, dict[str, HostState]](dict)
        """By kind, the hosts that have a free GPU of it. Under `CPU`, those that have free cores."""
        self._allocations: dict[str, tuple[HostState, Allocation]] = {}
        self._ends: list[tuple[float, str]] = []
        supply = Counter[str]()
        for state in self.hosts.values():
            if state.host.gpus:
                supply[state.host.kind] += state.host.gpus
                self.of_kind[state.host.kind].append(state)
            if state.host.takes_cpu_jobs:
                self.of_kind[CPU].append(state)
            self._note_room(state)
        self._supply = dict(supply)
        self._busy = dict.fromkeys(self._supply, 0)
        self._log_speeds = dict.fromkeys(self._supply, 0.0)
        self._timed_jobs = 0

    def occupy(self, job: QueuedJob, host: str, started_s: float) -> None:
        """Its `run_s` must have the kind that it runs on."""
        state = self.hosts[host]
        self._enter(state, Allocation(started_s + job.run_s[state.host.kind_for(job)], job.id, job, started_s))
        self._count(job, state, 1)

    def release(self, job_id: str) -> None:
        state, held = self._allocations.pop(job_id)
        state.remove(held)
        self._count(held.job, state, -1)

    def extend_overdue(self, now_s: float) -> None:
        while self._ends and self._ends[0][0] <= now_s:
            found = self._allocations.get(heapq.heappop(self._ends)[1])
            if found and found[1].end_s <= now_s:
                state, held = found
                state.remove(held)
                end_s = expected_end_s(held.started_s, held.job.run_s[state.host.kind_for(held.job)], now_s)
                self._enter(state, Allocation(end_s, *held[1:]))

    def is_full(self) -> bool:
        return not any(self.with_room.values())

    def free_kinds(self, needs: Needs) -> list[str]:
        return [kind for kind, states in self.with_room.items() if any(each.fits(needs) for each in states.values())]

    def speeds(self) -> dict[str, float]:
        return {kind: self.load_and_speed(kind, 0)[1] for kind in self._supply}

    def load_and_speed(self, kind: str, gpus: int) -> tuple[float, float]:
        """The kind's load once so many GPUs are free, and its speed against the mean kind's for the running jobs."""
        if kind not in self._supply:
            return 0.0, 1.0
        load = min(self._busy[kind], max(self._supply[kind] - gpus, 0)) / self._supply[kind]
        speed = math.exp(self._log_speeds[kind] / self._timed_jobs) if self._timed_jobs else 1.0
        return load, speed

    def _enter(self, state: HostState, held: Allocation) -> None:
        state.add(held)
        self._allocations[held.id] = state, held
        heapq.heappush(self._ends, held[:2])

    def _note_room(self, state: HostState) -> None:
        host = state.host
        if host.gpus:
            self._list(state, host.kind, state.gpus > 0)
        if host.millicores and host.takes_cpu_jobs:
            self._list(state, CPU, state.millicores > 0)

    def _list(self, state: HostState, kind: str, has_room: bool) -> None:
        if has_room:
            self.with_room[kind][state.name] = state
        else:
            self.with_room[kind].pop(state.name, None)

    def _count(self, job: QueuedJob, state: HostState, times: int) -> None:
        self._note_room(state)
        if not job.needs.gpus or state.host.kind not in self._busy:
            return
        self._busy[state.host.kind] += job.needs.gpus * times
        logs = [math.log(run_s) for kind in self._supply if (run_s := job.run_s.get(kind, 0.0)) > 0]
        if len(logs) == len(self._supply):
            self._timed_jobs += times
            mean = sum(logs) / len(logs)
            for kind, log in zip(self._supply, logs, strict=True):
                self._log_speeds[kind] += (mean - log) * times
