"""MJPEG streams and snapshots over HTTP. The reply tells which of the two a URL is."""

import contextlib
import math
import socket
import ssl
import time
from collections.abc import Generator, Iterator

import httpx

from dualplane.media.cameras import capture
from dualplane.media.cameras.capture import CameraFault, CapturedFrame
from dualplane.media.cameras.mjpeg import MAX_IMAGE_BYTES, JpegSplitter
from dualplane.media.frames.pictures import RgbPicture
from dualplane.media.images.codec import decode_image
from dualplane.schemas.site.cameras import SourceOptions

SNAPSHOTS = "snapshots over HTTP"
_MJPEG = "MJPEG over HTTP"
_MOST_REQUESTS = 5
_HEARTBEAT_S = 1.0
_RETRY_FOR_S = 4.0
_NO_PICTURE_S = 6.5
_SNAPSHOT_STARTS = (b"\xff\xd8\xff", b"\x89PNG")


class _Busy(CameraFault):
    """A refusal that may pass by itself."""


def read_http(options: SourceOptions, snapshot_fps: float) -> Iterator[CapturedFrame | None]:
    """None stands for a sign of life without a picture."""
    url = httpx.URL(options.source or "")
    # The CA certificates take a megabyte in each reader, so they are loaded only where they are used.
    verify = ssl.create_default_context() if options.verify_tls and url.scheme == "https" else False
    timeout = httpx.Timeout(capture.ANSWER_S, connect=capture.CONNECT_S)
    try:
        with httpx.Client(verify=verify, timeout=timeout, trust_env=False) as client:
            due_s, worked_s = time.monotonic(), -math.inf
            while True:
                try:
                    with contextlib.closing(_get(client, url, options)) as reply:
                        if not (yield from _read_reply(reply)):
                            raise capture.hung_up()
                    worked_s = time.monotonic()
                except (_Busy, httpx.NetworkError, httpx.RemoteProtocolError):
                    # Cameras refuse a snapshot now and then, and that is no outage.
                    if time.monotonic() - worked_s > _RETRY_FOR_S:
                        raise
                due_s = max(due_s + 1 / snapshot_fps, time.monotonic())
                while (wait_s := due_s - time.monotonic()) > 0:
                    time.sleep(min(wait_s, _HEARTBEAT_S))
                    yield None
    except httpx.HTTPError as error:
        raise _explain(error) from None


def _get(client: httpx.Client, url: httpx.URL, options: SourceOptions) -> httpx.Response:
    for _ in range(_MOST_REQUESTS):
        reply = client.send(client.build_request("GET", url), stream=True)
        if reply.is_success:
            return reply
        reply.close()
        if reply.next_request is not None:
            url = _redirected(url, reply.next_request.url)
        elif reply.status_code == 401 and client.auth is None and (options.username or options.password):
            # Asked first, so that a camera that takes a digest never sees the password in the clear.
            digest = any(each.lower().startswith("digest") for each in reply.headers.get_list("www-authenticate"))
            client.auth = (httpx.DigestAuth if digest else httpx.BasicAuth)(
                options.username or "", str(options.password or "")
            )
        elif reply.status_code in (401, 403):
            raise capture.login_refused(options)
        elif reply.status_code == 404:
            raise capture.no_such_path()
        elif reply.is_server_error or reply.status_code == 429:
            raise _Busy("unreachable", f"the camera answers with HTTP {reply.status_code}; lower fps, or restart it")
        else:
            raise CameraFault("unreachable", f"the camera answered with HTTP {reply.status_code}; check the URL")
    raise CameraFault("unreachable", "the camera redirects in a circle; check the URL")


def _redirected(url: httpx.URL, target: httpx.URL) -> httpx.URL:
    if (target.scheme, target.host) != (url.scheme, url.host):
        raise CameraFault("unreachable", "the camera redirects to another host or scheme; give that URL instead")
    return target


def _read_reply(reply: httpx.Response) -> Generator[CapturedFrame | None, None, bool]:
    """Returns whether it was a snapshot."""
    kind = reply.headers.get("content-type", "").lower()
    if kind.startswith("image/") and ("content-length" in reply.headers or "jp" not in kind):
        yield _capture(_whole(reply), SNAPSHOTS)
        return True
    if "html" in kind or ("multipart" not in kind and "content-length" in reply.headers):
        if not (body := _whole(reply)).startswith(_SNAPSHOT_STARTS):  # The type that cameras name is often wrong.
            what = "the URL is a web page, not a picture" if "html" in kind else "the reply holds no picture"
            raise CameraFault("unreadable", f"{what}; use the camera's MJPEG or snapshot URL")
        yield _capture(body, SNAPSHOTS)
        return True
    splitter, count, multipart = JpegSplitter(), 0, "multipart" in kind
    last_image_s = time.monotonic()
    for chunk in reply.iter_bytes():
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
        raise CameraFault("unreadable", "the reply holds no picture; use the camera's MJPEG or snapshot URL")
    return count == 1


def _whole(reply: httpx.Response) -> bytes:
    body = bytearray()
    # A body that is cut off is passed on, and becomes a bad frame.
    with contextlib.suppress(httpx.RemoteProtocolError):
        for chunk in reply.iter_bytes():
            body += chunk
            if len(body) > MAX_IMAGE_BYTES:
                raise CameraFault("unreadable", "the picture is too large; lower the camera's resolution")
    return bytes(body)


def _capture(image: bytes, described: str) -> CapturedFrame:
    return CapturedFrame(lambda: RgbPicture(decode_image(image)), described, encoded=image)


def _explain(error: httpx.HTTPError) -> CameraFault:
    if isinstance(error, httpx.ConnectTimeout):
        return capture.no_connection("nothing answers")
    if isinstance(error, httpx.TimeoutException):
        return capture.fell_silent()
    if not isinstance(error, httpx.ConnectError):
        return capture.hung_up()
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        return CameraFault("unreachable", capture.UNTRUSTED)
    if isinstance(cause, ssl.SSLError):
        return CameraFault("unreachable", "TLS failed; check the port, or use http://")
    if isinstance(cause, socket.gaierror):
        return capture.no_connection("its name is unknown")
    return capture.no_connection(((cause and cause.strerror) or "no reason given").lower())
