"""Whatever comes over HTTP: video, an HLS playlist, an MJPEG stream or snapshots. The reply tells which a URL is."""

import contextlib
import itertools
import math
import re
import time
from collections.abc import Generator, Iterator

import av
import httpx

from dualplane.media.cameras import capture
from dualplane.media.cameras.capture import CameraFault, CapturedFrame
from dualplane.media.cameras.decoder import PlayPosition, SourceItem
from dualplane.media.cameras.sources import demuxing
from dualplane.media.cameras.sources.hls import HlsReader
from dualplane.media.cameras.sources.http_client import PASSING_ERRORS, RETRY_FOR_S, CameraClient, explain_http
from dualplane.media.cameras.sources.mjpeg import MAX_IMAGE_BYTES, JpegSplitter
from dualplane.media.cameras.sources.pacing import Pacer
from dualplane.media.cameras.sources.playlist import is_playlist
from dualplane.media.cameras.sources.resuming import unplayed
from dualplane.media.frames.pictures import RgbPicture
from dualplane.media.frames.pixel_aspect import SQUARE, jpeg_aspect
from dualplane.media.images.codec import decode_image
from dualplane.schemas.records.bookmarks import PlayedMark
from dualplane.schemas.site.cameras import SourceOptions

SNAPSHOTS = "snapshots over HTTP"
_MJPEG = "MJPEG over HTTP"
_HEARTBEAT_S = 1.0
_NO_PICTURE_S = 6.5
_IDENTIFYING_BYTES = 32_768  # Well past the headers, which all of a camera's clips share.
_SNAPSHOT_STARTS = (b"\xff\xd8\xff", b"\x89PNG")
_ENDLESS_BYTES = 2**31 - 2**20  # Some cameras state the largest length that they can for a stream.
_LOGIN_ERROR = re.compile(rb'"detail"\s*:\s*"[^"]*(login|password)')  # Reolink's, which comes with the status 200.
_USE_ANOTHER = "use the camera's video, MJPEG or snapshot URL"


def read_http(
    options: SourceOptions, snapshot_fps: float, pacer: Pacer, played: PlayedMark | None
) -> Iterator[SourceItem]:
    try:
        with CameraClient(options) as client:
            due_s, worked_s = time.monotonic(), -math.inf
            while True:
                try:
                    with contextlib.closing(client.open(client.source)) as reply:
                        if not (yield from _read_reply(client, reply, options, pacer, played)):
                            raise capture.hung_up()
                    worked_s = time.monotonic()
                except PASSING_ERRORS:
                    # Cameras refuse a snapshot now and then, and that is no outage.
                    if pacer.is_in_use or time.monotonic() - worked_s > RETRY_FOR_S:
                        raise
                due_s = max(due_s + 1 / snapshot_fps, time.monotonic())
                while (wait_s := due_s - time.monotonic()) > 0:
                    time.sleep(min(wait_s, _HEARTBEAT_S))
                    yield None
    except httpx.HTTPError as error:
        raise explain_http(error) from None


def _read_reply(
    client: CameraClient, reply: httpx.Response, options: SourceOptions, pacer: Pacer, played: PlayedMark | None
) -> Generator[SourceItem, None, bool]:
    """Returns whether it was a snapshot."""
    head, rest = b"", reply.iter_bytes()
    with contextlib.suppress(httpx.RemoteProtocolError):  # What was cut off is judged as it is.
        for chunk in rest:
            head += chunk
            if len(head) >= demuxing.SIGNATURE_BYTES or head.lstrip().startswith((b"--", *_SNAPSHOT_STARTS)):
                break
    chunks: Iterator[bytes] = itertools.chain([head], rest)
    if is_playlist(head):
        yield from HlsReader(client, reply.url, played).read(chunks, pacer)
    elif found := demuxing.video_format(head):
        yield from _read_video(reply.headers, chunks, found, pacer, played)
    elif head.lstrip().startswith((b"[", b"{")) and _LOGIN_ERROR.search(head):
        raise capture.login_refused(options)
    else:
        return (yield from _pictures(reply.headers, chunks))
    return False


def _read_video(
    headers: httpx.Headers,
    chunks: Iterator[bytes],
    found: demuxing.VideoFormat,
    pacer: Pacer,
    played: PlayedMark | None,
) -> Iterator[SourceItem]:
    length = int(headers.get("content-length", _ENDLESS_BYTES))
    if length < _ENDLESS_BYTES:
        if any(version := [headers.get(name) for name in ("etag", "last-modified")]):
            end = PlayedMark.of(length, *version)
        else:
            start, chunks = yield from _peek(chunks)
            end = PlayedMark.of(length, start)
        if end == played:
            raise capture.has_ended()
        yield from pacer.play(_once(_video(chunks, found, pacer, is_file=True), end, played), math.inf)
    elif "transfer-encoding" in headers:
        yield from _read_chunked(chunks, found, pacer, played)
    else:
        yield from pacer.play(_video(chunks, found, pacer, is_file=False))


def _read_chunked(
    chunks: Iterator[bytes], found: demuxing.VideoFormat, pacer: Pacer, played: PlayedMark | None
) -> Iterator[SourceItem]:
    """As a live camera. If its server ends it on purpose, and the next reply begins the same, it was a file."""
    if played:  # Only then, since it holds up a camera with a low bit rate for seconds.
        peeked, chunks = yield from _peek(chunks)
        if PlayedMark.of(_ENDLESS_BYTES, peeked) == played:
            raise capture.has_ended()
    start = bytearray()

    def keep_start(chunk: bytes) -> bytes:
        start.extend(chunk[: _IDENTIFYING_BYTES - len(start)])
        return chunk

    yield from pacer.play(_video(map(keep_start, chunks), found, pacer, is_file=False))
    yield PlayPosition(PlayedMark.of(_ENDLESS_BYTES, bytes(start)))


def _peek(chunks: Iterator[bytes]) -> Generator[None, None, tuple[bytes, Iterator[bytes]]]:
    """Returns the bytes by which a file is known, and all the chunks. Yields signs of life meanwhile."""
    start = b""
    for chunk in chunks:
        if len(start := start + chunk) >= _IDENTIFYING_BYTES:
            break
        yield None
    return start[:_IDENTIFYING_BYTES], itertools.chain([start], chunks)


def _once(items: Iterator[SourceItem], end: PlayedMark, played: PlayedMark | None) -> Iterator[SourceItem]:
    yield from unplayed(items, end, played)
    yield PlayPosition(end)
    raise capture.has_ended()


def _video(
    chunks: Iterator[bytes], found: demuxing.VideoFormat, pacer: Pacer, *, is_file: bool
) -> Iterator[SourceItem]:
    packets = 0

    def heard(chunk: bytes) -> bytes:
        if not packets:  # Later, sound alone is no sign of life.
            pacer.put(None)
        return chunk

    file = demuxing.ChunkReader(map(heard, chunks))
    try:
        with contextlib.suppress(av.FFmpegError):
            for item in demuxing.demux_stream(file, found, f"HTTP ({found.name})"):
                if is_file and file.error:  # This packet may be cut off. The next connection gets it whole.
                    break
                packets += isinstance(item, av.Packet) and not item.is_corrupt
                yield item
    except CameraFault:
        if not file.error:
            raise
    if file.error:
        raise file.error
    if not packets:
        fix = "if it is a file, download it and give its path" if is_file else "set the camera to H.264 or H.265"
        raise CameraFault("unreadable", f"the reply holds no video that can be played as it arrives; {fix}")


def _pictures(headers: httpx.Headers, chunks: Iterator[bytes]) -> Generator[CapturedFrame | None, None, bool]:
    kind = headers.get("content-type", "").lower()
    if kind.startswith("image/") and ("content-length" in headers or "jp" not in kind):
        yield _capture(_whole(chunks), SNAPSHOTS)
        return True
    if "html" in kind or ("multipart" not in kind and "content-length" in headers):
        if not (body := _whole(chunks)).startswith(_SNAPSHOT_STARTS):  # The type that cameras name is often wrong.
            what = "the URL is a web page, not a picture" if "html" in kind else "the reply holds no picture"
            raise CameraFault("unreadable", f"{what}; {_USE_ANOTHER}")
        yield _capture(body, SNAPSHOTS)
        return True
    splitter, count, multipart = JpegSplitter(), 0, "multipart" in kind
    last_image_s = time.monotonic()
    for chunk in chunks:
        yield None
        for image in splitter.feed(chunk):
            count += 1
            yield _capture(image, _MJPEG if multipart or count > 1 else SNAPSHOTS)
            last_image_s = time.monotonic()
        if time.monotonic() - last_image_s > _NO_PICTURE_S:
            raise CameraFault("silent", "data arrives, but no JPEG picture; restart the camera, or set it to MJPEG")
    for image in splitter.rest():
        count += 1
        yield _capture(image, _MJPEG if multipart else SNAPSHOTS)
    if not count and not multipart:
        raise CameraFault("unreadable", f"the reply holds no picture; {_USE_ANOTHER}")
    return count == 1


def _whole(chunks: Iterator[bytes]) -> bytes:
    body = bytearray()
    # A body that is cut off is passed on, and becomes a bad frame.
    with contextlib.suppress(httpx.RemoteProtocolError):
        for chunk in chunks:
            body += chunk
            if len(body) > MAX_IMAGE_BYTES:
                raise CameraFault("unreadable", "the picture is too large; lower the camera's resolution")
    return bytes(body)


def _capture(image: bytes, described: str) -> CapturedFrame:
    aspect = jpeg_aspect(image)
    as_it_is = image if aspect == SQUARE else None
    return CapturedFrame(lambda: RgbPicture(decode_image(image), aspect=aspect), described, encoded=as_it_is)
