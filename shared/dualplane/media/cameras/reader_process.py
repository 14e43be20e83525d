"""The process that holds one connection to one camera. It ends when the connection does."""

import contextlib
import math
import os
import signal
import socket
import time
from collections.abc import Iterator
from typing import NoReturn

from dualplane.media.cameras import messages
from dualplane.media.cameras.capture import CameraFault, CapturedFrame
from dualplane.media.cameras.freeze_detection import FreezeDetector
from dualplane.media.cameras.http_source import SNAPSHOTS, read_http
from dualplane.media.cameras.messages import ReaderConfig, ReaderFailure, ReaderFrame, ReaderHeartbeat
from dualplane.media.cameras.video_source import read_rtsp, read_usb
from dualplane.media.errors import BadFrame
from dualplane.media.frames.encoded import UNDECODABLE
from dualplane.media.frames.encoder import FrameEncoder
from dualplane.media.frames.sampling import IMAGES_FPS, ArrivalSampler
from dualplane.schemas.codec import Message, decode
from dualplane.schemas.limits import MAX_FRAME_BYTES
from dualplane.schemas.site.cameras import CAMERA_MAX_SIDE

_HEARTBEAT_S = 0.5
_FREEZE_CHECK_S = 0.2
_NO_PICTURE_S = 30.0  # Cameras that save bandwidth send keyframes many seconds apart.
_ORPHAN_S = 60


def serve(connection: socket.socket) -> NoReturn:
    try:
        signal.alarm(_ORPHAN_S)
        with connection.makefile("rb") as incoming:
            config = decode(incoming.read(int.from_bytes(incoming.read(messages.LENGTH_BYTES))), ReaderConfig)
        _CameraReader(connection, config).run()
    finally:
        os._exit(0)


class _CameraReader:
    def __init__(self, connection: socket.socket, config: ReaderConfig) -> None:
        self._connection = connection
        self._config = config
        self._sampler = ArrivalSampler(config.fps)
        self._encoder = FrameEncoder(config.options.max_side or CAMERA_MAX_SIDE, config.options.motion_options)
        self._freeze_detector = FreezeDetector(frozen=config.frozen)
        self._frozen: str | None = None
        self._sent_s = self._checked_key_s = self._checked_s = -math.inf

    def run(self) -> None:
        self._send(ReaderHeartbeat(cpu_s=time.process_time()))
        due_s = time.monotonic() + _NO_PICTURE_S
        try:
            for capture in self._captures():
                now_s = time.monotonic()
                if capture is not None:
                    due_s = now_s + _NO_PICTURE_S + 1 / (self._config.fps or IMAGES_FPS)
                    self._handle(capture, now_s)
                elif now_s > due_s:
                    raise CameraFault("unreadable", "data arrives, but no picture; set the camera to H.264 or MJPEG")
                if now_s - self._sent_s > _HEARTBEAT_S:
                    self._send(ReaderHeartbeat(cpu_s=time.process_time()))
        except CameraFault as fault:
            self._fail(fault)
        except Exception as error:  # noqa: BLE001 - Only its type is told, since its text may quote the URL.
            self._fail(CameraFault("unreadable", f"reading failed with {type(error).__name__}; check the URL"))

    def _captures(self) -> Iterator[CapturedFrame | None]:
        options = self._config.options
        source = options.source or ""
        if source.startswith("rtsp"):
            return read_rtsp(options, self._fail)
        if source.startswith("http"):
            return read_http(options, self._config.fps or IMAGES_FPS)
        return read_usb(source)

    def _handle(self, capture: CapturedFrame, now_s: float) -> None:
        wanted = capture.format == SNAPSHOTS or self._sampler.keeps(now_s)
        checked_s = self._checked_key_s if capture.is_key else self._checked_s
        if not wanted and now_s - checked_s < (_FREEZE_CHECK_S if capture.encoded is None else 1.0):
            return
        self._checked_s, self._checked_key_s = now_s, now_s if capture.is_key else self._checked_key_s
        captured_at = time.time()
        try:
            pixels = capture.pixels()
        except BadFrame:  # Passed on, so that the worker says what is wrong with it.
            image, size = (capture.encoded or UNDECODABLE)[:MAX_FRAME_BYTES], None
        else:
            was_frozen = self._frozen
            self._frozen = self._freeze_detector.check(pixels, now_s, is_key=capture.is_key, stamp=capture.stamp)
            if not (wanted := wanted or self._frozen != was_frozen):
                return
            encoded = self._encoder.encode(pixels, now_s, capture.encoded)
            image, size = encoded.image, encoded.size
        if wanted:
            fields = {"captured_at": captured_at, "format": capture.format, "frozen": self._frozen}
            self._send(ReaderFrame(cpu_s=time.process_time(), image=image, size=size, **fields))

    def _send(self, message: Message) -> None:
        signal.alarm(_ORPHAN_S)  # Ends a reader that is stuck after those who would kill it have been killed.
        self._connection.sendall(messages.length_prefixed(message))
        self._sent_s = time.monotonic()

    def _fail(self, fault: CameraFault) -> NoReturn:
        with contextlib.suppress(OSError):
            self._send(ReaderFailure(state=fault.state, reason=str(fault)))
        os._exit(0)
