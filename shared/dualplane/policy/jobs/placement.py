"""One round of placing container jobs on runners: they give way to streams, and then the dispatcher decides."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.jobs.active import MILLI, ActiveJob, ContainerJob, is_image_allowed, job_reports
from dualplane.policy.jobs.dispatch import Decisions, Dispatcher, most_of_a_tenant
from dualplane.policy.jobs.queue import Needs, QueuedJob, Rules, expected_end_s, in_order
from dualplane.policy.jobs.quotas import Queues, TenantUsage, runner_quotas
from dualplane.policy.jobs.runners import RunnerBox, RunningJob, runner_boxes
from dualplane.policy.tenancy.guarantees import CPU, is_of_type
from dualplane.schemas.api.jobs import ContainerWork
from dualplane.schemas.limits import MIB
from dualplane.schemas.records.jobs import Attempt, ImageRecord, JobForecast, JobRun

DEFAULT_RUN_S = 600.0
"""For a job without a forecast."""
FORECAST_WAIT_S = 2.0

_LATE_START_S = 5.0


def _container_job(active: ActiveJob, work: ContainerWork, records: Records, gpu_kinds: Iterable[str]) -> ContainerJob:
    job, forecast = active.job, records.of(JobForecast).get(active.job.name)
    suitable = {kind for kind in gpu_kinds if not work.gpu_types or any(is_of_type(kind, t) for t in work.gpu_types)}
    kinds = suitable if work.gpus else {CPU}
    if active.run.attempt:
        kinds.add(active.run.attempt.device)
    durations = forecast.durations if forecast else {}
    known_s = {kind: duration.median_s for kind, duration in durations.items()}
    timed = [duration for duration in durations.values() if duration.median_s > 0]
    otherwise_s = max(known_s.values(), default=DEFAULT_RUN_S)
    queued = QueuedJob(
        id=job.name,
        submit_s=job.submitted_at,
        run_s={kind: known_s.get(kind, otherwise_s) for kind in sorted(kinds)},
        needs=Needs(work.gpus, round(work.cpus * MILLI), work.memory),
        tenant=job.tenant,
        priority=job.priority,
        low=min((each.low_s / each.median_s for each in timed), default=1.0),
        high=max((each.high_s / each.median_s for each in timed), default=1.0),
        was_preempted=active.run.preemptions > 0,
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
    places = [(box, kind) for box in boxes for kind in job.queued.run_s if box.could_hold(job.queued, kind)]
    if not places:
        return _too_large(job, boxes)
    if not (places := [(box, kind) for box, kind in places if usage.is_under_ceiling(job.queued, kind, alone=True)]):
        what = "cores" if CPU in job.queued.run_s else "GPUs"
        tenant = job.queued.tenant
        return f"it alone would pass the ceiling of tenant {tenant}; ask for fewer {what}, or raise the ceiling"
    if all(box.closed for box, _ in places):
        return f"runner {places[0][0].name} {places[0][0].closed}"
    if not any(box.streams_leave_room(job.queued, kind) for box, kind in places if not box.closed):
        return "streams use the devices that it needs; it starts when they leave them, or on a runner that you add"
    return None


def _too_large(job: ContainerJob, boxes: Collection[RunnerBox]) -> str:
    work, kinds = job.work, sorted({kind for box in boxes for kind in box.gpus.values()})
    if work.gpus and not kinds:
        return "no runner has a GPU; start one that has, or ask for none"
    if not job.queued.run_s:
        return f"no runner has a GPU of type {' or '.join(work.gpu_types)}; choose from {', '.join(kinds)}"
    gpus = max(list(box.gpus.values()).count(kind) for box in boxes for kind in job.queued.run_s)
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
        return job.id in borrowers, usage.debt(job.tenant), -job.priority, each.started_at

    staying = sorted((each for each in box.running if not each.leaving), key=dispensability)
    victims = []
    held = 0
    for each in staying:  # The most deserving first, and each that still fits stays.
        need = box.streams.admitted if each.job.id in borrowers else box.streams.guaranteed
        own = box.streams.by_tenant[each.job.tenant]
        cores = max(need.cores, own.cores)
        is_short = cores > 0 and held + each.job.needs.millicores + cores * MILLI > box.millicores
        if is_short or (need.gpus | own.gpus).intersection(each.gpus):
            victims.append(each)
        else:
            held += each.job.needs.millicores
    return victims


def plan_containers(jobs: Iterable[ActiveJob], records: Records, membership: Membership, now: float) -> list[JobRun]:
    """The run that each should have, where anything is known."""
    round_ = _Round(jobs, records, membership, now)
    round_.yield_to_streams()
    round_.predict(round_.dispatch())
    return list(round_.runs.values())


class _Round:
    def __init__(self, jobs: Iterable[ActiveJob], records: Records, membership: Membership, now: float) -> None:
        self.runs: dict[str, JobRun] = {}
        self._now = now
        self._reports = job_reports(membership)
        self._boxes = runner_boxes(records, membership)
        self._heard = dict(self._boxes)
        self._jobs: dict[str, ContainerJob] = {}
        waiting = self._split_off_running(jobs, records)
        if membership.alive("predictor"):
            known = records.of(JobForecast)
            waiting = [job for job in waiting if job.id in known or abs(now - job.submit_s) > FORECAST_WAIT_S]
        self._usage = TenantUsage(self._boxes.values(), runner_quotas(self._boxes.values(), records, membership))
        self._protect_videos(waiting)
        self._queues = self._queue_up(waiting, records)
        self._dispatcher = Dispatcher(self._boxes, self._usage, Rules(), now)

    def yield_to_streams(self) -> None:
        borrowers = self._usage.borrowers()
        for box in self._heard.values():
            for victim in _in_the_way_of_streams(box, borrowers, self._usage):
                self._dispatcher.preempt(victim, self._now)
                self._note_preemption(victim, f"streams needed the devices of {box.name}")

    def dispatch(self) -> Decisions:
        decisions = self._dispatcher.decide(self._queues, self._now)
        for victim in decisions.victims:
            self._note_preemption(victim, "its devices were only lent, and a tenant needed them for its guarantee")
        for name, each in decisions.starts.items():
            active = self._jobs[name].active
            number = active.run.attempts + 1
            self.runs[name] = active.with_run(
                attempt=Attempt(
                    number=number, started_at=self._now, runner=each.runner, device=each.kind, gpus=each.gpus
                ),
                attempts=number,
                reason=None,
                predicted_start=None,
                predicted_end=self._now + each.job.run_s[each.kind],
            )
        return decisions

    def predict(self, decisions: Decisions) -> None:
        for box in self._boxes.values():
            for each in box.running:
                if not each.leaving and each.job.id not in self.runs:
                    self.runs[each.job.id] = self._still_running(each)
        bookings = self._dispatcher.forecast(self._queues, decisions, self._now)
        for job in [job for queue in self._queues.values() for job in queue if job.id not in self.runs]:
            start, end, reason = None, None, "the devices that it needs are busy, or kept for a job ahead of it"
            if job.id in decisions.claims:
                start, end = self._now, self._now + min(job.run_s.values())
                reason = f"jobs that borrowed its tenant's devices are leaving {decisions.claims[job.id]}"
            elif booking := bookings.get(job.id):
                start, end = booking.start_s, booking.end_s
                if booking.by_choice:
                    reason = f"it waits for a GPU of type {booking.host.kind}, on which it should end sooner"
            elif all(self._usage.awaits_streams(job, kind) for kind in job.run_s):
                reason = f"it waits for the streams of tenant {job.tenant}, which go first under its ceiling"
            elif not any(self._usage.is_under_ceiling(job, kind) for kind in job.run_s):
                reason = f"tenant {job.tenant} is at its ceiling; wait for its other work to end, or raise the ceiling"
            active = self._jobs[job.id].active
            self.runs[job.id] = active.with_run(reason=reason, predicted_start=start, predicted_end=end)

    def _split_off_running(self, jobs: Iterable[ActiveJob], records: Records) -> list[QueuedJob]:
        """Puts those that run on their boxes, and returns those that wait."""
        kinds, waiting = {kind for box in self._boxes.values() for kind in box.gpus.values()}, []
        for active in jobs:
            if not isinstance(work := active.job.work, ContainerWork):
                continue
            self._jobs[active.job.name] = _container_job(active, work, records, kinds)
            job, attempt = self._jobs[active.job.name].queued, active.run.attempt
            if attempt and attempt.runner:
                silent = RunnerBox(attempt.runner, closed="is silent", is_silent=True)
                box = self._boxes.setdefault(attempt.runner, silent)
                box.add(
                    RunningJob(job, box.name, attempt.device, attempt.gpus, attempt.started_at, active.run.stopping)
                )
            elif active.cancel_reason is None:
                waiting.append(job)
        return waiting

    def _protect_videos(self, waiting: Iterable[QueuedJob]) -> None:
        """Video jobs keep containers off their GPUs, unless one waits for its guarantee."""
        wanted = ((job, kind) for job in waiting if job.needs.gpus for kind in job.run_s)
        if not any(self._usage.is_guaranteed(job, kind) for job, kind in wanted):
            for box in self._boxes.values():
                box.streams.present.add(0.0, box.streams.videos_gpus)

    def _queue_up(self, waiting: Sequence[QueuedJob], records: Records) -> Queues:
        queues, most = defaultdict[str, list[QueuedJob]](list), most_of_a_tenant(len({job.tenant for job in waiting}))
        reasons: dict[object, str | None] = {}
        for queued in in_order(waiting):
            job, tenant = self._jobs[queued.id], queued.tenant
            if len(queues.get(tenant, ())) >= most:
                reason: str | None = f"many of tenant {tenant}'s jobs are ahead of it"
            else:
                shape = (tenant, job.work.image, job.work.gpu_types, queued.needs)
                if shape not in reasons:
                    reasons[shape] = _why_unschedulable(job, self._heard.values(), self._usage, records.of(ImageRecord))
                reason = reasons[shape]
            if reason is None:
                queues[tenant].append(queued)
            elif reason != job.active.run.reason:
                self.runs[queued.id] = job.active.with_run(reason=reason, predicted_start=None, predicted_end=None)
        return queues

    def _note_preemption(self, victim: RunningJob, why: str) -> None:
        active = self._jobs[victim.job.id].active
        reason, preemptions = f"it is being preempted: {why}", active.run.preemptions + 1
        self.runs[victim.job.id] = active.with_run(stopping=True, preemptions=preemptions, reason=reason)

    def _still_running(self, running: RunningJob) -> JobRun:
        active = self._jobs[running.job.id].active
        attempt, report = active.run.attempt, active.report(self._reports)
        assert attempt is not None
        if report and report.started_at and report.started_at - attempt.started_at > _LATE_START_S:
            attempt = attempt.model_copy(update={"started_at": report.started_at})  # Its image had to be pulled.
        reason = report.reason if report else None
        if running.runner not in self._heard:
            reason = f"runner {running.runner} is silent; unless it is back in about a minute, the job starts afresh"
        end = expected_end_s(attempt.started_at, running.job.run_s[running.kind], self._now)
        return active.with_run(attempt=attempt, reason=reason, predicted_end=end)
