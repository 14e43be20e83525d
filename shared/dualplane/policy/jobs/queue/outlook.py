"""One host's future, as a round books waiting jobs into it."""

from bisect import insort

from dualplane.policy.jobs.queue.floor import Allocation, HostState
from dualplane.policy.jobs.queue.order import is_overdue
from dualplane.policy.jobs.queue.terms import QueuedJob


class Outlook:
    """The first job booked holds a reservation. Those behind it only lengthen the predicted wait."""

    def __init__(self, bay: HostState, now_s: float) -> None:
        self.bay = bay
        self._now_s = now_s
        self._last_start_s = now_s
        self._then = bay  # The host just after the last booked job has started.
        self._reserved_s = now_s
        self._spare: HostState | None = None  # What the reserved job will leave free.
        self._is_draining = False

    @property
    def is_reserved(self) -> bool:
        return self._spare is not None

    def is_open_to(self, job: QueuedJob, run_s: float) -> bool:
        """Whether it could start now, and be gone or out of the way when the reserved job is due."""
        if self._is_draining or not self.bay.fits(job):
            return False
        return self._spare is None or self._now_s + run_s <= self._reserved_s or self._spare.fits(job)

    def next_start_s(self, job: QueuedJob) -> float:
        """Behind all that are booked."""
        then, start_s = self._then, self._last_start_s
        gpus, millicores = job.gpus - then.gpus, job.millicores - then.millicores
        memory = job.memory_bytes - then.memory_bytes
        for stay in then.stays:
            if gpus <= 0 and millicores <= 0 and memory <= 0:
                break
            start_s, ending = stay.end_s, stay.job
            gpus, millicores, memory = gpus - ending.gpus, millicores - ending.millicores, memory - ending.memory_bytes
        return start_s

    def book(self, job: QueuedJob, start_s: float, end_s: float) -> None:
        if self._spare is None:
            self._then = self.bay.copy()
        then = self._then
        while then.stays and then.stays[0].end_s <= start_s:
            then.take(then.stays.pop(0).job, -1)
        self._last_start_s = start_s
        self._hold(job, start_s, end_s)
        if self._spare is None:
            self._reserved_s, self._spare = start_s, then.copy()
            # Backfilled jobs that outlive their predictions could otherwise hold it off for ever.
            self._is_draining = is_overdue(job, self._now_s)

    def note_backfill(self, job: QueuedJob, end_s: float) -> None:
        if self._spare is None:
            return
        if end_s > self._reserved_s:
            self._spare.take(job)
        if end_s > self._last_start_s:
            self._hold(job, self._now_s, end_s)

    def _hold(self, job: QueuedJob, start_s: float, end_s: float) -> None:
        self._then.take(job)
        insort(self._then.stays, Allocation(end_s, job.id, job, start_s))
