"""One pass over the queue: each job takes its cheapest host now, or is booked there for later."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from dualplane.policy.jobs.queue.floor import ClusterState
from dualplane.policy.jobs.queue.objective import Objective, cost
from dualplane.policy.jobs.queue.order import is_overdue
from dualplane.policy.jobs.queue.outlook import Outlook
from dualplane.policy.jobs.queue.terms import Booking, Host, QueuedJob

MayUse = Callable[[QueuedJob, Host], bool]
"""The caller's own rules, such as a tenant's ceiling. A job is neither started nor booked where they say no."""


class Rules(NamedTuple):
    """The defaults are the product's. Others serve for comparison."""

    objective: Objective = cost
    depth: int = 256
    """A round ends once this many jobs have to wait. With 1 the order is strict."""


_PRODUCT = Rules()


def starts(
    floor: ClusterState,
    queue: Iterable[QueuedJob],
    now_s: float,
    may_use: MayUse | None = None,
    rules: Rules = _PRODUCT,
) -> Iterator[Booking]:
    """The jobs to start now. Each is put on the floor and handed over before `may_use` is asked about the next.

    Jobs that are on the floor already, or that `may_use` leaves without a host, do not count towards the depth.
    """
    round_ = _QueuePass(floor, now_s, may_use, rules.objective)
    unbooked = deque[QueuedJob]()  # Booking is dear, and matters only if a later job could start.
    passed = 0
    most_gpus = round_.most_free_gpus()
    for job in queue:
        if job.id in floor.ids or (may_use and not round_.has_host_for(job)):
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
    floor: ClusterState, queue: Iterable[QueuedJob], now_s: float, may_use: MayUse | None = None
) -> dict[str, Booking]:
    """By the id of each job that still waits and has a host, if no other job came and none were backfilled."""
    round_ = _QueuePass(floor, now_s, may_use, cost)
    places = (round_.place(job, may_start=False) for job in queue if job.id not in floor.ids)
    return {slot.job.id: slot for slot, _ in filter(None, places)}


class _QueuePass:
    def __init__(self, floor: ClusterState, now_s: float, may_use: MayUse | None, objective: Objective) -> None:
        floor.extend_overdue(now_s)
        self._floor = floor
        self._now_s = now_s
        self._may_use = may_use
        self._objective = objective
        self._outlooks = [Outlook(bay, now_s) for bay in floor.bays.values()]

    def most_free_gpus(self) -> int:
        return max([0, *(outlook.bay.gpus for outlook in self._outlooks)])

    def has_host_for(self, job: QueuedJob) -> bool:
        return any(self._run_s(job, outlook.bay.host) is not None for outlook in self._outlooks)

    def is_open_behind(self, unbooked: deque[QueuedJob], job: QueuedJob) -> bool:
        """Books those ahead of it, until none is left or their reservations shut it out."""
        while self._is_open_to(job):
            if len(self._outlooks) == 1 and self._outlooks[0].is_reserved:
                unbooked.clear()  # With no choice of host, a longer wait changes nothing.
            if not unbooked:
                return True
            self.place(unbooked.popleft(), may_start=False)
        return False

    def _is_open_to(self, job: QueuedJob) -> bool:
        for outlook in self._outlooks:
            if job.gpus <= outlook.bay.gpus:
                run_s = self._run_s(job, outlook.bay.host)
                if run_s is not None and outlook.is_open_to(job, run_s):
                    return True
        return False

    def place(self, job: QueuedJob, may_start: bool) -> tuple[Booking, bool] | None:
        """On its cheapest host. Says whether it was started there, or only booked."""
        floor, now_s = self._floor, self._now_s
        # Prices move, so a job that always followed them might never start.
        takes_first = is_overdue(job, now_s)
        best: tuple[tuple[float, ...], Outlook, float, float, bool] | None = None
        for outlook in self._outlooks:
            bay = outlook.bay
            if (run_s := self._run_s(job, bay.host)) is None:
                continue
            is_open = may_start and outlook.is_open_to(job, run_s)
            start_s = now_s if is_open else outlook.next_start_s(job)
            load, worth = floor.market(bay.host.kind, job.gpus) if job.gpus else (0.0, 1.0)
            # Among equals the fullest host is best: it keeps whole boxes for the jobs that need them.
            score = (start_s if takes_first else 0.0, self._objective(start_s - now_s, run_s, load, worth), bay.gpus)
            if best is None or score < best[0]:
                best = score, outlook, start_s, start_s + run_s, is_open
        if best is None:
            return None
        _, outlook, start_s, end_s, is_open = best
        if is_open:
            floor.occupy(job, outlook.bay.host.name, now_s)
            outlook.note_backfill(job, end_s)
        else:
            outlook.book(job, start_s, end_s)
        return Booking(job, outlook.bay.host, start_s, end_s), is_open

    def _run_s(self, job: QueuedJob, host: Host) -> float | None:
        """None if it could not run there even alone."""
        if job.gpus > host.gpus or job.millicores > host.millicores or job.memory_bytes > host.memory_bytes:
            return None
        run_s = job.run_s.get(job.kind_on(host))
        return None if run_s is None or (self._may_use and not self._may_use(job, host)) else run_s
