"""The stored jobs, as prediction sees them."""

import math

from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.jobs.facts import JobFacts
from dualplane.policy.tenancy.guarantees import CPU
from dualplane.schemas.api.jobs import ContainerWork
from dualplane.schemas.records.jobs import Attempt, JobForecast, JobRecord, JobRun, PastJob

_MOST_JOBS = 20_000


def successes(records: Records) -> list[PastJob]:
    """A job that failed or was cancelled does not say how long its work takes."""
    return [
        past
        for past in records.of(PastJob).values()
        if past.state == "succeeded" and past.attempt and isinstance(past.job.work, ContainerWork)
    ]


def history(records: Records) -> list[JobFacts]:
    """The newest container jobs that succeeded, run or wait, by submit time."""
    jobs = [facts_of(past.job, past.attempt, past.duration_s) for past in successes(records)]
    for job in _active(records):
        run = records.of(JobRun).get(job.name)
        jobs.append(facts_of(job, run.attempt if run and not run.stopping else None))
    return sorted(jobs, key=lambda job: (job.submit_s, job.id))[-_MOST_JOBS:]


def facts_of(job: JobRecord, attempt: Attempt | None = None, duration_s: float | None = None) -> JobFacts:
    assert isinstance(job.work, ContainerWork)
    return JobFacts(
        id=job.name,
        submit_s=job.submitted_at,
        duration_s=duration_s,
        user=job.user,
        tenant=job.tenant,
        image=job.work.image,
        gpus=job.work.gpus,
        cpus=job.work.cpus,
        device=attempt.device if attempt else "",
        wait_s=max(attempt.started_at - job.submitted_at, 0.0) if attempt else math.inf,
    )


def lacking_forecasts(records: Records, membership: Membership) -> list[tuple[JobRecord, list[str]]]:
    """The oldest first, each with the devices to predict for. A new kind of GPU calls for a new forecast."""
    gpus = {gpu.name for runner in membership.alive("runner") for gpu in runner.heartbeat.devices if gpu.id != CPU}
    lacking = []
    for job in _active(records):
        assert isinstance(job.work, ContainerWork)
        wanted, forecast = gpus if job.work.gpus else {CPU}, records.of(JobForecast).get(job.name)
        covered = set(forecast.durations) if forecast else set()
        if wanted - covered:
            lacking.append((job, sorted(wanted | covered)))
    return sorted(lacking, key=lambda pair: pair[0].submitted_at)


def _active(records: Records) -> list[JobRecord]:
    return [
        job
        for job in records.of(JobRecord).values()
        if isinstance(job.work, ContainerWork) and not job.cancelled and job.name not in records.of(PastJob)
    ]
