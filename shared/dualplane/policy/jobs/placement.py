"""One round of placing container jobs on runners.

1. Jobs give way to the streams on their hosts.
2. Jobs within their tenant's guarantee take what is free, and then what was lent.
3. The rest is lent, in the queue's order and with backfill.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.jobs.active import MILLI, ActiveJob, ContainerJob, RunningJob, is_image_allowed, job_reports
from dualplane.policy.jobs.queue import QueuedJob, Rules, cost, expected_end_s, in_order
from dualplane.policy.jobs.quotas import QuotaReservations, TenantUsage
from dualplane.policy.jobs.runners import RunnerBox, RunnerPool, runner_boxes
from dualplane.policy.tenancy.device_allocation import DEVICES, Box, DeviceJob, allocate
from dualplane.policy.tenancy.guarantees import CPU, is_of_type
from dualplane.schemas.api.jobs import ContainerWork
from dualplane.schemas.limits import MIB
from dualplane.schemas.records.jobs import ImageRecord, JobForecast, JobRun

DEFAULT_RUN_S = 600.0
"""For a job without a forecast."""
FORECAST_WAIT_S = 2.0
MOST_CONSIDERED = 600
"""Waiting jobs in one round, shared among their tenants. A long round would keep the scheduler from its streams."""

_LEAST_OF_A_TENANT = 8
_LATE_START_S = 5.0
_AT_ONCE = Rules(objective=lambda wait_s, *rest: math.inf if wait_s > 0 else cost(wait_s, *rest))
"""If an owner waited for a better kind, it would leave idle the one that it has just had cleared."""


def _container_job(active: ActiveJob, work: ContainerWork, records: Records, gpu_kinds: Iterable[str]) -> ContainerJob:
    job, forecast = active.job, records.of(JobForecast).get(active.job.name)
    suitable = {kind for kind in gpu_kinds if not work.gpu_types or any(is_of_type(kind, t) for t in work.gpu_types)}
    kinds = suitable if work.gpus else {CPU}
    if active.run.attempt:
        kinds.add(active.run.attempt.device)
    known_s = {kind: duration.median_s for kind, duration in forecast.durations.items()} if forecast else {}
    otherwise_s = max(known_s.values(), default=DEFAULT_RUN_S)
    queued = QueuedJob(
        id=job.name,
        submit_s=job.submitted_at,
        run_s={kind: known_s.get(kind, otherwise_s) for kind in sorted(kinds)},
        gpus=work.gpus,
        millicores=round(work.cpus * MILLI),
        memory_bytes=work.memory,
        tenant=job.tenant,
        priority=job.priority,
    )
    return ContainerJob(active, work, queued)


def _why_unschedulable(
    job: ContainerJob, boxes: Collection[RunnerBox], usage: TenantUsage, images: Collection[str]
) -> str | None:
    """None if it need only wait for other jobs."""
    if not is_image_allowed(job.work.image, images):
        return f"the image {job.work.image} is no longer allowed; have an admin add it under images, or cancel the job"
    if not boxes:
        return "no runner is running; start one"
    places = [(box, kind) for box in boxes for kind in job.kinds if box.could_hold(job, kind)]
    if not places:
        return _too_large(job, boxes)
    if not (places := [(box, kind) for box, kind in places if usage.is_under_ceiling(job, kind, alone=True)]):
        what = "cores" if CPU in job.kinds else "GPUs"
        return f"it alone would pass the ceiling of tenant {job.tenant}; ask for fewer {what}, or raise the ceiling"
    if all(box.closed for box, _ in places):
        return f"runner {places[0][0].name} {places[0][0].closed}"
    if not any(box.streams_leave_room(job, kind) for box, kind in places if not box.closed):
        return "streams use the devices that it needs; it starts when they leave them, or on a runner that you add"
    return None


def _too_large(job: ContainerJob, boxes: Collection[RunnerBox]) -> str:
    work, kinds = job.work, sorted({kind for box in boxes for kind in box.gpus.values()})
    if work.gpus and not kinds:
        return "no runner has a GPU; start one that has, or ask for none"
    if not job.kinds:
        return f"no runner has a GPU of type {' or '.join(work.gpu_types)}; choose from {', '.join(kinds)}"
    gpus = max(list(box.gpus.values()).count(kind) for box in boxes for kind in job.kinds)
    cores = max(box.millicores for box in boxes) / MILLI
    memory_mib = max(box.memory_bytes for box in boxes) // MIB
    if work.gpus > gpus:
        lack = f"{work.gpus} GPUs of one kind, and the most on one runner is {gpus}"
    elif work.cpus > cores:
        lack = f"{work.cpus:g} cores, and the most on one runner is {cores:g}"
    elif work.memory > memory_mib * MIB:
        lack = f"{work.memory // MIB} MiB of memory, and the most on one runner is {memory_mib} MiB"
    else:
        lack = "GPUs, cores and memory that no one runner has together"
    return f"it needs {lack}; ask for less, or add a larger runner"


def _in_the_way_of_streams(box: RunnerBox, borrowers: Collection[str], usage: TenantUsage) -> list[RunningJob]:
    def dispensability(each: RunningJob) -> tuple[bool, float, int, float]:
        job = each.job
        return job.id in borrowers, usage.debt(job.tenant), -job.queued.priority, each.attempt.started_at

    staying = sorted((each for each in box.running if not each.leaving), key=dispensability)
    victims = []
    held = 0
    for each in staying:  # The most deserving first, and each that still fits stays.
        need = box.streams.admitted if each.job.id in borrowers else box.streams.guaranteed
        own = box.streams.by_tenant[each.job.tenant]
        cores = max(need.cores, own.cores)
        is_short = cores > 0 and held + each.job.queued.millicores + cores * MILLI > box.millicores
        if is_short or (need.gpus | own.gpus).intersection(each.attempt.gpus):
            victims.append(each)
        else:
            held += each.job.queued.millicores
    return victims


def _reclaims(
    owners: Sequence[ContainerJob], boxes: Mapping[str, RunnerBox], borrowers: Collection[str], usage: TenantUsage
) -> Iterator[tuple[ContainerJob, str, list[RunningJob]]]:
    """For those of the `owners` that can be given room: on which runner, and who has yet to be told to leave it.

    One kind at a time, since a runner has cores and perhaps several kinds of GPU, and a `Box` has one kind.
    """
    running = {each.job.id: each for box in boxes.values() for each in box.running}
    waiting, open_boxes = {job.id: job for job in owners}, [box for box in boxes.values() if not box.closed]
    for kind in sorted({kind for job in owners for kind in job.kinds}, key=lambda kind: (kind == CPU, kind)):
        jobs = [_placed(each, kind, each.job.id in borrowers) for each in running.values()]
        for place, job in enumerate(waiting.values()):
            if kind in job.kinds and usage.is_guaranteed(job, kind) and usage.is_under_ceiling(job, kind):
                allowed = frozenset(box.name for box in open_boxes if box.streams_leave_room(job, kind))
                jobs.append(DeviceJob(job.id, job.tenant, _needs(job, job.amount), created_s=place, allowed=allowed))
        plan = allocate((_as_box(box, kind) for box in boxes.values()), jobs, usage.quotas)
        for job_id, reclaim in plan.reclaims.items():
            yield waiting.pop(job_id), reclaim.box, [running[victim.id] for victim in reclaim.victims]
        claimed = {reclaim.box for reclaim in plan.reclaims.values()}
        open_boxes = [box for box in open_boxes if box.name not in claimed]


def _as_box(box: RunnerBox, kind: str) -> Box:
    devices = box.millicores_for_jobs if kind == CPU else box.gpus_for_jobs().get(kind, 0)
    return Box(box.name, kind, {DEVICES: devices, "millicores": box.millicores_for_jobs, "memory": box.memory_bytes})


def _needs(job: ContainerJob, devices: int) -> dict[str, int]:
    return {DEVICES: devices, "millicores": job.queued.millicores, "memory": job.queued.memory_bytes}


def _placed(running: RunningJob, kind: str, is_borrower: bool) -> DeviceJob:
    job = running.job
    return DeviceJob(
        job.id,
        job.tenant,
        _needs(job, job.amount if running.kind == kind else 0),
        priority=job.queued.priority,
        created_s=running.attempt.started_at,
        box=running.runner,
        leaving=running.leaving,
        protected=running.kind not in (kind, CPU),  # To stop it for its cores would leave its GPUs idle.
        borrows=is_borrower,
    )


def plan_containers(jobs: Iterable[ActiveJob], records: Records, membership: Membership, now: float) -> list[JobRun]:
    """The run that each should have, where anything is known."""
    round_ = _Round(jobs, records, membership, now)
    round_.yield_to_streams()
    round_.serve_owners()
    round_.lend()
    round_.predict()
    return list(round_.runs.values())


class _Round:
    def __init__(self, jobs: Iterable[ActiveJob], records: Records, membership: Membership, now: float) -> None:
        self.runs: dict[str, JobRun] = {}
        self._now = now
        self._reports = job_reports(membership)
        self._boxes = runner_boxes(records, membership)
        self._heard = dict(self._boxes)
        self._claims: dict[str, str] = {}
        """The runner that is being cleared, by the job that it is for."""
        waiting = self._split_off_running(jobs, records)
        if membership.alive("predictor"):
            known = records.of(JobForecast)
            waiting = [job for job in waiting if job.id in known or abs(now - job.queued.submit_s) > FORECAST_WAIT_S]
        self._usage = TenantUsage(self._boxes.values(), records, membership)
        self._protect_videos(waiting)
        self._queue = self._queue_up(waiting, records)
        self._reservations = QuotaReservations(self._queue, self._running(), self._usage, now)
        self._runners = RunnerPool(self._heard.values(), now)

    def yield_to_streams(self) -> None:
        borrowers = self._borrowers()
        for box in self._heard.values():
            for victim in _in_the_way_of_streams(box, borrowers, self._usage):
                self._preempt(victim, f"streams needed the devices of {box.name}")

    def serve_owners(self) -> None:
        for job in self._queue:
            if self._is_owner(job):
                # To borrow another kind costs nobody their work, so that comes before taking back.
                for allows in (self._owns, self._may_borrow):
                    self._note_starts(self._runners.start([job], allows, _AT_ONCE))
        owners = [job for job in self._waiting() if self._is_owner(job)]
        # While a runner restarts the pool seems smaller, and jobs within their guarantees would seem to borrow.
        if owners and len(self._heard) == len(self._boxes) and self._runners.is_settled():
            for job, runner, victims in _reclaims(owners, self._boxes, self._borrowers(), self._usage):
                self._claims[job.id] = runner
                for victim in victims:
                    self._preempt(victim, "its devices were only lent, and a tenant needed them for its guarantee")

    def lend(self) -> None:
        self._queue = list(self._usage.in_lending_order(self._waiting()))
        claimed = set(self._claims.values())
        queue = [job for job in self._queue if job.id not in self._claims]

        def allows(job: ContainerJob, kind: str, box: RunnerBox) -> bool:
            return box.name not in claimed and self._may_borrow(job, kind, box)

        self._note_starts(self._runners.start(queue, allows, Rules()))

    def predict(self) -> None:
        for box in self._boxes.values():
            for each in box.running:
                if not each.leaving and each.job.id not in self.runs:
                    self.runs[each.job.id] = self._still_running(each)
        unclaimed = [job for job in self._waiting() if job.id not in self._claims]
        bookings = self._runners.forecast(unclaimed, self._may_borrow)
        for job in self._waiting():
            start, end, reason = None, None, "the devices that it needs are busy, or kept for a job ahead of it"
            if job.id in self._claims:
                start, end = self._now, self._now + min(job.queued.run_s.values())
                reason = f"jobs that borrowed its tenant's devices are leaving {self._claims[job.id]}"
            elif booking := bookings.get(job.id):
                start, end = booking.start_s, booking.end_s
            elif all(self._usage.awaits_streams(job, kind) for kind in job.kinds):
                reason = f"it waits for the streams of tenant {job.tenant}, which go first under its ceiling"
            elif not any(self._usage.is_under_ceiling(job, kind) for kind in job.kinds):
                reason = f"tenant {job.tenant} is at its ceiling; wait for its other work to end, or raise the ceiling"
            self.runs[job.id] = job.active.with_run(reason=reason, predicted_start=start, predicted_end=end)

    def _split_off_running(self, jobs: Iterable[ActiveJob], records: Records) -> list[ContainerJob]:
        """Puts those that run on their boxes, and returns those that wait."""
        kinds, waiting = {kind for box in self._boxes.values() for kind in box.gpus.values()}, []
        for active in jobs:
            if not isinstance(work := active.job.work, ContainerWork):
                continue
            job, attempt = _container_job(active, work, records, kinds), active.run.attempt
            if attempt and attempt.runner:
                silent = RunnerBox(attempt.runner, closed="is silent", is_silent=True)
                box = self._boxes.setdefault(attempt.runner, silent)
                box.add(RunningJob(job, attempt, box.name, active.run.stopping))
            elif active.cancel_reason is None:
                waiting.append(job)
        return waiting

    def _protect_videos(self, waiting: Iterable[ContainerJob]) -> None:
        """Video jobs keep containers off their GPUs, unless one waits for its guarantee."""
        wanted = ((job, kind) for job in waiting if job.queued.gpus for kind in job.kinds)
        if not any(self._usage.is_guaranteed(job, kind) for job, kind in wanted):
            for box in self._boxes.values():
                box.streams.present.add(0.0, box.streams.videos_gpus)

    def _queue_up(self, waiting: Sequence[ContainerJob], records: Records) -> list[ContainerJob]:
        jobs, queue, counts = {job.id: job for job in waiting}, [], Counter[str]()
        most = max(MOST_CONSIDERED // max(len({job.tenant for job in waiting}), 1), _LEAST_OF_A_TENANT)
        reasons: dict[object, str | None] = {}
        for job in (jobs[each.id] for each in in_order(job.queued for job in waiting)):
            if counts[job.tenant] >= most:
                reason: str | None = f"many of tenant {job.tenant}'s jobs are ahead of it"
            else:
                work = job.work
                shape = (job.tenant, work.image, work.gpus, work.gpu_types, work.cpus, work.memory)
                if shape not in reasons:
                    reasons[shape] = _why_unschedulable(job, self._heard.values(), self._usage, records.of(ImageRecord))
                reason = reasons[shape]
            if reason is None:
                counts[job.tenant] += 1
                queue.append(job)
            elif reason != job.active.run.reason:
                self.runs[job.id] = job.active.with_run(reason=reason, predicted_start=None, predicted_end=None)
        return queue

    def _waiting(self) -> list[ContainerJob]:
        return [job for job in self._queue if job.id not in self.runs]

    def _running(self) -> Iterator[RunningJob]:
        return (each for box in self._boxes.values() for each in box.running)

    def _borrowers(self) -> set[str]:
        return self._usage.borrowers(self._running())

    def _is_owner(self, job: ContainerJob) -> bool:
        return any(self._usage.is_guaranteed(job, kind) and self._reservations.may_own(job, kind) for kind in job.kinds)

    def _may_borrow(self, job: ContainerJob, kind: str, _: RunnerBox) -> bool:
        return self._usage.is_under_ceiling(job, kind) and self._reservations.may_start(job, kind)

    def _owns(self, job: ContainerJob, kind: str, box: RunnerBox) -> bool:
        return self._usage.is_guaranteed(job, kind) and self._may_borrow(job, kind, box)

    def _note_starts(self, started: Iterator[RunningJob]) -> None:
        for each in started:
            self._usage.add(each)
            self.runs[each.job.id] = each.job.active.with_run(
                attempt=each.attempt,
                attempts=each.attempt.number,
                reason=None,
                predicted_start=None,
                predicted_end=self._now + each.job.queued.run_s[each.kind],
            )

    def _preempt(self, victim: RunningJob, why: str) -> None:
        active, victim.leaving = victim.job.active, True
        if active.run.attempt is None:
            del self.runs[victim.job.id]  # It was only about to start.
            self._queue.remove(victim.job)
        else:
            reason, preemptions = f"it is being preempted: {why}", active.run.preemptions + 1
            self.runs[victim.job.id] = active.with_run(stopping=True, preemptions=preemptions, reason=reason)

    def _still_running(self, running: RunningJob) -> JobRun:
        active, attempt = running.job.active, running.attempt
        report = active.report(self._reports)
        if report and report.started_at and report.started_at - attempt.started_at > _LATE_START_S:
            attempt = attempt.model_copy(update={"started_at": report.started_at})  # Its image had to be pulled.
        reason = report.reason if report else None
        if running.runner not in self._heard:
            reason = f"runner {running.runner} is silent; unless it is back in about a minute, the job starts afresh"
        end = expected_end_s(attempt.started_at, running.job.queued.run_s[running.kind], self._now)
        return active.with_run(attempt=attempt, reason=reason, predicted_end=end)
