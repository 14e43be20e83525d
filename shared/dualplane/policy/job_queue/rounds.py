"""One pass over the queue: each job takes its cheapest host now, or is booked there for later."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from dualplane.policy.job_queue.floor import Floor
from dualplane.policy.job_queue.objective import Objective, cost
from dualplane.policy.job_queue.order import PATIENCE_S
from dualplane.policy.job_queue.outlook import Outlook
from dualplane.policy.job_queue.terms import Host, QueuedJob, Slot

MayUse = Callable[[QueuedJob, Host], bool]
"""The caller's own rules, such as a tenant's ceiling. A job is neither started nor booked where they say no."""


class Rules(NamedTuple):
    """The defaults are the product's. Others serve for comparison."""

    objective: Objective = cost
    depth: int = 64
    """A round ends once this many jobs have to wait. With 1 the order is strict."""


_PRODUCT = Rules()


def starts(
    floor: Floor, queue: Iterable[QueuedJob], now_s: float, may_use: MayUse | None = None, rules: Rules = _PRODUCT
) -> Iterator[Slot]:
    """The jobs to start now. Each is put on the floor and handed over before `may_use` is asked about the next.

    Jobs that are on the floor already, or that no host may take, are skipped and do not count towards the depth.
    """
    round_ = _Round(floor, now_s, may_use, rules.objective)
    unbooked: list[QueuedJob] = []  # Booking is dear, and matters only if a later job could start.
    passed = 0
    most_gpus = round_.most_free_gpus()
    for job in queue:
        if job.id in floor or (may_use and not round_.has_host_for(job)):
            continue
        if job.gpus <= most_gpus and round_.is_open_to(job):
            for earlier in unbooked:
                round_.book(earlier)
            unbooked.clear()
            if slot := round_.start(job):
                most_gpus = round_.most_free_gpus()
                yield slot
                continue
        else:
            unbooked.append(job)
        passed += 1
        if passed >= rules.depth:
            return


def forecast(floor: Floor, queue: Iterable[QueuedJob], now_s: float, may_use: MayUse | None = None) -> dict[str, Slot]:
    """By the id of each job that still waits and has a host, if no other job came and none were backfilled."""
    round_ = _Round(floor, now_s, may_use, cost)
    return {job.id: slot for job in queue if job.id not in floor and (slot := round_.book(job))}


class _Round:
    def __init__(self, floor: Floor, now_s: float, may_use: MayUse | None, objective: Objective) -> None:
        floor.extend_overdue(now_s)
        self._floor = floor
        self._now_s = now_s
        self._may_use = may_use
        self._objective = objective
        self._outlooks = [Outlook(bay, now_s) for bay in floor.bays.values()]

    def most_free_gpus(self) -> int:
        return max([0, *(outlook.bay.gpus for outlook in self._outlooks)])

    def has_host_for(self, job: QueuedJob) -> bool:
        return bool(self._options(job))

    def is_open_to(self, job: QueuedJob) -> bool:
        return any(outlook.is_open_to(job, run_s) for outlook, run_s in self._options(job))

    def start(self, job: QueuedJob) -> Slot | None:
        """Or books it, if to wait is cheaper."""
        if not (choice := self._choose(job, may_start=True)):
            return None
        outlook, slot = choice
        if not outlook.is_open_to(job, job.run_s[job.kind_on(slot.host)]):
            outlook.book(job, slot.start_s, slot.end_s)
            return None
        self._floor.occupy(job, slot.host.name, self._now_s)
        outlook.note_backfill(job, slot.end_s)
        return slot

    def book(self, job: QueuedJob) -> Slot | None:
        if not (choice := self._choose(job, may_start=False)):
            return None
        outlook, slot = choice
        outlook.book(job, slot.start_s, slot.end_s)
        return slot

    def _options(self, job: QueuedJob) -> list[tuple[Outlook, float]]:
        options = []
        for outlook in self._outlooks:
            host = outlook.bay.host
            run_s = job.run_s.get(job.kind_on(host))
            if run_s is None or job.gpus > host.gpus:
                continue
            if job.millicores > host.millicores or job.memory_bytes > host.memory_bytes:
                continue
            if not self._may_use or self._may_use(job, host):
                options.append((outlook, run_s))
        return options

    def _choose(self, job: QueuedJob, may_start: bool) -> tuple[Outlook, Slot] | None:
        floor, now_s = self._floor, self._now_s
        # Prices move, so a job that always followed them might never start.
        is_overdue = now_s - job.submit_s > PATIENCE_S
        best: tuple[tuple[float, ...], Outlook, float, float] | None = None
        for outlook, run_s in self._options(job):
            bay = outlook.bay
            start_s = now_s if may_start and outlook.is_open_to(job, run_s) else outlook.next_start_s(job)
            if start_s is None:
                continue
            kind = bay.host.kind
            load, worth = (floor.load(kind, job.gpus), floor.worth(kind)) if job.gpus else (0.0, 1.0)
            # Among equals the fullest host is best: it keeps whole boxes for the jobs that need them.
            score = (start_s if is_overdue else 0.0, self._objective(start_s - now_s, run_s, load, worth), bay.gpus)
            if best is None or score < best[0]:
                best = score, outlook, start_s, run_s
        if best is None:
            return None
        _, outlook, start_s, run_s = best
        return outlook, Slot(job, outlook.bay.host, start_s, start_s + run_s)
