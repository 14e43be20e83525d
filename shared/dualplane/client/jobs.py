"""Batch jobs, as `cluster.jobs`."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

from dualplane.client.gateway import MODEL_TIMEOUT_S, GatewayClient
from dualplane.client.video_files import LocalVideo, find_videos, local_zone
from dualplane.runtime.service.timing import backoff, now_s
from dualplane.schemas.api import jobs
from dualplane.schemas.api.jobs import (
    ContainerWork,
    Grouping,
    Job,
    JobRequest,
    UnusedVideos,
    UploadedVideo,
    VideoFile,
    VideoReport,
    VideoRequest,
)
from dualplane.schemas.errors import DualplaneError, InvalidInput, NotFound, Unavailable, validated
from dualplane.schemas.limits import MIB
from dualplane.schemas.names import tenant_of

Answer = TypeVar("Answer")

_POLL_S = 0.25
_OUTAGE_LIMIT_S = 60.0
_DISCARD_TIMEOUT_S = 5.0
_NO_FILE_YET = "0" * 32


class Jobs:
    """Submits and follows batch jobs, as `cluster.jobs`. Each `job` argument is the `id` of a `Job`."""

    def __init__(self, gateway: GatewayClient) -> None:
        self._gateway = gateway

    async def submit_video(
        self,
        path: Path | str | Sequence[Path | str],
        *,
        model: str | None = None,
        like: str | None = None,
        fps: float | None = None,
        track: bool | None = None,
        start: datetime | str | None = None,
        timezone: str | None = None,
        tenant: str | None = None,
        name: str | None = None,
        user: str | None = None,
        priority: int = 0,
        on_progress: Callable[[int, int], object] | None = None,
    ) -> Job:
        """Uploads a video, a folder of them, or a list of either. The job's log then has each frame's result.

        They are run through `model`, or with the settings of the stream `like`. `start` is when the first was recorded,
        and `timezone` is that of the recorder's clock, by default this computer's. The job's `notes` say which times
        were used. `on_progress` is called with the bytes sent so far, and those to send in all.
        """
        paths = [Path(each) for each in ([path] if isinstance(path, str | os.PathLike) else path)]
        videos, left_out = await asyncio.to_thread(find_videos, paths)
        work = validated(
            VideoRequest,
            files=[VideoFile(file=_NO_FILE_YET, name=video.name) for video in videos],
            left_out=left_out,
            like=like,
            model=model,
            fps=fps,
            track=track,
            start=start.isoformat() if isinstance(start, datetime) else start,
            timezone=timezone or local_zone(),
        )
        tenant = tenant or (tenant_of(like) if like and "/" in like else None)
        request = validated(JobRequest, work=work, tenant=tenant, name=name, user=user, priority=priority)
        size = {"size_bytes": str(sum(video.size_bytes for video in videos))}
        await self._gateway.call("POST", "jobs/check", request, query=size, timeout_s=MODEL_TIMEOUT_S)
        async with self._uploaded(videos, tenant, on_progress) as files:
            return await self._submit(request.model_copy(update={"work": work.model_copy(update={"files": files})}))

    async def submit_container(
        self,
        image: str,
        command: Sequence[str] = (),
        *,
        env: Mapping[str, str] | None = None,
        gpus: int = 0,
        gpu_types: Sequence[str] = (),
        cpus: float = 1.0,
        memory: int | str = "1GiB",
        tenant: str | None = None,
        name: str | None = None,
        user: str | None = None,
        priority: int = 0,
    ) -> Job:
        """Queues `command` to run in `image`, which the site file must allow. A higher `priority` starts first."""
        needs = {"gpus": gpus, "gpu_types": gpu_types, "cpus": cpus, "memory": memory}
        work = validated(ContainerWork, image=image, command=command, env=env or {}, **needs)
        return await self._submit(
            validated(JobRequest, work=work, tenant=tenant, name=name, user=user, priority=priority)
        )

    async def get(self, job: str) -> Job:
        """The job's state and progress now."""
        return await self._gateway.ask(Job, "GET", _route(job))

    async def report(self, job: str, *, by: Grouping | None = None) -> VideoReport:
        """A video job's files, and its counts so far: in all, or by `hour`, `day`, `file` or `label`."""
        return await self._gateway.ask(VideoReport, "GET", f"{_route(job)}/report", query={"by": by} if by else None)

    async def list(self, *, ended: int = 20) -> list[Job]:
        """Every job that has not ended, and the last `ended` that have."""
        return (await self._gateway.ask(jobs.JobList, "GET", "jobs", query={"ended": str(ended)})).jobs

    async def cancel(self, job: str) -> Job:
        """Stops a job, or takes it out of the queue. Returns at once; the state is `cancelled` once it has stopped."""
        return await self._gateway.ask(Job, "DELETE", _route(job))

    async def watch(self, job: str) -> AsyncIterator[Job]:
        """Yields the job a few times a second, the last time when it has ended."""
        yield (found := await self.get(job))
        while not found.has_ended:
            await asyncio.sleep(_POLL_S)
            yield (found := await _with_retries(lambda: self.get(job)))

    async def wait(self, job: str, *, timeout_s: float | None = None) -> Job:
        """Returns the job once it has ended, in any state. A `TimeoutError` after `timeout_s` does not stop it."""
        async with asyncio.timeout(timeout_s):
            async for found in self.watch(job):
                last = found
        return last

    async def logs(self, job: str, *, follow: bool = False) -> AsyncIterator[bytes]:
        """Yields the job's output in pieces, which may end within a line. With `follow`, until the job has ended."""
        offset, found = 0, await self.get(job)

        async def read_more() -> bytes:
            return await self._gateway.call("GET", f"{_route(job)}/log", query={"offset": str(offset)})

        while True:
            while piece := await _with_retries(read_more):
                offset += len(piece)
                yield piece
            if found.has_ended or not follow:
                return
            await asyncio.sleep(_POLL_S)
            found = await _with_retries(lambda: self.get(job))

    async def _submit(self, request: JobRequest) -> Job:
        return await self._gateway.ask(Job, "POST", "jobs", request, timeout_s=MODEL_TIMEOUT_S)

    @contextlib.asynccontextmanager
    async def _uploaded(
        self, videos: Sequence[LocalVideo], tenant: str | None, on_progress: Callable[[int, int], object] | None
    ) -> AsyncIterator[tuple[VideoFile, ...]]:
        """If no job comes of them they are discarded, or they would take the room that another try needs."""
        query, files = {"tenant": tenant} if tenant else None, []
        sent_bytes, total_bytes = 0, sum(video.size_bytes for video in videos)

        async def body(video: LocalVideo) -> AsyncIterator[bytes]:
            nonlocal sent_bytes
            async for chunk in _chunks(video):
                yield chunk
                sent_bytes += len(chunk)
                if on_progress:
                    on_progress(sent_bytes, total_bytes)

        try:
            for video in videos:
                file = None
                # One that has gone meanwhile, as a recorder's oldest file does, is reported like an empty one.
                with contextlib.suppress(OSError):
                    if size := video.size_bytes:
                        answer = await self._gateway.call(
                            "POST", "job-videos", body(video), query=query, size_bytes=size
                        )
                        file = UploadedVideo.model_validate_json(answer).file
                files.append(VideoFile(file=file, name=video.name))
            yield tuple(files)
        except BaseException:
            unused = UnusedVideos(files=[each.file for each in files if each.file])
            with contextlib.suppress(DualplaneError):
                await self._gateway.call(
                    "POST", "job-videos/discard", unused, query=query, timeout_s=_DISCARD_TIMEOUT_S
                )
            raise


def _route(job: str) -> str:
    if not job.isalnum():
        raise NotFound(f"there is no job {job[:40]!r}; see `dualplane job list`")
    return f"jobs/{quote(job)}"


async def _chunks(video: LocalVideo) -> AsyncIterator[bytes]:
    """No more than it had at first, since a recording may still grow."""
    left_bytes = video.size_bytes
    with await asyncio.to_thread(video.path.open, "rb") as file:
        while left_bytes:
            if not (chunk := await asyncio.to_thread(file.read, min(MIB, left_bytes))):
                raise InvalidInput(f"{video.path} shrank while it was being sent; submit it again")
            left_bytes -= len(chunk)
            yield chunk


async def _with_retries(ask: Callable[[], Awaitable[Answer]]) -> Answer:
    """A job outlasts a restart of the gateway, and so should whoever waits for it."""
    give_up_s, pauses = now_s() + _OUTAGE_LIMIT_S, backoff()
    while now_s() < give_up_s:
        with contextlib.suppress(Unavailable):
            return await ask()
        await asyncio.sleep(next(pauses))
    return await ask()
