"""Publishes a job's video, which is read from the gateway in chunks so that the ingest service needs no disk."""

import asyncio
import io
import ssl
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

import httpx

from dualplane.ingest.publisher import SourcePublisher
from dualplane.media.frames.sizing import FrameSizing
from dualplane.policy.streams.bookmarks import run_id
from dualplane.runtime.delivery.producer import Producer
from dualplane.schemas.control.jobs import VideoFrameMeta, VideoStart
from dualplane.schemas.errors import InvalidInput, Unavailable
from dualplane.schemas.limits import MIB
from dualplane.schemas.wire.frames import Origin, SendPosition

_CHUNK_BYTES = 2 * MIB
_STALL_TIMEOUT_S = 30.0


class FileServer(NamedTuple):
    """How to reach the gateway's files."""

    url: str | None = None
    token: str | None = None
    tls: ssl.SSLContext | None = None


class JobFrame(NamedTuple):
    """One frame of a job's video, or the mark of its end."""

    image: bytes
    meta: VideoFrameMeta
    captured_at: float
    """By the video's own clock, or the tracker would take a crash for time in which the objects moved on."""
    size: tuple[int, int] | None = None
    """The video's own."""


@dataclass(repr=False)
class JobPublisher(SourcePublisher):
    """Publishes a job's video, from the first frame that has no result yet."""

    _server: FileServer
    _job: str

    async def _publish(self, producer: Producer) -> None:
        await producer.take_lease()
        self._state, self._reason = "running", None
        reader = ThreadPoolExecutor(1, thread_name_prefix="job")
        frames = read_job_video(self._server, self._job, self._sizing)
        try:
            while frame := await asyncio.get_running_loop().run_in_executor(reader, next, frames, None):
                image, meta, captured_at, size = frame
                if not producer.run:
                    # A frame sent again is a repeat. A new source asks for lost results again, so it is a new run.
                    run = run_id(self.stream, self.assignment.spec.source)
                    producer.resume(SendPosition(run=run, next_seq=meta.frame))
                    producer.begin_leg()
                origin = Origin(status="still", last=True) if meta.is_end else Origin(size=size)
                await self._send(producer, image, origin, meta.model_dump(exclude_defaults=True), captured_at)
        finally:
            reader.submit(frames.close)  # In the same thread, after any read that is still under way.
            reader.shutdown(wait=False)


def read_job_video(server: FileServer, job: str, sizing: FrameSizing) -> Generator[JobFrame, None, None]:
    """The frames that have no result yet, and then the end. Blocks. Raises `Unavailable` rather than end early."""
    from dualplane.media.files.video import count_video, read_pictures

    if not (server.url and server.token):
        raise Unavailable(
            "the ingest service cannot fetch videos; set its DUALPLANE_FILES_URL and DUALPLANE_FILES_TOKEN"
        )
    with httpx.Client(
        base_url=f"{server.url.rstrip('/')}/v1/jobs/{job}/",
        headers={"Authorization": f"Bearer {server.token}"},
        timeout=_STALL_TIMEOUT_S,
        verify=server.tls or _default_tls_context(),
        trust_env=False,
    ) as http:
        start = VideoStart.model_validate_json(_get(http, "cue", {}))
        video, frame, offset_s, failure = _RemoteFile(http, start.size_bytes), start.skip, 0.0, None
        try:
            expected = count_video(video, start.fps)
            video.seek(0)
            with closing(read_pictures(video, start.fps, start.skip)) as frames:
                for picture, offset_s in frames:
                    video.check()
                    meta = VideoFrameMeta(frame=frame, offset_s=round(offset_s, 3), expected=expected)
                    image = picture.jpeg_for(sizing)
                    yield JobFrame(image, meta, start.starts_at + offset_s, picture.size)
                    frame += 1
        except InvalidInput as error:
            failure = str(error)
        except (ValueError, MemoryError) as error:  # An upload must not end the service that reads the cameras.
            failure = f"frame {frame} cannot be converted ({type(error).__name__}); save the video as H.264 in MP4"
        video.check()
        yield JobFrame(b"", VideoFrameMeta(frame=frame, is_end=True, failure=failure), start.starts_at + offset_s)


class _RemoteFile(io.RawIOBase):
    def __init__(self, http: httpx.Client, size_bytes: int) -> None:
        self._size_bytes = size_bytes
        self._position = 0
        self._outage: Unavailable | None = None

        @lru_cache(4)  # Several, since a file's index may lie far from its frames.
        def chunk(start: int) -> bytes:
            return _get(http, "video", {"Range": f"bytes={start}-{min(start + _CHUNK_BYTES, size_bytes) - 1}"})

        self._chunk = chunk

    def __str__(self) -> str:
        return "the file"

    def check(self) -> None:
        """FFmpeg would take a read that failed for damage, or for the end."""
        if self._outage:
            raise self._outage

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size_bytes)[whence], 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        if self._outage or self._position >= self._size_bytes:
            return b""
        within = self._position % _CHUNK_BYTES
        try:
            data = self._chunk(self._position - within)[within : within + size]
        except Unavailable as outage:
            self._outage, data = outage, b""
        self._position += len(data)
        return data


@cache
def _default_tls_context() -> ssl.SSLContext:
    """A context takes a megabyte, and a closed client keeps its own until the next full collection."""
    return httpx.create_ssl_context(trust_env=False)


def _get(http: httpx.Client, path: str, headers: dict[str, str]) -> bytes:
    try:
        # A response is a reference cycle, so a body that it had read itself would wait for the collector.
        with http.stream("GET", path, headers=headers) as response:
            return b"".join(response.raise_for_status().iter_bytes())
    except httpx.HTTPError as error:
        cause = error.response.reason_phrase if isinstance(error, httpx.HTTPStatusError) else str(error) or "no answer"
        raise Unavailable(f"cannot fetch the video ({cause}); check the gateway and DUALPLANE_FILES_URL") from None
