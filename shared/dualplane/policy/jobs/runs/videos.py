"""Which video jobs run. Each is then a lossless stream, and shares the workers as any other of its tenant's does."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from dualplane.policy.cluster.records import Records
from dualplane.policy.jobs.runs.live import Live
from dualplane.schemas.records.jobs import Attempt, JobProgress, JobRun

VIDEOS_AT_ONCE = 2


def plan_videos(videos: Iterable[Live], records: Records, now: float) -> Iterator[JobRun]:
    """The run that each waiting one should have."""
    by_tenant = defaultdict[str, list[Live]](list)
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


def _predicted_end(live: Live, records: Records, now: float) -> float | None:
    progress, attempt = records.of(JobProgress).get(live.job.name), live.run.attempt
    if not (attempt and progress and progress.frames_done and progress.frames_expected):
        return None
    return max(attempt.started_at + (now - attempt.started_at) * progress.frames_expected / progress.frames_done, now)
