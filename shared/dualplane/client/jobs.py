"""Batch jobs, as `cluster.jobs`."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, TypeVar
from urllib.parse import quote

from dualplane.client.gateway import MODEL_TIMEOUT_S, GatewayClient
from dualplane.runtime.service.timing import backoff, now_s
from dualplane.schemas.api import jobs
from dualplane.schemas.api.jobs import ContainerWork, Job, JobRequest, UploadedVideo, VideoWork
from dualplane.schemas.errors import InvalidInput, NotFound, TooLarge, Unavailable, validated
from dualplane.schemas.limits import MAX_VIDEO_BYTES, MIB

Answer = TypeVar("Answer")

_POLL_S = 0.25
_OUTAGE_LIMIT_S = 60.0
_NO_FILE_YET = "0" * 32


class Jobs:
    """Submits and follows batch jobs, as `cluster.jobs`. Each `job` argument is the `id` of a `Job`."""

    def __init__(self, gateway: GatewayClient) -> None:
        self._gateway = gateway

    async def submit_video(
        self,
        path: Path | str,
        *,
        model: str,
        fps: float | None = None,
        track: bool = False,
        tenant: str | None = None,
        name: str | None = None,
        user: str | None = None,
        priority: int = 0,
    ) -> Job:
        """Uploads a video, to be run through `model`. The job's log then has each frame's result, one a line."""
        work = validated(VideoWork, file=_NO_FILE_YET, model=model, fps=fps, track=track)
        request = validated(JobRequest, work=work, tenant=tenant, name=name, user=user, priority=priority)
        work = work.model_copy(update={"file": await self._upload(Path(path), tenant)})
        return await self._submit(request.model_copy(update={"work": work}))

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

    async def _upload(self, path: Path, tenant: str | None) -> str:
        with await asyncio.to_thread(_open_video, path) as file:
            size_bytes = os.fstat(file.fileno()).st_size
            if not size_bytes:
                raise InvalidInput(f"{path} is empty, or is not a plain file; give a video file")
            if size_bytes > MAX_VIDEO_BYTES:
                raise TooLarge(f"a video may have {MAX_VIDEO_BYTES // 1024 // MIB} GiB at most; split it")
            query = {"tenant": tenant} if tenant else None
            body = _chunks(file, size_bytes)
            answer = await self._gateway.call("POST", "job-videos", body, query=query, size_bytes=size_bytes)
        return UploadedVideo.model_validate_json(answer).file


def _route(job: str) -> str:
    if not job.isalnum():
        raise NotFound(f"there is no job {job[:40]!r}; see `dualplane job list`")
    return f"jobs/{quote(job)}"


def _open_video(path: Path) -> BinaryIO:
    try:
        return path.open("rb")
    except OSError as error:
        raise InvalidInput(f"cannot read {path} ({error.strerror}); give a video file") from None


async def _chunks(file: BinaryIO, size_bytes: int) -> AsyncIterator[bytes]:
    """No more than it had at first, since a recording may still grow."""
    while size_bytes:
        if not (chunk := await asyncio.to_thread(file.read, min(MIB, size_bytes))):
            raise InvalidInput("the video shrank while it was being sent; submit it again")
        size_bytes -= len(chunk)
        yield chunk


async def _with_retries(ask: Callable[[], Awaitable[Answer]]) -> Answer:
    """A job outlasts a restart of the gateway, and so should whoever waits for it."""
    give_up_s, pauses = now_s() + _OUTAGE_LIMIT_S, backoff()
    while now_s() < give_up_s:
        with contextlib.suppress(Unavailable):
            return await ask()
        await asyncio.sleep(next(pauses))
    return await ask()
