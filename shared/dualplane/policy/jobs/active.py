"""The jobs that have not ended, as their records describe them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.jobs.queue import QueuedJob
from dualplane.schemas.api.jobs import ContainerWork
from dualplane.schemas.control.jobs import JobReport
from dualplane.schemas.names import DEFAULT_TENANT
from dualplane.schemas.records.cluster import TenantRecord
from dualplane.schemas.records.jobs import Attempt, JobRecord, JobRun, PastJob

RUNNER = "runner"
MILLI = 1000


Reports = dict[tuple[str, str, int], JobReport]
"""By runner, job and attempt."""


class ActiveJob(NamedTuple):
    """A job that waits or runs, with the state of its run."""

    job: JobRecord
    run: JobRun
    cancel_reason: str | None
    """Why it is no longer wanted. Empty if a user cancelled it, and None while it is wanted."""

    def with_run(self, **changes: object) -> JobRun:
        return self.run.model_copy(update=changes)

    def report(self, reports: Reports) -> JobReport | None:
        return self.report_of(self.run.attempt, reports) if self.run.attempt else None

    def report_of(self, attempt: Attempt, reports: Reports) -> JobReport | None:
        return reports.get((attempt.runner, self.job.name, attempt.number)) if attempt.runner else None


def active_jobs(records: Records) -> Iterator[ActiveJob]:
    """One that is in the history has ended, even if a crash has left its records behind."""
    runs, history = records.of(JobRun), records.of(PastJob)
    for name, job in records.of(JobRecord).items():
        if name not in history:
            yield ActiveJob(job, runs.get(name) or JobRun(name=name), why_cancelled(job, records))


def why_cancelled(job: JobRecord, records: Records) -> str | None:
    if job.tenant != DEFAULT_TENANT and records.was_deleted(TenantRecord, job.tenant):
        return f"its tenant {job.tenant} was removed"
    return "" if job.cancelled else None


def job_reports(membership: Membership) -> Reports:
    return {
        (runner.name, report.job, report.attempt): report
        for runner in membership.alive(RUNNER)
        for report in runner.heartbeat.jobs
    }


@dataclass(frozen=True)
class ContainerJob:
    """An active container job, with what it needs and how long it should take."""

    active: ActiveJob
    work: ContainerWork
    queued: QueuedJob


def is_image_allowed(image: str, patterns: Iterable[str]) -> bool:
    """A pattern is an image as users must write it, or the start of one and then `*`."""
    is_plain = ".." not in image.split("/")
    return is_plain and any(image.startswith(each[:-1]) if each.endswith("*") else image == each for each in patterns)
