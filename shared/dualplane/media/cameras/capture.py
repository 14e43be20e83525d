"""What every kind of camera yields, and how it fails. Needs only the base install, since the CLI imports it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dualplane.schemas.site.cameras import CameraState, SourceOptions

if TYPE_CHECKING:  # It needs OpenCV.
    from dualplane.media.frames.pictures import Picture

CONNECT_S = 5.0
ANSWER_S = 20.0
"""Longer than it takes to be reported as `silent`, so that a camera that is slow to start still comes up."""

UNTRUSTED = "the camera's certificate is not trusted; install its authority, or set verify_tls: false"
HARDWARE_FIX = "or set decode_on: cpu"
ENDED = "the stream has ended, and is not played twice; start it again on its server, or delete it here"


@dataclass(frozen=True)
class CapturedFrame:
    """A frame as it came from the camera, before sampling."""

    picture: Callable[[], "Picture"]
    """Converts on demand, since most frames are sampled away. May raise `BadFrame`."""
    format: str
    encoded: bytes | None = None
    is_key: bool = True
    stamp: int | None = None
    decoded_on: str = "cpu"


class CameraFault(Exception):
    """A camera failed. The reason is in our own words: a library's may quote the URL, and so the password."""

    def __init__(self, state: CameraState, reason: str) -> None:
        super().__init__(reason)
        self.state: CameraState = state


class NoSuchPath(CameraFault):
    """The camera answers, but not for this URL."""


def login_refused(options: SourceOptions) -> CameraFault:
    if options.username is None and options.password is None:
        if re.search(r"[?&]\w*(pass|pwd|token|key|auth|sign)\w*=", options.source or "", re.IGNORECASE):
            return CameraFault("unauthorized", "the camera refused the login; check the one in the URL's query")
        return CameraFault("unauthorized", "the camera wants a login; give a username and a password")
    return CameraFault("unauthorized", "the camera refused the login; check the username and the password")


def no_such_path() -> CameraFault:
    return NoSuchPath("unreachable", "the camera has no stream at this path (not found); check the URL's path")


def no_connection(cause: str) -> CameraFault:
    return CameraFault("unreachable", f"cannot connect ({cause}); check the address, the port and the camera's power")


def hung_up() -> CameraFault:
    return CameraFault("unreachable", "the camera closed the connection; it may be restarting, or serve too many")


def has_ended() -> CameraFault:
    return CameraFault("unreachable", ENDED)


def fell_silent() -> CameraFault:
    return CameraFault("silent", "the connection is open, but the camera sends nothing; restart the camera")
