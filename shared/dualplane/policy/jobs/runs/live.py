"""A job that has not ended, from its records."""

from collections.abc import Iterator
from typing import NamedTuple

from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.schemas.control.jobs import JobReport
from dualplane.schemas.names import DEFAULT_TENANT
from dualplane.schemas.records.cluster import TenantRecord
from dualplane.schemas.records.jobs import Attempt, JobRecord, JobRun, PastJob

RUNNER = "runner"

Reports = dict[tuple[str, str, int], JobReport]
"""By runner, job and attempt."""


class Live(NamedTuple):
    job: JobRecord
    run: JobRun
    called_off: str | None
    """Why it is no longer wanted. Empty if a user cancelled it, and None while it is wanted."""

    def with_run(self, **changes: object) -> JobRun:
        return self.run.model_copy(update=changes)

    def report(self, reports: Reports) -> JobReport | None:
        return self.report_of(self.run.attempt, reports) if self.run.attempt else None

    def report_of(self, attempt: Attempt, reports: Reports) -> JobReport | None:
        return reports.get((attempt.runner, self.job.name, attempt.number)) if attempt.runner else None


def live_jobs(records: Records) -> Iterator[Live]:
    """One that is in the history has ended, even if a crash has left its records behind."""
    runs, history = records.of(JobRun), records.of(PastJob)
    for name, job in records.of(JobRecord).items():
        if name not in history:
            yield Live(job, runs.get(name) or JobRun(name=name), why_called_off(job, records))


def why_called_off(job: JobRecord, records: Records) -> str | None:
    if job.tenant != DEFAULT_TENANT and records.was_deleted(TenantRecord, job.tenant):
        return f"its tenant {job.tenant} was removed"
    return "" if job.cancelled else None


def job_reports(membership: Membership) -> Reports:
    return {
        (runner.name, report.job, report.attempt): report
        for runner in membership.alive(RUNNER)
        for report in runner.heartbeat.jobs
    }
