"""Problems, jobs and subscriptions, as several commands print them."""

from collections.abc import Iterable, Iterator, Sequence

from dualplane.cli.terminal import Report, moment, span, table
from dualplane.schemas.api.jobs import Job
from dualplane.schemas.api.status import Problem, SubscriptionStatus

_STREAMS_SHOWN = 5


def describe_problem(problem: Problem) -> Iterator[str]:
    yield f"{problem.subject}: {problem.message}"
    if problem.streams and problem.subject != f"stream {problem.streams[0]}":
        more = len(problem.streams) - _STREAMS_SHOWN
        yield f"  {', '.join(problem.streams[:_STREAMS_SHOWN])}" + (f" and {more} more" if more > 0 else "")
    if problem.since is not None:
        yield f"  since: {moment(problem.since)}"
    yield f"  fix: {problem.fix}"


def jobs_table(jobs: Sequence[Job], now: float) -> Report:
    rows = [
        (
            job.id,
            job.tenant,
            job.name,
            job.runs,
            job.state,
            None if job.progress is None else f"{job.progress:.0%}",
            _when(job.started_at, job.predicted_start, now),
            _when(job.ended_at, job.predicted_end, now),
            job.reason,
        )
        for job in jobs
    ]
    return table(("JOB", "TENANT", "NAME", "RUNS", "STATE", "DONE", "START", "END", "WHY"), rows)


def summary(job: Job) -> str:
    verb = {"succeeded": "succeeded", "failed": "failed", "cancelled": "was cancelled"}.get(job.state)
    taken = f" after {span(job.ended_at - job.started_at)}" if job.ended_at and job.started_at else ""
    return f"{job.id} {verb or f'is {job.state}'}{taken}" + (f": {job.reason}" if job.reason else "")


def _when(at: float | None, predicted: float | None, now: float) -> str | None:
    if at is not None:
        return f"{span(now - at)} ago"
    return None if predicted is None else f"in about {span(predicted - now)}" if predicted > now else "soon"


def subscriptions_table(subscriptions: Iterable[SubscriptionStatus]) -> Report:
    rows = [(s.name, s.pattern, s.queue, s.backlog, _fill(s), _reader(s), s.owner or "none") for s in subscriptions]
    return table(("SUBSCRIPTION", "PATTERN", "QUEUE", "BACKLOG", "FULL", "READER", "OWNER"), rows)


def _fill(subscription: SubscriptionStatus) -> str | None:
    return None if subscription.fill is None else f"{int(100 * subscription.fill)}%"


def _reader(subscription: SubscriptionStatus) -> str | None:
    if subscription.has_reader is None:
        return None
    return (subscription.reader_host or "connected") if subscription.has_reader else "none"
