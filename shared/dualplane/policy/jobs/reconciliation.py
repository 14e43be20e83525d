"""What the scheduler tells each runner to start and remove, and which of a runner's attempts are over."""

from collections import defaultdict
from collections.abc import Iterator

from dualplane.policy.cluster.membership import Member, Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.jobs.active import RUNNER, is_image_allowed, job_reports, why_cancelled
from dualplane.schemas.api.jobs import ContainerWork
from dualplane.schemas.control.jobs import AttemptsChecked, CheckAttempts, JobAssignment, JobAssignmentUpdate, JobReport
from dualplane.schemas.records.jobs import ImageRecord, JobRecord, JobRun, PastJob

_STARTS_AT_ONCE = 8
"""Each may have a long command and many variables, and a message has a limit."""


def plan_job_updates(records: Records, membership: Membership) -> Iterator[tuple[str, JobAssignmentUpdate]]:
    """Closes the gap between the jobs' records and each runner's reports. Each update is with its runner's name."""
    reports, jobs = job_reports(membership), records.of(JobRecord)
    starts, removals = defaultdict[str, list[JobAssignment]](list), defaultdict[str, dict[str, int]](dict)
    for name, run in records.of(JobRun).items():
        attempt = run.attempt
        if not attempt or not attempt.runner or not (job := jobs.get(name)) or name in records.of(PastJob):
            continue
        if run.stopping:
            removals[attempt.runner][name] = attempt.number
        elif isinstance(job.work, ContainerWork) and (attempt.runner, name, attempt.number) not in reports:
            assignment = JobAssignment(job=name, tenant=job.tenant, attempt=attempt, work=job.work, sealed=job.sealed)
            starts[attempt.runner].append(assignment)
    for runner in membership.alive(RUNNER):
        remove = removals[runner.name]
        for report in orphans(runner, records):
            if _is_superseded(report, records):
                remove[report.job] = max(report.attempt, remove.get(report.job, 0))
        # Of two runners with one name, each would start it.
        start = [] if runner.has_name_clash else starts[runner.name][:_STARTS_AT_ONCE]
        if start or remove:
            keep = [job for job in remove if _ending_counts(job, remove[job], runner, records)]
            yield runner.name, JobAssignmentUpdate(start=start, remove=remove, keep_finished=keep)


def orphans(runner: Member, records: Records) -> Iterator[JobReport]:
    """Its containers that are no active job's present attempt."""
    for report in runner.heartbeat.jobs:
        run = records.of(JobRun).get(report.job)
        attempt = run.attempt if run and report.job not in records.of(PastJob) else None
        if attempt is None or (attempt.runner, attempt.number) != (runner.name, report.attempt):
            yield report


def _ending_counts(name: str, number: int, runner: Member, records: Records) -> bool:
    """Whether the planner would accept it, should that attempt turn out to have finished."""
    job, run = records.of(JobRecord).get(name), records.of(JobRun).get(name)
    if not job or not run or name in records.of(PastJob) or why_cancelled(job, records) is not None:
        return False
    if run.attempt and run.attempt.number == number:
        return True
    has_failed = any(each.job == name and each.has_finished and each.exit_code for each in runner.heartbeat.jobs)
    return not has_failed and any(attempt.number == number for attempt in run.lost)


def _is_superseded(report: JobReport, records: Records) -> bool:
    """Only what the records say counts, so neither a lost store nor a stale copy of it stops a job."""
    if report.job in records.of(PastJob) or records.was_deleted(JobRecord, report.job):
        return True
    if run := records.of(JobRun).get(report.job):
        return report.attempt <= run.attempts
    return report.state == "ended" and report.job not in records.of(JobRecord)


def check_attempts(asked: CheckAttempts, records: Records) -> AttemptsChecked:
    images = sorted({attempt.image for attempt in asked.attempts})
    return AttemptsChecked(
        ticket=asked.ticket,
        superseded=[attempt for attempt in asked.attempts if _is_over(attempt.job, attempt.number, records)],
        forbidden_images=[image for image in images if not is_image_allowed(image, records.of(ImageRecord))],
    )


def _is_over(job: str, number: int, records: Records) -> bool:
    """A restarted runner has forgotten what it removed, but the store knows which attempts are over."""
    if (run := records.of(JobRun).get(job)) is None:
        return job in records.of(PastJob)
    is_current = run.attempt is not None and run.attempt.number == number and not run.stopping
    return not is_current and run.attempts >= number
