"""One round for the container jobs.

1. Jobs give way to the streams on their hosts.
2. Jobs within their tenant's guarantee take what is free, and then what was lent.
3. The rest is lent, in the queue's order and with backfill.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.jobs.queue import Rules, expected_end_s, in_order
from dualplane.policy.jobs.queue.objective import cost
from dualplane.policy.jobs.runs.boxes import RunnerBox, runner_boxes
from dualplane.policy.jobs.runs.containers import ContainerJob, Running, container_of
from dualplane.policy.jobs.runs.hall import RunnerPool
from dualplane.policy.jobs.runs.holdings import TenantUsage
from dualplane.policy.jobs.runs.live import Live, job_reports
from dualplane.policy.jobs.runs.obstacles import obstacle
from dualplane.policy.jobs.runs.precedence import Precedence
from dualplane.policy.jobs.runs.preemption import in_the_way_of_streams, reclaims
from dualplane.schemas.api.jobs import ContainerWork
from dualplane.schemas.records.jobs import ImageRecord, JobForecast, JobRun

FORECAST_WAIT_S = 2.0
MOST_CONSIDERED = 600
"""Waiting jobs in one round, shared among their tenants. A long round would keep the scheduler from its streams."""

_LEAST_OF_A_TENANT = 8
_LATE_START_S = 5.0
_AT_ONCE = Rules(objective=lambda wait_s, *rest: math.inf if wait_s > 0 else cost(wait_s, *rest))
"""If an owner waited for a better kind, it would leave idle the one that it has just had cleared."""


def plan_containers(jobs: Iterable[Live], records: Records, membership: Membership, now: float) -> list[JobRun]:
    """The run that each should have, where anything is known."""
    round_ = _Round(jobs, records, membership, now)
    round_.yield_to_streams()
    round_.serve_owners()
    round_.lend()
    round_.predict()
    return list(round_.runs.values())


class _Round:
    def __init__(self, jobs: Iterable[Live], records: Records, membership: Membership, now: float) -> None:
        self.runs: dict[str, JobRun] = {}
        self._now = now
        self._reports = job_reports(membership)
        self._boxes = runner_boxes(records, membership)
        self._heard = dict(self._boxes)
        self._claims: dict[str, str] = {}
        """The runner that is being cleared, by the job that it is for."""
        waiting = self._sort_out(jobs, records)
        if membership.alive("predictor"):
            forecasts = records.of(JobForecast)
            waiting = [
                job for job in waiting if job.id in forecasts or abs(now - job.queued.submit_s) > FORECAST_WAIT_S
            ]
        self._holdings = TenantUsage(self._boxes.values(), records, membership)
        self._shield_videos(waiting)
        self._queue = self._queue_up(waiting, records)
        self._precedence = Precedence(self._queue, self._running(), self._holdings, now)
        self._hall = RunnerPool(self._heard.values(), now)

    def yield_to_streams(self) -> None:
        borrowers = self._borrowers()
        for box in self._heard.values():
            for victim in in_the_way_of_streams(box, borrowers, self._holdings):
                self._preempt(victim, f"streams needed the devices of {box.name}")

    def serve_owners(self) -> None:
        for job in self._queue:
            if self._is_owner(job):
                # To borrow another kind costs nobody their work, so that comes before taking back.
                for allows in (self._owns, self._may_borrow):
                    self._note_starts(self._hall.start([job], allows, _AT_ONCE))
        owners = [job for job in self._waiting() if self._is_owner(job)]
        # While a runner restarts the pool seems smaller, and jobs within their guarantees would seem to borrow.
        if owners and len(self._heard) == len(self._boxes) and self._hall.is_settled():
            for job, runner, victims in reclaims(owners, self._boxes, self._borrowers(), self._holdings):
                self._claims[job.id] = runner
                for victim in victims:
                    self._preempt(victim, "its devices were only lent, and a tenant needed them for its guarantee")

    def lend(self) -> None:
        self._queue = list(self._holdings.in_lending_order(self._waiting()))
        claimed = set(self._claims.values())
        queue = [job for job in self._queue if job.id not in self._claims]

        def allows(job: ContainerJob, kind: str, box: RunnerBox) -> bool:
            return box.name not in claimed and self._may_borrow(job, kind, box)

        self._note_starts(self._hall.start(queue, allows, Rules()))

    def predict(self) -> None:
        for box in self._boxes.values():
            for each in box.running:
                if not each.leaving and each.job.id not in self.runs:
                    self.runs[each.job.id] = self._going_on(each)
        slots = self._hall.forecast([job for job in self._waiting() if job.id not in self._claims], self._may_borrow)
        for job in self._waiting():
            start, end, reason = None, None, "the devices that it needs are busy, or kept for a job ahead of it"
            if job.id in self._claims:
                start, end = self._now, self._now + min(job.queued.run_s.values())
                reason = f"jobs that borrowed its tenant's devices are leaving {self._claims[job.id]}"
            elif slot := slots.get(job.id):
                start, end = slot.start_s, slot.end_s
            elif all(self._holdings.awaits_streams(job, kind) for kind in job.kinds):
                reason = f"it waits for the streams of tenant {job.tenant}, which go first under its ceiling"
            elif not any(self._holdings.is_under_ceiling(job, kind) for kind in job.kinds):
                reason = f"tenant {job.tenant} is at its ceiling; wait for its other work to end, or raise the ceiling"
            self.runs[job.id] = job.live.with_run(reason=reason, predicted_start=start, predicted_end=end)

    def _sort_out(self, jobs: Iterable[Live], records: Records) -> list[ContainerJob]:
        """Puts those that run on their boxes, and returns those that wait."""
        kinds, waiting = {kind for box in self._boxes.values() for kind in box.gpus.values()}, []
        for live in jobs:
            if not isinstance(work := live.job.work, ContainerWork):
                continue
            job, attempt = container_of(live, work, records, kinds), live.run.attempt
            if attempt and attempt.runner:
                silent = RunnerBox(attempt.runner, closed="is silent", is_silent=True)
                self._boxes.setdefault(silent.name, silent).add(Running(job, attempt, silent.name, live.run.stopping))
            elif live.called_off is None:
                waiting.append(job)
        return waiting

    def _shield_videos(self, waiting: Iterable[ContainerJob]) -> None:
        """Video jobs keep containers off their GPUs, unless one waits for its guarantee."""
        wanted = ((job, kind) for job in waiting if job.queued.gpus for kind in job.kinds)
        if not any(self._holdings.is_guaranteed(job, kind) for job, kind in wanted):
            for box in self._boxes.values():
                box.streams.present.add(0.0, box.streams.videos_gpus)

    def _queue_up(self, waiting: Sequence[ContainerJob], records: Records) -> list[ContainerJob]:
        jobs, queue, counts = {job.id: job for job in waiting}, [], Counter[str]()
        most = max(MOST_CONSIDERED // max(len({job.tenant for job in waiting}), 1), _LEAST_OF_A_TENANT)
        obstacles: dict[object, str | None] = {}
        for job in (jobs[each.id] for each in in_order(job.queued for job in waiting)):
            if counts[job.tenant] >= most:
                reason: str | None = f"many of tenant {job.tenant}'s jobs are ahead of it"
            else:
                work = job.work
                shape = (job.tenant, work.image, work.gpus, work.gpu_types, work.cpus, work.memory)
                if shape not in obstacles:
                    obstacles[shape] = obstacle(job, self._heard.values(), self._holdings, records.of(ImageRecord))
                reason = obstacles[shape]
            if reason is None:
                counts[job.tenant] += 1
                queue.append(job)
            elif reason != job.live.run.reason:
                self.runs[job.id] = job.live.with_run(reason=reason, predicted_start=None, predicted_end=None)
        return queue

    def _waiting(self) -> list[ContainerJob]:
        return [job for job in self._queue if job.id not in self.runs]

    def _running(self) -> Iterator[Running]:
        return (each for box in self._boxes.values() for each in box.running)

    def _borrowers(self) -> set[str]:
        return self._holdings.borrowers(self._running())

    def _is_owner(self, job: ContainerJob) -> bool:
        return any(
            self._holdings.is_guaranteed(job, kind) and self._precedence.may_own(job, kind) for kind in job.kinds
        )

    def _may_borrow(self, job: ContainerJob, kind: str, _: RunnerBox) -> bool:
        return self._holdings.is_under_ceiling(job, kind) and self._precedence.may_start(job, kind)

    def _owns(self, job: ContainerJob, kind: str, box: RunnerBox) -> bool:
        return self._holdings.is_guaranteed(job, kind) and self._may_borrow(job, kind, box)

    def _note_starts(self, started: Iterator[Running]) -> None:
        for each in started:
            self._holdings.add(each)
            self.runs[each.job.id] = each.job.live.with_run(
                attempt=each.attempt,
                attempts=each.attempt.number,
                reason=None,
                predicted_start=None,
                predicted_end=self._now + each.job.queued.run_s[each.kind],
            )

    def _preempt(self, victim: Running, why: str) -> None:
        live, victim.leaving = victim.job.live, True
        if live.run.attempt is None:
            del self.runs[victim.job.id]  # It was only about to start.
            self._queue.remove(victim.job)
        else:
            reason, preemptions = f"it is being preempted: {why}", live.run.preemptions + 1
            self.runs[victim.job.id] = live.with_run(stopping=True, preemptions=preemptions, reason=reason)

    def _going_on(self, running: Running) -> JobRun:
        live, attempt = running.job.live, running.attempt
        report = live.report(self._reports)
        if report and report.started_at and report.started_at - attempt.started_at > _LATE_START_S:
            attempt = attempt.model_copy(update={"started_at": report.started_at})  # Its image had to be pulled.
        reason = report.reason if report else None
        if running.runner not in self._heard:
            reason = f"runner {running.runner} is silent; unless it is back in about a minute, the job starts afresh"
        end = expected_end_s(attempt.started_at, running.job.queued.run_s[running.kind], self._now)
        return live.with_run(attempt=attempt, reason=reason, predicted_end=end)
