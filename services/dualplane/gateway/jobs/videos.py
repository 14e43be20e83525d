"""Makes the plan of a video job from its uploads, and its report from its log."""

import asyncio
import contextlib
from collections import defaultdict

from dualplane.gateway.jobs.files import JobFiles
from dualplane.media.files.headers import HeaderReader
from dualplane.policy.videos.segments import Upload, plan_segments
from dualplane.policy.videos.settings import check_times_are_known
from dualplane.runtime.service.timing import wall_s
from dualplane.schemas.api.jobs import FileReport, Grouping, VideoFile, VideoReport, VideoRequest, VideoWork
from dualplane.schemas.control.jobs import VideoPlan
from dualplane.schemas.errors import InvalidInput, NotFound
from dualplane.schemas.local_times import date_and_time, time_zone, unix_time
from dualplane.schemas.records.jobs import JobRecord
from dualplane.schemas.site.spec import StreamSpec

_NOT_UPLOADED = "the file is empty, or could not be opened; copy it again, and check its permissions"


class VideoPlanner:
    """Reads the headers of uploaded videos."""

    def __init__(self, files: JobFiles) -> None:
        self._files = files
        self._reading = defaultdict[str, asyncio.Lock](asyncio.Lock)
        """By tenant, so that each has one reading process at most, and its slow files hold up no other tenant."""

    async def plan(self, tenant: str, request: VideoRequest, settings: StreamSpec) -> VideoPlan:
        zone = time_zone(request.timezone)
        start = unix_time(date_and_time(request.start), zone) if request.start else None
        async with self._reading[tenant], contextlib.aclosing(HeaderReader()) as reader:
            uploads = [await self._read(reader, tenant, video) for video in request.videos]
        segments = await asyncio.to_thread(plan_segments, uploads, start, zone, wall_s())
        check_times_are_known(settings, segments)
        return VideoPlan(
            segments=segments,
            timezone=request.timezone,
            lines=[*settings.lines],
            zones=[*settings.zones],
            cooldown_s=max((zone.cooldown or 0.0 for zone in settings.zones.values()), default=0.0),
        )

    async def stored_plan(self, job: JobRecord) -> VideoPlan | None:
        """None if it is lost, or the job's videos are."""
        assert isinstance(job.work, VideoWork)
        if not self._files.video(job.tenant, job.work.file).exists():
            return None
        if (plan := await asyncio.to_thread(self._files.plan, job.name)) or job.settings:
            return plan
        # An earlier release stored it. It may be under way, so it keeps the clock that it had.
        plan = await self.plan(job.tenant, VideoRequest(file=job.work.file, model=job.work.model), job.video_settings)
        timeless = plan.segments[0].model_copy(update={"starts_at": None, "time_from": None})
        await asyncio.to_thread(self._files.save_plan, job.name, plan := VideoPlan(segments=[timeless]))
        return plan

    async def _read(self, reader: HeaderReader, tenant: str, video: VideoFile) -> Upload:
        if video.file is None:
            return Upload(None, video.name, None, _NOT_UPLOADED)
        try:
            return Upload(video.file, video.name, await reader.describe(self._files.video(tenant, video.file)))
        except InvalidInput as error:
            return Upload(video.file, video.name, None, str(error))
        except FileNotFoundError:
            raise NotFound(
                f"tenant {tenant} has no such video; send it to /v1/job-videos, and submit within an hour"
            ) from None


def video_report(files: JobFiles, job: str, by: Grouping | None) -> VideoReport:
    """Blocks."""
    if (plan := files.plan(job)) is None:
        raise NotFound(f"job {job} has no report; only a video job has one, for as long as its log is kept")
    tally, failures = files.tally(job, plan), files.failures(job, plan)
    frames = dict(enumerate(tally.frames))
    reports = [
        FileReport(**each.model_dump() | {"frames": frames.get(number, 0), "failure": failures.get(number)})
        for number, each in enumerate(plan.segments)
    ]
    return VideoReport(timezone=plan.timezone, files=reports, counts=tally.grouped(by) if by else tally.totals())
