"""Attempts that are over: the job goes into the history, or back into the queue."""

import heapq
from collections import Counter
from collections.abc import Collection, Iterator

from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.jobs.active import RUNNER, ActiveJob, Reports, active_jobs, job_reports
from dualplane.schemas.api.jobs import ContainerWork, FinalState
from dualplane.schemas.control.jobs import JobReport
from dualplane.schemas.records.base import Record
from dualplane.schemas.records.jobs import LIVE_JOB_RECORDS, Attempt, JobProgress, JobRecord, JobRun, PastJob

MAX_HISTORY = 20_000
MAX_LOSSES = 5
"""A job may itself be what takes its runners down."""
MAX_INTERRUPTIONS = 20
"""Restarts are no losses, but a job that crashes its box must not do so for ever."""

_IN_FLIGHT_S = 2.0
"""For so long an order to start may be on its way, so a runner that reports nothing may yet start the job."""


def end_attempts(
    records: Records, membership: Membership, lost_runners: Collection[str], now: float
) -> Iterator[PastJob | JobRun]:
    reports = job_reports(membership)
    for live in active_jobs(records):
        attempt = live.run.attempt
        if late := _heard_of_again(live, reports, now):
            outcome: PastJob | JobRun | None = late
        elif attempt is None or attempt.runner is None:
            outcome = _without_runner(live, records, now)
        elif attempt.runner in lost_runners:
            outcome = _lost(live, attempt, now)
        else:
            runner = membership.find(RUNNER, attempt.runner)
            is_trusted = runner is not None and membership.is_heard(runner) and not runner.has_name_clash
            outcome = _on_runner(live, reports, now, is_trusted and abs(now - attempt.started_at) > _IN_FLIGHT_S)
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


def _without_runner(live: ActiveJob, records: Records, now: float) -> PastJob | None:
    if (progress := records.of(JobProgress).get(live.job.name)) and progress.ending:
        return _past(live, progress.ending, progress.reason, now)
    return None if live.called_off is None else _past(live, "cancelled", live.called_off, now)


def _heard_of_again(live: ActiveJob, reports: Reports, now: float) -> PastJob | JobRun | None:
    """What has become of the attempts that were lost. A failure does not count, since the outage may have caused it."""
    for attempt in live.run.lost:
        report = live.report_of(attempt, reports)
        if report and report.has_finished and report.exit_code == 0:
            return _finished(live._replace(run=live.with_run(attempt=attempt)), report, now)
        if report and report.interrupted == "restart":
            return live.with_run(lost=tuple(other for other in live.run.lost if other != attempt))
    return None


def _on_runner(live: ActiveJob, reports: Reports, now: float, would_report: bool) -> PastJob | JobRun | None:
    report = live.report(reports)
    if live.run.stopping:
        if report and report.has_finished and live.called_off is None:
            return _finished(live, report, now)
        return None if report or not would_report else _requeued(live, now)
    if report and report.state == "ended":
        return _requeued(live, now) if report.interrupted else _finished(live, report, now)
    return None if live.called_off is None else live.with_run(stopping=True)


def _lost(live: ActiveJob, attempt: Attempt, now: float) -> PastJob | JobRun:
    if not live.run.stopping:
        # In two steps: a runner that comes back now either reads this before the job goes on, or is heard in time.
        return live.with_run(stopping=True)
    lost = (*live.run.lost, attempt)
    if len(lost) >= MAX_LOSSES and live.called_off is None:
        reason = f"its runner fell silent {len(lost)} times, last {attempt.runner}; check those boxes"
        return _past(live, "failed", reason, now)
    return _requeued(live._replace(run=live.with_run(lost=lost)), now)


def _requeued(live: ActiveJob, now: float) -> PastJob | JobRun:
    run = live.run
    if live.called_off is not None:
        return _past(live, "cancelled", live.called_off, now)
    if (times := run.attempts - run.preemptions) >= MAX_INTERRUPTIONS:
        reason = f"restarts and outages interrupted it {times} times; check whether it takes its box down"
        return _past(live, "failed", reason, now)
    return JobRun(name=run.name, attempts=run.attempts, preemptions=run.preemptions, lost=run.lost)


def _finished(live: ActiveJob, report: JobReport, now: float) -> PastJob:
    if report.exit_code == 0:
        past = _past(live, "succeeded", None, now)
    else:
        how = "it could not be started" if report.exit_code is None else f"it exited with code {report.exit_code}"
        past = _past(live, "failed", report.reason or f"{how}; see `dualplane job logs {live.job.name}`", now)
    changes: dict[str, object] = {"exit_code": report.exit_code}
    if past.attempt and report.started_at and report.ended_at:
        # The container's own times leave out the pull of its image, and any outage of ours.
        attempt = past.attempt.model_copy(update={"started_at": report.started_at})
        changes |= {"attempt": attempt, "ended_at": report.ended_at}
    return past.model_copy(update=changes)


def _past(live: ActiveJob, state: FinalState, reason: str | None, now: float) -> PastJob:
    job = live.job
    if isinstance(job.work, ContainerWork):
        job = job.model_copy(update={"work": job.work.model_copy(update={"env": {}}), "sealed": None})
    return PastJob(
        name=job.name,
        job=job,
        state=state,
        reason=reason or None,
        attempt=live.run.attempt,
        preemptions=live.run.preemptions,
        ended_at=now,
    )
