"""Batch jobs."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Depends, Header, Path, Query, Request
from fastapi.responses import FileResponse, Response

from dualplane.gateway.auth.access import FILES, Caller
from dualplane.gateway.http.dependencies import BINARY, TheCaller, provide
from dualplane.gateway.jobs.files import JobFiles
from dualplane.gateway.jobs.service import JobService
from dualplane.gateway.jobs.videos import video_report
from dualplane.gateway.status.tenant_view import job_for_tenant
from dualplane.runtime.control.store import Store
from dualplane.schemas.api.jobs import (
    Grouping,
    Job,
    JobList,
    JobRequest,
    UnusedVideos,
    UploadedVideo,
    UploadId,
    VideoReport,
)
from dualplane.schemas.control.jobs import FileFailure, LogSize, VideoStart
from dualplane.schemas.errors import Forbidden, InvalidInput, NotFound
from dualplane.schemas.names import PlainName

Jobs = Annotated[JobService, provide(JobService)]
Files = Annotated[JobFiles, provide(JobFiles)]
TheStore = Annotated[Store, provide(Store)]
Offset = Annotated[int, Query(ge=0)]


async def _require_service(caller: TheCaller) -> None:
    if caller.role != FILES:
        raise Forbidden("only the cluster's services may do this; check their DUALPLANE_FILES_TOKEN")


router = APIRouter(tags=["jobs"])
for_services = APIRouter(include_in_schema=False, dependencies=[Depends(_require_service)])


@router.post("/job-videos", openapi_extra={"requestBody": BINARY})
async def upload_video(
    request: Request,
    jobs: Jobs,
    caller: TheCaller,
    tenant: PlainName | None = None,
    content_length: Annotated[int, Header(include_in_schema=False)] = 0,
) -> UploadedVideo:
    """It is kept until its jobs have ended, or if it gets none, for an hour after the tenant's last upload."""
    if not content_length or request.headers.get("content-type", "").startswith("multipart/"):
        raise InvalidInput("send the video as the whole body, with its length; with curl, use -X POST -T FILE")
    return UploadedVideo(file=await jobs.receive_video(caller, tenant, content_length, request.stream()))


@router.post("/job-videos/discard", status_code=204)
async def discard_videos(body: UnusedVideos, jobs: Jobs, caller: TheCaller, tenant: PlainName | None = None) -> None:
    """Gives back the room of uploads that will get no job."""
    await jobs.discard_videos(caller, tenant, body.files)


@router.post("/jobs/check", status_code=204)
async def check_job(request: JobRequest, jobs: Jobs, caller: TheCaller, size_bytes: Offset = 0) -> None:
    """Refuses before a long upload of `size_bytes` what would be refused after it. The files need not exist."""
    await jobs.check(request, caller, size_bytes)


@router.post("/jobs")
async def submit_job(request: JobRequest, jobs: Jobs, caller: TheCaller) -> Job:
    return _shown(await jobs.submit(request, caller), caller)


@router.get("/jobs")
async def list_jobs(jobs: Jobs, caller: TheCaller, ended: Annotated[int, Query(ge=0, le=10_000)] = 20) -> JobList:
    """All that have not ended, and the last `ended` that have. A tenant's token sees only that tenant's."""
    return JobList(jobs=[_shown(job, caller) for job in jobs.list(caller, ended)])


@router.get("/jobs/{job}")
async def find_job(job: str, jobs: Jobs, caller: TheCaller) -> Job:
    return _shown(await jobs.find(job, caller), caller)


@router.delete("/jobs/{job}")
async def cancel_job(job: str, jobs: Jobs, caller: TheCaller) -> Job:
    """It becomes `cancelled` once it has stopped."""
    return _shown(await jobs.cancel(job, caller), caller)


@router.get("/jobs/{job}/report")
async def report_job(job: str, jobs: Jobs, files: Files, caller: TheCaller, by: Grouping | None = None) -> VideoReport:
    """A video job's files and its counts so far, in all or by hour, day, file or label."""
    return await asyncio.to_thread(video_report, files, (await jobs.find(job, caller)).id, by)


@router.get("/jobs/{job}/log", response_class=Response, responses={200: BINARY})
async def read_job_log(job: str, jobs: Jobs, files: Files, caller: TheCaller, offset: Offset = 0) -> Response:
    """Up to 1 MiB from `offset`, and nothing at the end: a container's output, or a video's results as JSON Lines."""
    found = await jobs.find(job, caller)
    piece = await asyncio.to_thread(files.read_log, found.id, offset)
    return Response(piece, media_type="application/octet-stream", headers={"X-Content-Type-Options": "nosniff"})


@for_services.put("/jobs/{job}/log/{attempt}")
async def append_job_log(
    job: Annotated[str, Path(pattern=r"^[0-9a-f]{12}$")],
    attempt: Annotated[int, Path(ge=1, lt=10**6)],
    offset: Offset,
    request: Request,
    files: Files,
    succeeded: bool = False,
) -> LogSize:
    size = files.append_log(job, attempt, offset, await request.body(), succeeded=succeeded)
    await asyncio.to_thread(files.sync_log, job)  # The runner may now remove the only other copy.
    return LogSize(size=size)


@for_services.get("/control-plane", status_code=204)
async def check_control_plane(store: TheStore) -> None:
    """Tells a runner that cannot reach NATS whether the rest of the cluster can."""
    await store.refresh()


@for_services.get("/jobs/{job}/start")
async def video_start(job: str, jobs: Jobs, replay: bool = False) -> VideoStart:
    return await jobs.video_start(job, replay=replay)


@for_services.get("/jobs/{job}/videos/{file}")
async def download_video(job: str, file: UploadId, jobs: Jobs, files: Files) -> FileResponse:
    if not (video := files.video(jobs.video_job(job).tenant, file)).exists():
        raise NotFound("this gateway does not have the job's video; cancel the job, and submit it again")
    return FileResponse(video, media_type="application/octet-stream")


@for_services.put("/jobs/{job}/failures/{file}", status_code=204)
async def note_failure(job: str, file: Annotated[int, Path(ge=0)], body: FileFailure, jobs: Jobs, files: Files) -> None:
    await asyncio.to_thread(files.save_failure, jobs.video_job(job).name, file, body.reason)


def _shown(job: Job, caller: Caller) -> Job:
    return job if caller.tenant is None else job_for_tenant(job)
