"""A job as users see it, from its records. Pure."""

from typing import Any

from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.schemas.api.jobs import Duration, Job, VideoWork
from dualplane.schemas.names import job_of, job_stream, tenant_of
from dualplane.schemas.records.jobs import Attempt, JobForecast, JobProgress, JobRecord, JobRun, PastJob

_MAX_RUNNING_PROGRESS = 0.99


def live_view(job: JobRecord, records: Records, membership: Membership, now: float) -> Job:
    run = records.of(JobRun).get(job.name) or JobRun(name=job.name)
    attempt, duration = run.attempt, _duration(job, run, records)
    progress, predicted_end, reason = None, run.predicted_end, run.reason
    done = records.of(JobProgress).get(job.name) or JobProgress(name=job.name)
    if attempt and isinstance(job.work, VideoWork):
        progress = min(done.frames_done / done.frames_expected, _MAX_RUNNING_PROGRESS) if done.frames_expected else None
        predicted_end = attempt.started_at + (now - attempt.started_at) / progress if progress else predicted_end
        reason = done.reason or _stream_reason(job, records, membership) or _streams_ahead(job, records, membership)
    elif attempt and predicted_end:
        progress = min(
            max(now - attempt.started_at, 0.0) / max(predicted_end - attempt.started_at, 1e-9), _MAX_RUNNING_PROGRESS
        )
    if not attempt and not membership.alive("scheduler"):
        reason = "no scheduler is running; start one"
    return _view(
        job,
        attempt,
        state="running" if attempt else "waiting",
        reason="it is being cancelled" if job.cancelled else reason,
        progress=progress,
        preemptions=run.preemptions,
        predicted_start=None if attempt else run.predicted_start,
        predicted_end=predicted_end,
        predicted_duration=duration,
        counts=done.counts,
    )


def past_view(past: PastJob) -> Job:
    return _view(
        past.job,
        past.attempt,
        state=past.state,
        reason=past.reason,
        progress=1.0 if past.state == "succeeded" else None,
        preemptions=past.preemptions,
        exit_code=past.exit_code,
        ended_at=past.ended_at,
        counts=past.counts,
    )


def _view(job: JobRecord, attempt: Attempt | None, **fields: Any) -> Job:
    return Job(
        id=job.name,
        tenant=job.tenant,
        name=job.label,
        user=job.user,
        type=job.work.type,
        runs=job.work.model if isinstance(job.work, VideoWork) else job.work.image,
        submitted_at=job.submitted_at,
        notes=job.notes,
        runner=attempt.runner if attempt else None,
        device=attempt.device if attempt and attempt.runner else None,
        started_at=attempt.started_at if attempt else None,
        **fields,
    )


def _duration(job: JobRecord, run: JobRun, records: Records) -> Duration | None:
    """The forecast for its device, or while it waits, for the quickest device."""
    forecast = records.of(JobForecast).get(job.name)
    durations = forecast.durations if forecast else {}
    if run.attempt:
        return durations.get(run.attempt.device)
    return min(durations.values(), key=lambda each: each.median_s, default=None)


def _stream_reason(job: JobRecord, records: Records, membership: Membership) -> str | None:
    stream = job_stream(job.tenant, job.name)
    assignment = records.assignment(stream)
    if not membership.alive("ingest"):
        return "no ingest service is running to read its video; start one"
    ingest = membership.find("ingest", assignment.ingest)
    report = ingest.streams.get(stream) if ingest else None
    return assignment.reason or (report.reason if report else None)


def _streams_ahead(job: JobRecord, records: Records, membership: Membership) -> str | None:
    """While its frames wait, and streams of its own tenant use what it could have had."""
    stream = job_stream(job.tenant, job.name)
    worker = membership.find("worker", records.assignment(stream).worker)
    if not (worker and (report := worker.streams.get(stream)) and report.held):
        return None
    for each in membership.alive("worker") if report.at_limit else [worker]:
        if any(tenant_of(name) == job.tenant and not job_of(name) and own.fps for name, own in each.streams.items()):
            where = "under its ceiling or max_bandwidth" if report.at_limit else "on the worker"
            return f"it waits for the streams of tenant {job.tenant}, which go first {where}, and gets what they leave"
    return None
