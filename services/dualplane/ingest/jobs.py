"""Publishes a job's videos, which are read from the gateway in chunks so that the ingest service needs no disk."""

import asyncio
import io
import ssl
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

import httpx

from dualplane.ingest.publisher import SourcePublisher
from dualplane.media.frames.sampling import TimestampSampler
from dualplane.media.frames.sizing import FrameSizing
from dualplane.policy.streams.bookmarks import run_id
from dualplane.runtime.delivery.producer import Producer
from dualplane.schemas.control.jobs import FileFailure, Segment, VideoFrameMeta, VideoStart, job_source
from dualplane.schemas.errors import InvalidInput, Unavailable
from dualplane.schemas.limits import MIB
from dualplane.schemas.site.spec import StreamSpec
from dualplane.schemas.wire.frames import Origin, SendPosition
from dualplane.schemas.wire.results import STILL

_CHUNK_BYTES = 2 * MIB
_STALL_TIMEOUT_S = 30.0


class FileServer(NamedTuple):
    """How to reach the gateway's files."""

    url: str | None = None
    token: str | None = None
    tls: ssl.SSLContext | None = None


class JobFrame(NamedTuple):
    """One frame of a job's videos, or the mark of their end."""

    image: bytes
    meta: VideoFrameMeta
    captured_at: float
    """By the recording's own clock, or the tracker would take a crash for time in which the objects moved on."""
    origin: Origin
    recording: int | None = None


@dataclass(repr=False)
class JobPublisher(SourcePublisher):
    """Publishes a job's videos, from the first frame that has no result yet."""

    _server: FileServer
    _job: str

    async def _publish(self, producer: Producer) -> None:
        await producer.take_lease()
        self._state, self._reason = "running", None
        reader = ThreadPoolExecutor(1, thread_name_prefix="job")
        frames = read_job_videos(self._server, self._job, self.assignment.spec, self._sizing)
        try:
            while frame := await asyncio.get_running_loop().run_in_executor(reader, next, frames, None):
                if not producer.run:
                    # A frame sent again is a repeat. A new source asks for lost results again, so it is a new run.
                    run = run_id(self.stream, self.assignment.spec.source)
                    producer.resume(SendPosition(run=run, next_seq=frame.meta.frame))
                    producer.begin_leg()
                meta = frame.meta.model_dump(exclude_defaults=True)
                await self._send(producer, frame.image, frame.origin, meta, frame.captured_at)
        finally:
            reader.submit(frames.close)  # In the same thread, after any read that is still under way.
            reader.shutdown(wait=False)


def read_job_videos(
    server: FileServer, job: str, spec: StreamSpec, sizing: FrameSizing
) -> Generator[JobFrame, None, None]:
    """The frames that are still needed, and then the end. Blocks. Raises `Unavailable` rather than end early."""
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
        # After lost results the worker's tracks are ahead of the log, so the new run has to build them again.
        replay = spec.tracked and spec.source != job_source(job, None)
        start = VideoStart.model_validate_json(_request(http, "GET", "start", params={"replay": replay}).body)
        with closing(_SegmentReader(http, start, spec, sizing).frames()) as frames:
            held = next(frames)
            for frame in frames:  # One ahead, to know which is the last of its recording.
                if frame.recording != held.recording:
                    held = held._replace(origin=held.origin.model_copy(update={"last": True}))
                yield held
                held = frame
            yield held


class _SegmentReader:
    """Each file is sampled and gated by itself, so that reading can start at any of them and give the same frames."""

    def __init__(self, http: httpx.Client, start: VideoStart, spec: StreamSpec, sizing: FrameSizing) -> None:
        self._http, self._start, self._spec, self._sizing = http, start, spec, sizing
        self._frame = start.position.frame

    def frames(self) -> Generator[JobFrame, None, None]:
        for number, segment in enumerate(self._start.segments):
            if number >= self._start.position.file and not segment.failure:
                video, failure = _RemoteFile(self._http, f"videos/{segment.file}"), None
                try:
                    yield from self._read(number, segment, video)
                except InvalidInput as error:
                    failure = str(error)
                except (ValueError, MemoryError) as error:  # An upload must not end the service that reads the cameras.
                    why = type(error).__name__
                    failure = f"frame {self._frame} cannot be converted ({why}); save the video as H.264 in MP4"
                video.check()
                if failure:
                    _request(self._http, "PUT", f"failures/{number}", json=FileFailure(reason=failure).model_dump())
        end = VideoFrameMeta(frame=max(self._frame, self._start.skip), is_end=True)
        yield JobFrame(b"", end, self._start.submitted_at, Origin(status=STILL, last=True))

    def _read(self, number: int, segment: Segment, video: "_RemoteFile") -> Generator[JobFrame, None, None]:
        from dualplane.media.files.video import video_frames
        from dualplane.media.frames.encoder import FrameEncoder

        encoder = FrameEncoder(self._sizing, self._spec.motion_options, self._spec.motion_masks)
        sampler, frame_s = TimestampSampler(self._start.fps), 1 / segment.rate
        sampler.keeps(segment.start_s + segment.repeats_s - frame_s)  # So that the pace goes on over the cut.
        starts_at = self._start.submitted_at + segment.start_s if segment.starts_at is None else segment.starts_at
        with closing(video_frames(video)) as pictures:
            for to_picture, offset_s in pictures:
                video.check()
                if offset_s < segment.repeats_s - frame_s / 2 or not sampler.keeps(segment.start_s + offset_s):
                    continue
                if self._frame >= self._start.skip:
                    encoded = encoder.encode(to_picture(), offset_s)
                    meta = VideoFrameMeta(frame=self._frame, file=number, offset_s=round(offset_s, 3))
                    origin = Origin(size=encoded.size, status=STILL if encoded.still else None)
                    yield JobFrame(encoded.image, meta, round(starts_at + offset_s, 6), origin, segment.recording)
                else:
                    encoder.pass_over(to_picture, offset_s)
                self._frame += 1


class _RemoteFile(io.RawIOBase):
    def __init__(self, http: httpx.Client, path: str) -> None:
        self._position = 0
        self._outage: Unavailable | None = None
        self._size_bytes = int(_request(http, "GET", path, headers={"Range": "bytes=0-0"}).range.rpartition("/")[2])
        size_bytes = self._size_bytes  # A closure over `self` would be a cycle, and keep the chunks in memory.

        @lru_cache(4)  # Several, since a file's index may lie far from its frames.
        def chunk(start: int) -> bytes:
            last = min(start + _CHUNK_BYTES, size_bytes) - 1
            return _request(http, "GET", path, headers={"Range": f"bytes={start}-{last}"}).body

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


class _Answer(NamedTuple):
    body: bytes
    range: str


def _request(http: httpx.Client, method: str, path: str, **options: Any) -> _Answer:
    try:
        # A response is a reference cycle, so a body that it had read itself would wait for the collector.
        with http.stream(method, path, **options) as response:
            return _Answer(
                b"".join(response.raise_for_status().iter_bytes()), response.headers.get("Content-Range", "")
            )
    except httpx.HTTPError as error:
        cause = error.response.reason_phrase if isinstance(error, httpx.HTTPStatusError) else str(error) or "no answer"
        raise Unavailable(f"cannot fetch the video ({cause}); check the gateway and DUALPLANE_FILES_URL") from None
