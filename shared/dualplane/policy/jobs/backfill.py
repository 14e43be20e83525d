"""One pass over the queue. Each job starts or is booked for later, and those behind it backfill around the bookings."""

import heapq
import math
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple

from dualplane.policy.jobs.hosts import Allocation, ClusterState, Host, HostState
from dualplane.policy.jobs.queue import Needs, QueuedJob, Rules, is_overdue

MayUse = Callable[[QueuedJob, str], bool]
"""The caller's own rules, such as a tenant's ceiling. No job starts or is booked on a kind that they refuse."""


class Booking(NamedTuple):
    """Where and when a job is predicted to run."""

    job: QueuedJob
    host: Host
    start_s: float
    end_s: float
    by_choice: bool = False
    """It could start now, but waits for a faster kind."""


class _HostSchedule:
    """One host's future. The first job booked may hold a reservation; those behind it only lengthen the wait."""

    def __init__(self, state: HostState, now_s: float) -> None:
        self._now_s = now_s
        self._last_start_s = now_s
        self._then = state.copy()  # The host just after the last booked job has started.
        self._is_booked = False
        self._reserved_s = now_s
        self._spare: HostState | None = None  # What the reserved job will leave free, if there is one.
        self._is_draining = False

    def longest_run_s(self, needs: Needs) -> float:
        """Of a job that starts now, so that it is gone or out of the way when the reserved job is due."""
        if self._is_draining:
            return -math.inf
        return math.inf if self._spare is None or self._spare.fits(needs) else self._reserved_s - self._now_s

    def next_start_s(self, needs: Needs) -> float:
        """Behind all that are booked."""
        return max(self._then.room_at_s(needs), self._last_start_s)

    def book(self, booking: Booking, reserves: bool) -> None:
        then, (job, _, start_s, end_s, _) = self._then, booking
        while then.allocations and then.allocations[0].end_s <= start_s:
            then.remove(then.allocations[0])
        then.add(Allocation(end_s, job.id, job, start_s))
        self._last_start_s = start_s
        if reserves and not self._is_booked:
            self._reserved_s, self._spare = start_s, then.copy()
            # Backfilled jobs that outlive their predictions could otherwise hold it off for ever.
            self._is_draining = is_overdue(job, self._now_s)
        self._is_booked = True

    def note_backfill(self, booking: Booking) -> None:
        held = Allocation(booking.end_s, booking.job.id, booking.job, booking.start_s)
        if self._spare and held.end_s > self._reserved_s:
            self._spare.add(held)
        if held.end_s > self._last_start_s:
            self._then.add(held)


class QueuePass:
    """Starts or books jobs, in the order in which it is given them. `closed` names hosts to avoid, and may grow."""

    def __init__(
        self,
        cluster: ClusterState,
        now_s: float,
        rules: Rules,
        may_use: MayUse = lambda *_: True,
        closed: Container[str] = (),
    ) -> None:
        cluster.extend_overdue(now_s)
        self._cluster = cluster
        self._now_s = now_s
        self._rules = rules
        self._may_use = may_use
        self._closed = closed
        self._reservations = rules.reservations
        self._schedules: dict[str, _HostSchedule] = {}
        self._soonest: dict[tuple[str, Needs], list[tuple[float, str]]] = {}
        """Heaps of hosts by their next start. One may be listed too early, since starts only get later."""
        self._openings: dict[Needs, dict[str, float]] = {}
        """The longest run that could start now, on each kind that has room."""

    def starts(self, queue: Iterable[QueuedJob]) -> Iterator[Booking]:
        """The jobs to start now. Each is added to the cluster and handed over before the next is looked at.

        Jobs that `may_use` leaves without a kind do not count towards the depth.
        """
        unbooked = deque[QueuedJob]()  # Booking is expensive, and matters only if a later job could start.
        passed = 0
        if self._cluster.is_full():
            return
        for job in queue:
            while unbooked and self._could_start(job):
                self._book_best(unbooked.popleft())
            if not unbooked and self._could_start(job):
                if booking := self._start_or_wait(job):
                    yield booking
                    if self._cluster.is_full():
                        return
                    continue
            elif not any(self._may_use(job, kind) for kind in job.run_s):
                continue
            elif len(unbooked) < self._reservations or is_overdue(job, self._now_s):
                unbooked.append(job)
            if (passed := passed + 1) >= self._rules.depth:
                return

    def forecast(self, queue: Iterable[QueuedJob]) -> dict[str, Booking]:
        """By the id of each job that has a host, if no other job came and none were backfilled."""
        return {booking.job.id: booking for booking in filter(None, map(self._book_best, queue))}

    def _could_start(self, job: QueuedJob) -> bool:
        if (openings := self._openings.get(job.needs)) is None:
            openings = self._openings[job.needs] = self._find_openings(job.needs)
        for kind, longest_s in openings.items():
            if kind in job.run_s and job.run_s[kind] <= longest_s and self._may_use(job, kind):
                return True
        return False

    def _find_openings(self, needs: Needs) -> dict[str, float]:
        openings: dict[str, float] = {}
        for kind, states in self._cluster.with_room.items():
            for name, state in states.items():
                if state.fits(needs) and name not in self._closed:
                    if (schedule := self._schedules.get(name)) is None:
                        openings[kind] = math.inf
                        break
                    openings[kind] = max(openings.get(kind, -math.inf), schedule.longest_run_s(needs))
        return openings

    def _start_or_wait(self, job: QueuedJob) -> Booking | None:
        costs, now_s, openings = self._costs(job), self._now_s, self._openings[job.needs]
        free = min((kind for kind in costs if job.run_s[kind] <= openings.get(kind, -math.inf)), key=costs.__getitem__)
        if later := self._worth_waiting_for(job, free, costs):
            self._book(later, may_reserve=False)
            return None
        booking = Booking(job, self._fullest_open_host(job, free), now_s, now_s + job.run_s[free])
        self._cluster.occupy(job, booking.host.name, now_s)
        if schedule := self._schedules.get(booking.host.name):
            schedule.note_backfill(booking)
        self._openings.clear()
        return booking

    def _costs(self, job: QueuedJob) -> dict[str, float]:
        cost, load_and_speed = self._rules.cost, self._cluster.load_and_speed
        return {
            kind: cost(run_s, *load_and_speed(kind, job.needs.gpus))
            for kind, run_s in job.run_s.items()
            if self._may_use(job, kind)
        }

    def _fullest_open_host(self, job: QueuedJob, kind: str) -> Host:
        """That keeps whole boxes for the jobs that need them."""
        needs, run_s, schedules = job.needs, job.run_s[kind], self._schedules
        _, name = min(
            (state.gpus, name)
            for name, state in self._cluster.with_room[kind].items()
            if state.fits(needs) and name not in self._closed
            if name not in schedules or run_s <= schedules[name].longest_run_s(needs)
        )
        return self._cluster.hosts[name].host

    def _worth_waiting_for(self, job: QueuedJob, instead_of: str, costs: dict[str, float]) -> Booking | None:
        """The time that it has already waited counts too, since running jobs often outlive their predictions."""
        if (patience_s := self._rules.patience_s) is None or is_overdue(job, self._now_s):
            return None
        for kind in sorted(costs, key=costs.__getitem__):
            gain_s, saving_s = job.run_s[instead_of] - job.run_s[kind], costs[instead_of] - costs[kind]
            if saving_s <= 0:
                break
            until_s = job.submit_s + patience_s(job, gain_s, saving_s)
            if until_s > self._now_s and (later := self._next_on(job, kind)) and later.start_s < until_s:
                return later
        return None

    def _book_best(self, job: QueuedJob) -> Booking | None:
        costs = self._costs(job)
        options = filter(None, (self._next_on(job, kind) for kind in sorted(costs, key=costs.__getitem__)))
        if (best := min(options, key=lambda each: each.start_s, default=None)) is None:
            return None
        if later := self._worth_waiting_for(job, best.host.kind_for(job), costs):
            best = later._replace(by_choice=best.start_s <= self._now_s)
        self._book(best, may_reserve=True)
        return best

    def _book(self, booking: Booking, may_reserve: bool) -> None:
        name = booking.host.name
        if name not in self._schedules:
            self._schedules[name] = _HostSchedule(self._cluster.hosts[name], self._now_s)
        reserves = may_reserve and (self._reservations > 0 or is_overdue(booking.job, self._now_s))
        self._schedules[name].book(booking, reserves)
        if reserves:
            self._reservations -= 1
            self._openings.clear()

    def _next_on(self, job: QueuedJob, kind: str) -> Booking | None:
        """On the host of that kind that has room for it first, behind those that are booked."""
        needs, hosts = job.needs, self._cluster.hosts
        if (heap := self._soonest.get((kind, needs))) is None:
            heap = self._soonest[kind, needs] = [
                (each.room_at_s(needs), each.name) for each in self._cluster.of_kind[kind]
            ]
            heapq.heapify(heap)
        while heap and heap[0][0] < math.inf:
            listed_s, name = heap[0]
            schedule = self._schedules.get(name)
            start_s = schedule.next_start_s(needs) if schedule else hosts[name].room_at_s(needs)
            if name in self._closed:
                heapq.heappop(heap)
            elif start_s > listed_s:
                heapq.heapreplace(heap, (start_s, name))
            else:
                start_s = max(start_s, self._now_s)
                return Booking(job, hosts[name].host, start_s, start_s + job.run_s[kind])
        return None
