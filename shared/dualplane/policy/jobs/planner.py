"""What the scheduler writes about jobs: first the attempts that are over, and then the jobs that start.

Each write stands alone, so a crash between any two does no harm.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from dualplane.policy.cluster.membership import GRACE_S, Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.jobs.active import RUNNER, ActiveJob, Reports, active_jobs, job_reports
from dualplane.policy.jobs.placement import plan_containers
from dualplane.schemas.api.jobs import ContainerWork, FinalState, VideoWork
from dualplane.schemas.control.jobs import LEASE_S, JobReport
from dualplane.schemas.records.base import Record
from dualplane.schemas.records.cluster import Assignment
from dualplane.schemas.records.jobs import LIVE_JOB_RECORDS, Attempt, JobProgress, JobRecord, JobRun, PastJob

MAX_HISTORY = 20_000
MAX_LOSSES = 5
"""A job may itself be what takes its runners down."""
MAX_INTERRUPTIONS = 20
"""Restarts are no losses, but a job that crashes its box must not do so for ever."""
VIDEOS_AT_ONCE = 2
PATIENCE_S = LEASE_S + 25.0
"""By then a silent runner's jobs are paused or dead. The margin is for a NATS server that is cut off from its
cluster, and goes on answering for up to 20 s."""
WRITES_AT_ONCE = 64
"""Streams wait while the scheduler writes."""

_IN_FLIGHT_S = 2.0
"""For so long an update that starts it may be on its way, so a runner that reports nothing may yet start the job."""
_LONGEST_PAUSE_S = 5.0
_PERIOD_PER_RECORD_S = 0.001
_SMALL_CHANGE_S = 10.0
_SMALL_CHANGE = 0.1
"""Of the time from now."""


def _end_attempts(
    records: Records, membership: Membership, lost_runners: Collection[str], now: float
) -> Iterator[PastJob | JobRun]:
    """Each job whose attempt is over goes into the history, or back into the queue."""
    reports = job_reports(membership)
    for active in active_jobs(records):
        attempt = active.run.attempt
        if late := _heard_of_again(active, reports, now):
            outcome: PastJob | JobRun | None = late
        elif attempt is None or attempt.runner is None:
            outcome = _without_runner(active, records, now)
        elif attempt.runner in lost_runners:
            outcome = _lost(active, attempt, now)
        else:
            runner = membership.find(RUNNER, attempt.runner)
            is_trusted = runner is not None and membership.is_heard(runner) and not runner.has_name_clash
            outcome = _on_runner(active, reports, now, is_trusted and abs(now - attempt.started_at) > _IN_FLIGHT_S)
        if outcome:
            yield outcome


def records_to_delete(records: Records) -> Iterator[tuple[type[Record], str]]:
    """Records to delete, in this order. A job's own goes before its run, or it would seem to wait again."""
    jobs, history = records.of(JobRecord), records.of(PastJob)
    for kind in LIVE_JOB_RECORDS:
        for name in records.of(kind):
            if name in history or (name not in jobs and records.was_deleted(JobRecord, name)):
                yield kind, name
    if (excess := len(history) - MAX_HISTORY) > 0:
        # So that no tenant can push the others' history out.
        [(fullest, _)] = Counter(past.job.tenant for past in history.values()).most_common(1)
        cleared = (past for name, past in history.items() if past.job.tenant == fullest and name not in jobs)
        yield from ((PastJob, past.name) for past in heapq.nsmallest(excess, cleared, key=lambda past: past.ended_at))


def _without_runner(active: ActiveJob, records: Records, now: float) -> PastJob | None:
    progress = records.of(JobProgress).get(active.job.name) or JobProgress(name=active.job.name)
    if progress.ending:
        past = _past(active, progress.ending, progress.reason, now)
    elif active.cancel_reason is not None:
        past = _past(active, "cancelled", active.cancel_reason, now)
    else:
        return None
    return past.model_copy(update={"counts": progress.counts})


def _heard_of_again(active: ActiveJob, reports: Reports, now: float) -> PastJob | JobRun | None:
    """What has become of the attempts that were lost. A failure does not count, since the outage may have caused it."""
    for attempt in active.run.lost:
        report = active.report_of(attempt, reports)
        if report and report.has_finished and report.exit_code == 0:
            return _finished(active._replace(run=active.with_run(attempt=attempt)), report, now)
        if report and report.interrupted == "restart":
            return active.with_run(lost=tuple(other for other in active.run.lost if other != attempt))
    return None


def _on_runner(active: ActiveJob, reports: Reports, now: float, would_report: bool) -> PastJob | JobRun | None:
    report = active.report(reports)
    if active.run.stopping:
        if report and report.has_finished and active.cancel_reason is None:
            return _finished(active, report, now)
        return None if report or not would_report else _requeued(active, now)
    if report and report.state == "ended":
        return _requeued(active, now) if report.interrupted else _finished(active, report, now)
    return None if active.cancel_reason is None else active.with_run(stopping=True)


def _lost(active: ActiveJob, attempt: Attempt, now: float) -> PastJob | JobRun:
    if not active.run.stopping:
        # In two steps: a runner that comes back now either reads this before the job goes on, or is heard in time.
        return active.with_run(stopping=True)
    lost = (*active.run.lost, attempt)
    if len(lost) >= MAX_LOSSES and active.cancel_reason is None:
        reason = f"its runner fell silent {len(lost)} times, last {attempt.runner}; check those boxes"
        return _past(active, "failed", reason, now)
    return _requeued(active._replace(run=active.with_run(lost=lost)), now)


def _requeued(active: ActiveJob, now: float) -> PastJob | JobRun:
    run = active.run
    if active.cancel_reason is not None:
        return _past(active, "cancelled", active.cancel_reason, now)
    if (times := run.attempts - run.preemptions) >= MAX_INTERRUPTIONS:
        reason = f"restarts and outages interrupted it {times} times; check whether it takes its box down"
        return _past(active, "failed", reason, now)
    return JobRun(name=run.name, attempts=run.attempts, preemptions=run.preemptions, lost=run.lost)


def _finished(active: ActiveJob, report: JobReport, now: float) -> PastJob:
    if report.exit_code == 0:
        past = _past(active, "succeeded", None, now)
    else:
        how = "it could not be started" if report.exit_code is None else f"it exited with code {report.exit_code}"
        past = _past(active, "failed", report.reason or f"{how}; see `dualplane job logs {active.job.name}`", now)
    changes: dict[str, object] = {"exit_code": report.exit_code}
    if past.attempt and report.started_at and report.ended_at:
        # The container's own times leave out the pull of its image, and any outage of ours.
        attempt = past.attempt.model_copy(update={"started_at": report.started_at})
        changes |= {"attempt": attempt, "ended_at": report.ended_at}
    return past.model_copy(update=changes)


def _past(active: ActiveJob, state: FinalState, reason: str | None, now: float) -> PastJob:
    job = active.job.model_copy(update={"settings": None})
    if isinstance(job.work, ContainerWork):
        job = job.model_copy(update={"work": job.work.model_copy(update={"env": {}}), "sealed": None})
    return PastJob(
        name=job.name,
        job=job,
        state=state,
        reason=reason or None,
        attempt=active.run.attempt,
        preemptions=active.run.preemptions,
        ended_at=now,
    )


def _plan_videos(videos: Iterable[ActiveJob], records: Records, now: float) -> Iterator[JobRun]:
    """The run that each waiting video job should have. One that runs is a lossless stream of its tenant's."""
    by_tenant = defaultdict[str, list[ActiveJob]](list)
    for active in videos:
        by_tenant[active.job.tenant].append(active)
    for tenant, own in by_tenant.items():
        running = [active for active in own if active.run.attempt]
        waiting = [active for active in own if not active.run.attempt and active.cancel_reason is None]
        waiting.sort(key=lambda active: (-active.job.priority, active.job.submitted_at, active.job.name))
        free = max(VIDEOS_AT_ONCE - len(running), 0)
        for active in waiting[:free]:
            number = active.run.attempts + 1
            yield JobRun(name=active.job.name, attempt=Attempt(number=number, started_at=now), attempts=number)
        # A video's length is unknown until it runs, so only those next in line can be told a time.
        ends = iter(sorted(end for active in running if (end := _predicted_end(active, records, now)) is not None))
        reason = f"tenant {tenant} runs {VIDEOS_AT_ONCE} videos at a time"
        for active in waiting[free:]:
            yield active.with_run(reason=reason, predicted_start=next(ends, None))


def _predicted_end(active: ActiveJob, records: Records, now: float) -> float | None:
    progress, attempt = records.of(JobProgress).get(active.job.name), active.run.attempt
    if not (attempt and progress and progress.frames_done and progress.frames_expected):
        return None
    return max(attempt.started_at + (now - attempt.started_at) * progress.frames_expected / progress.frames_done, now)


@dataclass
class JobPlanner:
    """Ends attempts, then starts jobs. It remembers only since when it has waited, so a restart merely delays it."""

    _missed_since_s: dict[str, float] = field(default_factory=dict)
    _settled_s: float = -math.inf
    _planned_s: float = -math.inf

    def settle(self, records: Records, membership: Membership, now_s: float, now: float) -> list[PastJob | JobRun]:
        """`now_s` is monotonic, and `now` Unix time. Store these before `plan`, which gives out what they free."""
        if now_s - self._settled_s > _LONGEST_PAUSE_S:
            self._missed_since_s = {}  # While we did not look, a runner may have come, renewed its lease, and gone.
        self._settled_s = now_s
        in_use = {run.attempt.runner for run in records.of(JobRun).values() if run.attempt and run.attempt.runner}
        missed = in_use - {runner.name for runner in membership.alive(RUNNER)}
        self._missed_since_s = {name: self._missed_since_s.get(name, now_s) for name in missed}
        lost = {
            name
            for name, since_s in self._missed_since_s.items()
            if min(now_s - since_s, _silence_s(name, membership, now_s), membership.listened_s) >= PATIENCE_S
        }
        return list(islice(_end_attempts(records, membership, lost, now), WRITES_AT_ONCE))

    def plan(self, records: Records, membership: Membership, now_s: float, now: float) -> list[JobRun]:
        """Less often on a large site, where it takes long."""
        size = len(records.of(JobRecord)) + len(records.of(Assignment))
        if not records.of(JobRecord) or now_s - self._planned_s < _PERIOD_PER_RECORD_S * size:
            return []
        self._planned_s = now_s
        jobs = list(active_jobs(records))
        videos = [active for active in jobs if isinstance(active.job.work, VideoWork)]
        runs = list(_plan_videos(videos, records, now))
        if len(videos) < len(jobs) and not _awaits_runners(jobs, membership):
            runs += plan_containers(jobs, records, membership, now)
        before = {active.job.name: active.run for active in jobs}
        decisions = [run for run in runs if _is_decision(before[run.name], run)]
        changes = [run for run in runs if _is_new_status(before[run.name], run, now)]
        changes.sort(key=lambda run: records.revision(JobRun, run.name) or 0)  # The stalest first.
        return decisions + changes[:WRITES_AT_ONCE]


def _awaits_runners(jobs: list[ActiveJob], membership: Membership) -> bool:
    """After a start or an outage, one that has not been heard yet is not known to be silent."""
    if membership.listened_s > GRACE_S:
        return False
    heard = {runner.name for runner in membership.alive(RUNNER)}
    return any(active.run.attempt and active.run.attempt.runner not in (None, *heard) for active in jobs)


def _silence_s(runner: str, membership: Membership, now_s: float) -> float:
    member = membership.find(RUNNER, runner)
    return now_s - member.heard_s if member else math.inf


def _is_decision(old: JobRun, new: JobRun) -> bool:
    return (old.attempts, old.stopping) != (new.attempts, new.stopping)


def _is_new_status(old: JobRun, new: JobRun, now: float) -> bool:
    def has_moved(before: float | None, after: float | None) -> bool:
        if before is None or after is None:
            return before != after
        return abs(after - before) > max(_SMALL_CHANGE_S, _SMALL_CHANGE * (after - now))

    return not _is_decision(old, new) and (
        (old.attempt, old.reason) != (new.attempt, new.reason)
        or has_moved(old.predicted_start, new.predicted_start)
        or has_moved(old.predicted_end, new.predicted_end)
    )
