"""The packets of RTSP and USB cameras, through PyAV."""

import errno
import os
import select
import socket
import ssl
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn
from urllib.parse import quote, urlsplit

import av
import psutil
from av.container import InputContainer

from dualplane.media.cameras import capture
from dualplane.media.cameras.capture import CameraFault
from dualplane.media.cameras.decoder import VideoPacket
from dualplane.schemas.site.cameras import SourceOptions

# The SDP names the codec, so there is nothing to gain from FFmpeg's seconds of probing.
_QUICK_START = {"probesize": "32", "analyzeduration": "1", "fpsprobesize": "0"}


def read_rtsp(options: SourceOptions, fail: Callable[[CameraFault], NoReturn]) -> Iterator[VideoPacket]:
    """`fail` is called from another thread."""
    settings = _QUICK_START | {
        "rtsp_transport": options.transport,
        "allowed_media_types": "video",
        "protocol_whitelist": "tcp,udp,rtp,tls",
        "buffer_size": str(2**21),
        "tls_verify": str(int(options.verify_tls)),
    }
    if authorities := ssl.get_default_verify_paths().cafile:
        settings["ca_file"] = authorities
    # FFmpeg times out alike on an address that nobody has and on a camera that says nothing.
    check = threading.Timer(capture.CONNECT_S, _require_connection, [fail])
    check.daemon = True
    check.start()
    try:
        with av.open(
            _with_login(options), format="rtsp", options=settings, timeout=capture.ANSWER_S, metadata_errors="replace"
        ) as container:
            check.cancel()
            yield from _packets(container)
    except av.FFmpegError as error:
        check.cancel()
        raise _explain_rtsp(error, options) from None


def read_usb(device: str) -> Iterator[VideoPacket]:
    """A fault does not name the device, since the stream's tenant reads it in the results."""
    if not Path(device).exists():
        raise CameraFault("unreachable", "there is no such device; plug the camera in, or check the source")
    if not os.access(device, os.R_OK | os.W_OK):
        raise CameraFault("unauthorized", "this user may not open the device; add it to the group video")
    try:
        with av.open(device, format="v4l2", timeout=capture.ANSWER_S) as container:
            yield from _packets(container)
    except (av.FFmpegError, ValueError) as error:
        if getattr(error, "errno", None) == errno.EBUSY:
            raise CameraFault("unreachable", "another program is using the device; stop that one") from None
        raise CameraFault("unreachable", "the device gives no video; check its cable, or try another number") from None


def has_unread_data() -> bool:
    """Whether any waits in this process's sockets to its camera, which FFmpeg does not show."""
    sockets = [each.fd for each in psutil.Process().net_connections("inet")]
    return bool(select.select(sockets, [], [], 0)[0])


def _packets(container: InputContainer) -> Iterator[VideoPacket]:
    stream = next(iter(container.streams.video), None)
    if stream is None or stream.codec_context is None:
        raise CameraFault("unreadable", "the stream has no video that can be decoded; set the camera to H.264 or H.265")
    yield from container.demux(stream)
    raise capture.hung_up()


def _with_login(options: SourceOptions) -> str:
    url = options.source or ""
    if options.username is None and options.password is None:
        return url
    # Only what must be is escaped, because FFmpeg keeps no more than 127 characters of a login.
    login = ":".join(quote(str(part or ""), safe="!$&'()*,;=^{|}<>") for part in (options.username, options.password))
    return url.replace("://", f"://{login}@", 1)


def _require_connection(fail: Callable[[CameraFault], NoReturn]) -> None:
    if not any(each.status == psutil.CONN_ESTABLISHED for each in psutil.Process().net_connections("tcp")):
        fail(capture.no_connection("nothing answers"))


def _explain_rtsp(error: av.FFmpegError, options: SourceOptions) -> CameraFault:
    url = urlsplit(options.source or "")
    if isinstance(error, av.HTTPUnauthorizedError | av.HTTPForbiddenError):
        return capture.login_refused(options)
    if isinstance(error, av.HTTPNotFoundError):
        return capture.no_such_path()
    if isinstance(error, av.ExitError | TimeoutError):
        return capture.fell_silent()
    if isinstance(error, EOFError | ConnectionResetError | BrokenPipeError):
        return capture.hung_up()
    if isinstance(error, av.InvalidDataError):
        return CameraFault("unreadable", "what answers is not an RTSP camera; check the port, which is usually 554")
    if error.errno == errno.EIO:  # FFmpeg's one word for a name that is unknown and for a failed handshake.
        try:
            socket.getaddrinfo(url.hostname, None)
        except (OSError, UnicodeError):
            return capture.no_connection("its name is unknown")
        if url.scheme == "rtsps" and options.verify_tls:
            return CameraFault("unreachable", f"TLS failed: this is not its port, or {capture.UNTRUSTED}")
    if isinstance(error, av.HTTPError) or error.errno == errno.EPROTONOSUPPORT:
        return CameraFault("unreachable", "the camera refused to play; check the path, the transport and its viewers")
    return capture.no_connection(os.strerror(error.errno or errno.EIO).lower())
