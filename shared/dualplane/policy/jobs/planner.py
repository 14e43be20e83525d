"""What to write about jobs, in two steps. Each write stands alone, so a crash between any two does no harm."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from dualplane.policy.cluster.membership import GRACE_S, Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.jobs.active import RUNNER, ActiveJob, active_jobs
from dualplane.policy.jobs.completion import end_attempts
from dualplane.policy.jobs.placement import plan_containers
from dualplane.schemas.api.jobs import VideoWork
from dualplane.schemas.control.jobs import LEASE_S
from dualplane.schemas.records.cluster import Assignment
from dualplane.schemas.records.jobs import Attempt, JobProgress, JobRecord, JobRun, PastJob

VIDEOS_AT_ONCE = 2


def _plan_videos(videos: Iterable[ActiveJob], records: Records, now: float) -> Iterator[JobRun]:
    """The run that each waiting one should have."""
    by_tenant = defaultdict[str, list[ActiveJob]](list)
    for live in videos:
        by_tenant[live.job.tenant].append(live)
    for tenant, own in by_tenant.items():
        running = [live for live in own if live.run.attempt]
        waiting = [live for live in own if not live.run.attempt and live.called_off is None]
        waiting.sort(key=lambda live: (-live.job.priority, live.job.submitted_at, live.job.name))
        free = max(VIDEOS_AT_ONCE - len(running), 0)
        for live in waiting[:free]:
            number = live.run.attempts + 1
            yield JobRun(name=live.job.name, attempt=Attempt(number=number, started_at=now), attempts=number)
        # A video's length is unknown until it runs, so only those next in line can be told a time.
        ends = iter(sorted(end for live in running if (end := _predicted_end(live, records, now)) is not None))
        reason = f"tenant {tenant} runs {VIDEOS_AT_ONCE} videos at a time"
        for live in waiting[free:]:
            yield live.with_run(reason=reason, predicted_start=next(ends, None))


def _predicted_end(live: ActiveJob, records: Records, now: float) -> float | None:
    progress, attempt = records.of(JobProgress).get(live.job.name), live.run.attempt
    if not (attempt and progress and progress.frames_done and progress.frames_expected):
        return None
    return max(attempt.started_at + (now - attempt.started_at) * progress.frames_expected / progress.frames_done, now)


PATIENCE_S = LEASE_S + 25.0
"""By then a silent runner's jobs are paused or dead. The margin is for a NATS server that is cut off from its
cluster, and goes on answering for up to 20 s."""
WRITES_AT_ONCE = 64
"""Streams wait while the scheduler writes."""

_LONGEST_PAUSE_S = 5.0
_PERIOD_PER_RECORD_S = 0.001
_SMALL_CHANGE_S = 10.0
_SMALL_CHANGE = 0.1
"""Of the time from now."""


@dataclass
class JobPlanner:
    """Remembers only since when it has waited, so a restart merely makes it wait again."""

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
        return list(islice(end_attempts(records, membership, lost, now), WRITES_AT_ONCE))

    def plan(self, records: Records, membership: Membership, now_s: float, now: float) -> list[JobRun]:
        """Less often on a large site, where it takes long."""
        size = len(records.of(JobRecord)) + len(records.of(Assignment))
        if not records.of(JobRecord) or now_s - self._planned_s < _PERIOD_PER_RECORD_S * size:
            return []
        self._planned_s = now_s
        jobs = list(active_jobs(records))
        videos = [live for live in jobs if isinstance(live.job.work, VideoWork)]
        runs = list(_plan_videos(videos, records, now))
        if len(videos) < len(jobs) and not _awaits_runners(jobs, membership):
            runs += plan_containers(jobs, records, membership, now)
        before = {live.job.name: live.run for live in jobs}
        decisions = [run for run in runs if _is_decision(before[run.name], run)]
        news = [run for run in runs if not _is_decision(before[run.name], run) and _is_news(before[run.name], run, now)]
        news.sort(key=lambda run: records.revision(JobRun, run.name) or 0)  # The stalest first.
        return decisions + news[:WRITES_AT_ONCE]


def _awaits_runners(jobs: list[ActiveJob], membership: Membership) -> bool:
    """After a start or an outage, one that has not been heard yet is not known to be silent."""
    if membership.listened_s > GRACE_S:
        return False
    heard = {runner.name for runner in membership.alive(RUNNER)}
    return any(live.run.attempt and live.run.attempt.runner not in (None, *heard) for live in jobs)


def _silence_s(runner: str, membership: Membership, now_s: float) -> float:
    member = membership.find(RUNNER, runner)
    return now_s - member.heard_s if member else math.inf


def _is_decision(old: JobRun, new: JobRun) -> bool:
    return (old.attempts, old.stopping) != (new.attempts, new.stopping)


def _is_news(old: JobRun, new: JobRun, now: float) -> bool:
    def has_moved(before: float | None, after: float | None) -> bool:
        if before is None or after is None:
            return before != after
        return abs(after - before) > max(_SMALL_CHANGE_S, _SMALL_CHANGE * (after - now))

    return (
        (old.attempt, old.reason) != (new.attempt, new.reason)
        or has_moved(old.predicted_start, new.predicted_start)
        or has_moved(old.predicted_end, new.predicted_end)
    )
