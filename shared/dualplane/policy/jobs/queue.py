"""Which waiting job starts next, and on which kind of GPU. The scheduler and the replay both decide by this.

Short jobs go first, but none waits for ever. In one pass over the queue, each job takes its cheapest host now or is
booked there for later, and smaller ones backfill around the bookings. Put the running jobs in a `ClusterState`, sort
the waiting ones with `in_order`, and then call `starts` and `forecast`.
"""

import math
from bisect import bisect_left, bisect_right, insort
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from dualplane.policy.tenancy.guarantees import CPU

PATIENCE_S = 7 * 24 * 3600.0
"""No job is ranked behind one that was submitted this much later."""

_SHORTEST_RUN_S = 1.0
_HALF_PATIENCE_GPU_S = 24 * 3600.0


class Host(NamedTuple):
    """A box and its GPUs, which are of one kind. A job must fit on one host."""

    name: str
    kind: str
    gpus: int
    millicores: int = 0
    memory_bytes: int = 0


class QueuedJob(NamedTuple):
    """A job as the queue sees it: what it needs, and for how long."""

    id: str
    submit_s: float
    run_s: Mapping[str, float]
    """Predicted, for each kind that it may use and no other. Without GPUs its kind is `CPU`, on any host."""
    gpus: int = 0
    millicores: int = 0
    memory_bytes: int = 0
    tenant: str = ""
    priority: int = 0
    """Counts only among its tenant's jobs."""

    def kind_on(self, host: Host) -> str:
        return host.kind if self.gpus else CPU


class Booking(NamedTuple):
    """Where and when a job is predicted to run."""

    job: QueuedJob
    host: Host
    start_s: float
    end_s: float


def expected_end_s(started_s: float, run_s: float, now_s: float) -> float:
    """Each time that a job outlives its prediction, the prediction doubles: the older a job, the more it has left."""
    if started_s + run_s > now_s:
        return started_s + run_s
    run_s = max(run_s, _SHORTEST_RUN_S)
    return started_s + math.ldexp(run_s, max(math.frexp((now_s - started_s) / run_s)[1], 0))


def rank(job: QueuedJob) -> float:
    """As if it had been submitted later, the more so the more GPU time it needs. Waiting does not change it."""
    gpu_s = max(job.gpus, 1) * min(job.run_s.values(), default=0.0)
    return job.submit_s + PATIENCE_S * gpu_s / (gpu_s + _HALF_PATIENCE_GPU_S)


def is_overdue(job: QueuedJob, now_s: float) -> bool:
    return now_s - job.submit_s > PATIENCE_S


def in_order(jobs: Iterable[QueuedJob]) -> list[QueuedJob]:
    """By rank. Priority then deals a tenant's places out again among its own jobs, so it costs no other tenant."""
    ranked = sorted(jobs, key=lambda job: (rank(job), job.id))
    own = defaultdict[str, list[QueuedJob]](list)
    for job in sorted(ranked, key=lambda job: -job.priority):
        own[job.tenant].append(job)
    turns = {tenant: iter(theirs) for tenant, theirs in own.items()}
    return [next(turns[job.tenant]) for job in ranked]


Objective = Callable[[float, float, float, float], float]
"""What it costs a job to take a kind of GPU, with the arguments of `cost`."""


def price(load: float, speed: float) -> float:
    """Of a second. A fast kind is expensive when it is scarce, which leaves it to the jobs that gain most from it."""
    return speed * load * load


def cost(wait_s: float, run_s: float, load: float, speed: float) -> float:
    """`load` is the part of the kind in use. `speed` is its speed for the usual job, where the mean kind has 1."""
    return wait_s + run_s * (1 + price(load, speed))


class Allocation(NamedTuple):
    """The room that a job holds on a host, and when it is expected to end."""

    end_s: float
    id: str
    job: QueuedJob
    started_s: float


class HostState:
    """A host, the room that it has left, and its jobs in the order of their expected ends."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self.gpus, self.millicores, self.memory_bytes = host.gpus, host.millicores, host.memory_bytes
        self.allocations: list[Allocation] = []

    def fits(self, job: QueuedJob) -> bool:
        return job.gpus <= self.gpus and job.millicores <= self.millicores and job.memory_bytes <= self.memory_bytes

    def take(self, job: QueuedJob, times: int = 1) -> None:
        self.gpus -= job.gpus * times
        self.millicores -= job.millicores * times
        self.memory_bytes -= job.memory_bytes * times

    def copy(self) -> "HostState":
        other = HostState(self.host)
        other.gpus, other.millicores, other.memory_bytes = self.gpus, self.millicores, self.memory_bytes
        other.allocations = self.allocations.copy()
        return other


class ClusterState:
    """What runs where. It may be built anew for each round, or kept and told of each end: the decisions are equal."""

    def __init__(self, hosts: Iterable[Host]) -> None:
        self.hosts = {host.name: HostState(host) for host in sorted(hosts)}
        self._allocations: dict[str, tuple[HostState, Allocation]] = {}
        self.ids = self._allocations.keys()
        supply = Counter[str]()
        for state in self.hosts.values():
            supply[state.host.kind] += state.host.gpus
        self._supply = dict(+supply)
        self._busy = dict.fromkeys(self._supply, 0)
        self._log_speeds = dict.fromkeys(self._supply, 0.0)
        self._timed_jobs = 0

    def occupy(self, job: QueuedJob, host: str, started_s: float) -> None:
        """Its `run_s` must have the kind that it runs on."""
        state = self.hosts[host]
        self._enter(state, Allocation(started_s + job.run_s[job.kind_on(state.host)], job.id, job, started_s))
        self._count(job, state, 1)

    def release(self, job_id: str) -> None:
        state, held = self._allocations.pop(job_id)
        del state.allocations[bisect_left(state.allocations, held[:2])]
        self._count(held.job, state, -1)

    def extend_overdue(self, now_s: float) -> None:
        for state in self.hosts.values():
            if not state.allocations or state.allocations[0].end_s > now_s:
                continue
            count = bisect_right(state.allocations, now_s, key=lambda held: held.end_s)
            overdue, state.allocations = state.allocations[:count], state.allocations[count:]
            for held in overdue:
                end_s = expected_end_s(held.started_s, held.job.run_s[held.job.kind_on(state.host)], now_s)
                self._enter(state, Allocation(end_s, *held[1:]))

    def load_and_speed(self, kind: str, more_gpus: int) -> tuple[float, float]:
        """The kind's load with these, and its speed against the mean kind's for the jobs that run now."""
        load = (self._busy[kind] + more_gpus) / self._supply[kind]
        speed = math.exp(self._log_speeds[kind] / self._timed_jobs) if self._timed_jobs else 1.0
        return load if load < 1 else 1.0, speed

    def _enter(self, state: HostState, held: Allocation) -> None:
        insort(state.allocations, held)
        self._allocations[held.id] = state, held

    def _count(self, job: QueuedJob, state: HostState, times: int) -> None:
        state.take(job, times)
        if not job.gpus or state.host.kind not in self._busy:
            return
        self._busy[state.host.kind] += job.gpus * times
        logs = [math.log(run_s) for kind in self._supply if (run_s := job.run_s.get(kind, 0.0)) > 0]
        if len(logs) == len(self._supply):
            self._timed_jobs += times
            mean = sum(logs) / len(logs)
            for kind, log in zip(self._supply, logs, strict=True):
                self._log_speeds[kind] += (mean - log) * times


class _HostSchedule:
    """One host's future. The first job booked holds a reservation; those behind it only lengthen the wait."""

    def __init__(self, state: HostState, now_s: float) -> None:
        self.state = state
        self._now_s = now_s
        self._last_start_s = now_s
        self._then = state  # The host just after the last booked job has started.
        self._reserved_s = now_s
        self.spare: HostState | None = None  # What the reserved job will leave free, if there is one.
        self._is_draining = False

    def is_open_to(self, job: QueuedJob, run_s: float) -> bool:
        """Whether it could start now, and be gone or out of the way when the reserved job is due."""
        if self._is_draining or not self.state.fits(job):
            return False
        return self.spare is None or self._now_s + run_s <= self._reserved_s or self.spare.fits(job)

    def next_start_s(self, job: QueuedJob) -> float:
        """Behind all that are booked."""
        then, start_s = self._then, self._last_start_s
        gpus, millicores = job.gpus - then.gpus, job.millicores - then.millicores
        memory = job.memory_bytes - then.memory_bytes
        for held in then.allocations:
            if gpus <= 0 and millicores <= 0 and memory <= 0:
                break
            start_s, ending = held.end_s, held.job
            gpus, millicores, memory = gpus - ending.gpus, millicores - ending.millicores, memory - ending.memory_bytes
        return start_s

    def book(self, job: QueuedJob, start_s: float, end_s: float) -> None:
        if self.spare is None:
            self._then = self.state.copy()
        then = self._then
        while then.allocations and then.allocations[0].end_s <= start_s:
            then.take(then.allocations.pop(0).job, -1)
        self._last_start_s = start_s
        self._hold(job, start_s, end_s)
        if self.spare is None:
            self._reserved_s, self.spare = start_s, then.copy()
            # Backfilled jobs that outlive their predictions could otherwise hold it off for ever.
            self._is_draining = is_overdue(job, self._now_s)

    def note_backfill(self, job: QueuedJob, end_s: float) -> None:
        if self.spare is None:
            return
        if end_s > self._reserved_s:
            self.spare.take(job)
        if end_s > self._last_start_s:
            self._hold(job, self._now_s, end_s)

    def _hold(self, job: QueuedJob, start_s: float, end_s: float) -> None:
        self._then.take(job)
        insort(self._then.allocations, Allocation(end_s, job.id, job, start_s))


MayUse = Callable[[QueuedJob, Host], bool]
"""The caller's own rules, such as a tenant's ceiling. A job is neither started nor booked where they say no."""


class Rules(NamedTuple):
    """How a round decides. The defaults are the product's, and others serve for comparison."""

    objective: Objective = cost
    depth: int = 256
    """A round ends once this many jobs have to wait. With 1 the order is strict."""


_PRODUCT = Rules()


def starts(
    cluster: ClusterState,
    queue: Iterable[QueuedJob],
    now_s: float,
    may_use: MayUse | None = None,
    rules: Rules = _PRODUCT,
) -> Iterator[Booking]:
    """The jobs to start now. Each is added to `cluster` and handed over before `may_use` is asked about the next.

    Jobs that are running already, or that `may_use` leaves without a host, do not count towards the depth.
    """
    round_ = _QueuePass(cluster, now_s, may_use, rules.objective)
    unbooked = deque[QueuedJob]()  # Booking is expensive, and matters only if a later job could start.
    passed = 0
    most_gpus = round_.most_free_gpus()
    for job in queue:
        if job.id in cluster.ids or (may_use and not round_.has_host_for(job)):
            continue
        if job.gpus <= most_gpus and round_.is_open_behind(unbooked, job):
            if (placed := round_.place(job, may_start=True)) and placed[1]:
                most_gpus = round_.most_free_gpus()
                yield placed[0]
                continue
        else:
            unbooked.append(job)
        passed += 1
        if passed >= rules.depth:
            return


def forecast(
    cluster: ClusterState, queue: Iterable[QueuedJob], now_s: float, may_use: MayUse | None = None
) -> dict[str, Booking]:
    """By the id of each job that still waits and has a host, if no other job came and none were backfilled."""
    round_ = _QueuePass(cluster, now_s, may_use, cost)
    places = (round_.place(job, may_start=False) for job in queue if job.id not in cluster.ids)
    return {booking.job.id: booking for booking, _ in filter(None, places)}


class _QueuePass:
    def __init__(self, cluster: ClusterState, now_s: float, may_use: MayUse | None, objective: Objective) -> None:
        cluster.extend_overdue(now_s)
        self._cluster = cluster
        self._now_s = now_s
        self._may_use = may_use
        self._objective = objective
        self._schedules = [_HostSchedule(state, now_s) for state in cluster.hosts.values()]

    def most_free_gpus(self) -> int:
        return max([0, *(schedule.state.gpus for schedule in self._schedules)])

    def has_host_for(self, job: QueuedJob) -> bool:
        return any(self._run_s(job, schedule.state.host) is not None for schedule in self._schedules)

    def is_open_behind(self, unbooked: deque[QueuedJob], job: QueuedJob) -> bool:
        """Books those ahead of it, until none is left or their reservations shut it out."""
        while self._is_open_to(job):
            if len(self._schedules) == 1 and self._schedules[0].spare is not None:
                unbooked.clear()  # With no choice of host, a longer wait changes nothing.
            if not unbooked:
                return True
            self.place(unbooked.popleft(), may_start=False)
        return False

    def _is_open_to(self, job: QueuedJob) -> bool:
        for schedule in self._schedules:
            if job.gpus <= schedule.state.gpus:
                run_s = self._run_s(job, schedule.state.host)
                if run_s is not None and schedule.is_open_to(job, run_s):
                    return True
        return False

    def place(self, job: QueuedJob, may_start: bool) -> tuple[Booking, bool] | None:
        """On its cheapest host. Says whether it was started there, or only booked."""
        cluster, now_s = self._cluster, self._now_s
        # Prices move, so a job that always followed them might never start.
        takes_first = is_overdue(job, now_s)
        best: tuple[tuple[float, ...], _HostSchedule, float, float, bool] | None = None
        for schedule in self._schedules:
            state = schedule.state
            if (run_s := self._run_s(job, state.host)) is None:
                continue
            is_open = may_start and schedule.is_open_to(job, run_s)
            start_s = now_s if is_open else schedule.next_start_s(job)
            load, speed = cluster.load_and_speed(state.host.kind, job.gpus) if job.gpus else (0.0, 1.0)
            # Among equals the fullest host is best: it keeps whole boxes for the jobs that need them.
            score = (start_s if takes_first else 0.0, self._objective(start_s - now_s, run_s, load, speed), state.gpus)
            if best is None or score < best[0]:
                best = score, schedule, start_s, start_s + run_s, is_open
        if best is None:
            return None
        _, schedule, start_s, end_s, is_open = best
        if is_open:
            cluster.occupy(job, schedule.state.host.name, now_s)
            schedule.note_backfill(job, end_s)
        else:
            schedule.book(job, start_s, end_s)
        return Booking(job, schedule.state.host, start_s, end_s), is_open

    def _run_s(self, job: QueuedJob, host: Host) -> float | None:
        """None if it could not run there even alone."""
        if job.gpus > host.gpus or job.millicores > host.millicores or job.memory_bytes > host.memory_bytes:
            return None
        run_s = job.run_s.get(job.kind_on(host))
        return None if run_s is None or (self._may_use and not self._may_use(job, host)) else run_s
