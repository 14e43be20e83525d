"""What the store says about the attempts that a runner holds."""

from dualplane.policy.cluster.records import Records
from dualplane.policy.jobs.images import is_allowed
from dualplane.schemas.control.jobs import AttemptsChecked, CheckAttempts, HeldAttempt
from dualplane.schemas.records.jobs import ImageRecord, JobRun, PastJob


def check_attempts(asked: CheckAttempts, records: Records) -> AttemptsChecked:
    images = sorted({attempt.image for attempt in asked.attempts})
    return AttemptsChecked(
        ticket=asked.ticket,
        superseded=[attempt for attempt in asked.attempts if _is_superseded(attempt, records)],
        forbidden_images=[image for image in images if not is_allowed(image, records.of(ImageRecord))],
    )


def _is_superseded(attempt: HeldAttempt, records: Records) -> bool:
    """A restarted runner has forgotten what it removed, but the store knows which attempts are over."""
    run = records.of(JobRun).get(attempt.job)
    if run is None:
        return attempt.job in records.of(PastJob)
    is_current = run.attempt is not None and run.attempt.number == attempt.number and not run.stopping
    return not is_current and run.attempts >= attempt.number
