"""The packets of RTSP, RTMP and USB cameras, through PyAV."""

import errno
import os
import re
import select
import socket
import ssl
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn
from urllib.parse import quote, urlsplit

import av
import av.logging
import psutil
from av.container import InputContainer

from dualplane.media.cameras import capture
from dualplane.media.cameras.capture import CameraFault
from dualplane.media.cameras.decoder import SourceItem
from dualplane.media.cameras.sources.demuxing import BRIEF_ANALYSIS, NO_ANALYSIS, packets_of
from dualplane.schemas.site.cameras import SourceOptions

# The SDP names the codec, so there is nothing to gain from FFmpeg's seconds of probing.
_QUICK_START = NO_ANALYSIS | {"probesize": "32"}
_USUAL_PORTS = {"RTSP": 554, "RTMP": 1935}


def read_rtsp(options: SourceOptions, fail: Callable[[CameraFault], NoReturn]) -> Iterator[SourceItem]:
    """`fail` is called from another thread."""
    settings = _QUICK_START | {
        "rtsp_transport": options.transport,
        "allowed_media_types": "video",
        "protocol_whitelist": "tcp,udp,rtp,tls",
        "buffer_size": str(2**21),
    }
    try:
        with _connect(options, "rtsp", settings, fail) as container:
            yield from packets_of(container, "RTSP")
    except av.FFmpegError as error:
        raise _explain(error, options, "RTSP") from None
    raise capture.hung_up()


def read_rtmp(options: SourceOptions, fail: Callable[[CameraFault], NoReturn]) -> Iterator[SourceItem]:
    """As `read_rtsp`."""
    av.logging.set_level(av.logging.ERROR)  # Only FFmpeg's log has the server's reason. It is never shown.
    try:
        with av.logging.Capture(local=False) as log:
            container = _connect(options, "flv", BRIEF_ANALYSIS | {"protocol_whitelist": "rtmp,rtmps,tcp,tls"}, fail)
    except av.FFmpegError as error:
        raise _explain_rtmp(error, options, " ".join(f"[{part}] {text}" for _, part, text in log)) from None
    finally:
        av.logging.set_level(None)
    try:
        with container:
            yield from packets_of(container, "RTMP")
    except (av.ExitError, av.error.TimeoutError):
        raise capture.fell_silent() from None
    except av.FFmpegError:
        pass
    raise capture.hung_up()


def _connect(
    options: SourceOptions, demuxer: str, settings: dict[str, str], fail: Callable[[CameraFault], NoReturn]
) -> InputContainer:
    settings = settings | {"tls_verify": str(int(options.verify_tls))}
    if authorities := ssl.get_default_verify_paths().cafile:
        settings["ca_file"] = authorities
    # FFmpeg times out alike on an address that nobody has and on a camera that says nothing.
    check = threading.Timer(capture.CONNECT_S, _require_connection, [fail])
    check.daemon = True
    check.start()
    try:
        url = _with_login(options)
        return av.open(url, "r", format=demuxer, options=settings, timeout=capture.ANSWER_S, metadata_errors="replace")
    finally:
        check.cancel()


def read_usb(device: str) -> Iterator[SourceItem]:
    """A fault does not name the device, since the stream's tenant reads it in the results."""
    if not Path(device).exists():
        raise CameraFault("unreachable", "there is no such device; plug the camera in, or check the source")
    if not os.access(device, os.R_OK | os.W_OK):
        raise CameraFault("unauthorized", "this user may not open the device; add it to the group video")
    try:
        with av.open(device, format="v4l2", timeout=capture.ANSWER_S) as container:
            yield from packets_of(container, "USB")
    except (av.FFmpegError, ValueError) as error:
        if getattr(error, "errno", None) == errno.EBUSY:
            raise CameraFault("unreachable", "another program is using the device; stop that one") from None
        raise CameraFault("unreachable", "the device gives no video; check its cable, or try another number") from None
    raise capture.hung_up()


def has_unread_data() -> bool:
    """Whether any waits in this process's sockets to its camera, which FFmpeg does not show."""
    sockets = [each.fd for each in psutil.Process().net_connections("inet")]
    return bool(select.select(sockets, [], [], 0)[0])


def _with_login(options: SourceOptions) -> str:
    url = options.url
    if options.has_login_in_query or (options.username is None and options.password is None):
        return url
    # Only what must be is escaped, because FFmpeg keeps no more than 127 characters of a login.
    login = ":".join(quote(str(part or ""), safe="!$&'()*,;=^{|}<>") for part in (options.username, options.password))
    return url.replace("://", f"://{login}@", 1)


def _require_connection(fail: Callable[[CameraFault], NoReturn]) -> None:
    if not any(each.status == psutil.CONN_ESTABLISHED for each in psutil.Process().net_connections("tcp")):
        fail(capture.no_connection("nothing answers"))


def _explain_rtmp(error: av.FFmpegError, options: SourceOptions, log: str) -> CameraFault:
    if re.search(r"auth|credential|password|denied|forbidden", log, re.IGNORECASE) and "[rtmp" in log:
        return capture.login_refused(options)
    if re.search(r"Server error.*(not ?found|no such)", log, re.IGNORECASE):
        return capture.no_such_path()
    # Many servers refuse a viewer by hanging up.
    if "Server error" in log or (error.errno == errno.EIO and not re.search(r"resolve|certificate|handshake", log)):
        fix = "check that the stream is being sent to it, and the URL's path, key and login"
        return CameraFault("unreachable", f"the server refused to play; {fix}")
    return _explain(error, options, "RTMP")


def _explain(error: av.FFmpegError, options: SourceOptions, medium: str) -> CameraFault:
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
        fix = f"check the port, which is usually {_USUAL_PORTS[medium]}"
        return CameraFault("unreadable", f"what answers is not an {medium} camera; {fix}")
    if error.errno == errno.EIO:  # FFmpeg's one word for a name that is unknown and for a failed handshake.
        try:
            socket.getaddrinfo(url.hostname, None)
        except (OSError, UnicodeError):
            return capture.no_connection("its name is unknown")
        if url.scheme in ("rtsps", "rtmps") and options.verify_tls:
            return CameraFault("unreachable", f"TLS failed: this is not its port, or {capture.UNTRUSTED}")
    if isinstance(error, av.HTTPError) or error.errno == errno.EPROTONOSUPPORT:
        return CameraFault("unreachable", "the camera refused to play; check the path, the transport and its viewers")
    return capture.no_connection(os.strerror(error.errno or errno.EIO).lower())
