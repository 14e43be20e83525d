"""The process that holds one connection to one camera. It ends when the connection does."""

import contextlib
import math
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from typing import NoReturn, TypeVar

from dualplane.media.cameras import messages
from dualplane.media.cameras.capture import CameraFault, CapturedFrame
from dualplane.media.cameras.decoder import PacketDecoder, PlayPosition, SourceItem, VideoTrack
from dualplane.media.cameras.freeze_detection import FreezeDetector
from dualplane.media.cameras.messages import (
    ReaderConfig,
    ReaderFailure,
    ReaderFrame,
    ReaderHeartbeat,
    ReaderLag,
    ReaderProgress,
    ReaderSizing,
    ReaderStills,
)
from dualplane.media.cameras.packet_queue import ArrivedFrame, PacketQueue
from dualplane.media.cameras.sources.http_source import SNAPSHOTS, read_http
from dualplane.media.cameras.sources.pacing import Pacer
from dualplane.media.cameras.sources.video_source import has_unread_data, read_rtmp, read_rtsp, read_usb
from dualplane.media.errors import BadFrame
from dualplane.media.frames.encoded import UNDECODABLE
from dualplane.media.frames.encoder import FrameEncoder
from dualplane.media.frames.lag import LagDetector
from dualplane.media.frames.sampling import IMAGES_FPS, ArrivalSampler
from dualplane.media.frames.sizing import FrameSizing
from dualplane.schemas.codec import Message, decode
from dualplane.schemas.limits import MAX_FRAME_BYTES
from dualplane.schemas.records.bookmarks import PlayedMark
from dualplane.schemas.site.cameras import CAMERA_MAX_SIDE

M = TypeVar("M", bound=Message)

_REPORT_S = 1.0
"""For how long `still` frames, and the news that data arrives, may wait to be told."""
_MOST_STILLS = 128
_PAUSE_S = 2.0
"""With no packet for so long, the keyframe that held frames wait for may never come."""
_FREEZE_CHECK_S = 1.0
_NO_PICTURE_S = 30.0  # Cameras that save bandwidth send keyframes many seconds apart.
_ORPHAN_S = 60


def serve(connection: socket.socket) -> NoReturn:
    try:
        signal.alarm(_ORPHAN_S)
        _CameraReader(connection, _receive(connection, ReaderConfig)).run()
    finally:
        os._exit(0)


def _receive(connection: socket.socket, kind: type[M]) -> M:
    length = int.from_bytes(connection.recv(messages.LENGTH_BYTES, socket.MSG_WAITALL))
    return decode(connection.recv(length, socket.MSG_WAITALL), kind)


class _CameraReader:
    """One thread waits for the camera, and another for the service and the clock. They take turns by a lock."""

    def __init__(self, connection: socket.socket, config: ReaderConfig) -> None:
        self._connection = connection
        self._config = config
        self._lock = threading.RLock()
        self._sampler = ArrivalSampler(config.fps)
        sizing = config.sizing or FrameSizing(side_px=config.options.max_side or CAMERA_MAX_SIDE)
        self._encoder = FrameEncoder(sizing, config.options.motion_options, config.motion_masks)
        self._decoder: PacketDecoder | None = None
        self._packets: PacketQueue | None = None
        self._freeze_detector = FreezeDetector(frozen=config.frozen)
        self._frozen: str | None = None
        self._pacer = Pacer()
        self._played: PlayedMark | None = None
        """How far it has come in a file or a segment, to the packet. It is reported when the connection ends."""
        self._lag = LagDetector()
        self._is_behind = False
        self._told: tuple[object, ...] = ()
        """What the last `ReaderFrame` said of the camera."""
        self._stills: list[float] = []
        self._sent_s = self._heard_s = self._checked_s = -math.inf
        self._pictured_s = time.monotonic()

    def run(self) -> None:
        self._send(ReaderHeartbeat(cpu_s=time.process_time()))
        threading.Thread(target=self._keep_reporting, daemon=True).start()
        with self._failing():
            for item in self._read():
                with self._lock:
                    now_s = self._heard_s = time.monotonic()
                    self._handle_all(self._frames_of(item, now_s))
                    if now_s - self._pictured_s > _NO_PICTURE_S + 1 / (self._config.fps or IMAGES_FPS):
                        raise CameraFault(
                            "unreadable", "data arrives, but no picture; set the camera to H.264 or MJPEG"
                        )

    def _keep_reporting(self) -> None:
        with self._failing():
            poller = select.poll()
            poller.register(self._connection, select.POLLIN)
            while True:
                if poller.poll(1000 * _REPORT_S):
                    if not self._connection.recv(1, socket.MSG_PEEK):
                        raise CameraFault("connecting", "the service has asked for the frames that are held")
                    self._encoder.sizing = _receive(self._connection, ReaderSizing).sizing
                with self._lock:
                    if self._packets and time.monotonic() - self._heard_s > _PAUSE_S:
                        self._handle_all(self._packets.finish())
                    has_backlog = self._pacer.is_overdue if self._pacer.is_in_use else has_unread_data
                    if self._lag.is_behind(has_backlog) != self._is_behind:
                        self._is_behind = not self._is_behind
                        self._send(ReaderLag(cpu_s=time.process_time(), is_behind=self._is_behind))
                    elif self._stills:
                        self._send()
                    elif self._heard_s > self._sent_s < time.monotonic() - _REPORT_S / 2:
                        self._send(ReaderHeartbeat(cpu_s=time.process_time()))

    @contextlib.contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except CameraFault as fault:
            self._fail(fault)
        except Exception as error:  # noqa: BLE001 - Only its type is told, since its text may quote the URL.
            self._fail(CameraFault("unreadable", f"reading failed with {type(error).__name__}; check the URL"))

    def _read(self) -> Iterator[SourceItem]:
        options = self._config.options
        source = options.source or ""
        if source.startswith("rtsp"):
            return read_rtsp(options, self._fail)
        if source.startswith("rtmp"):
            return self._pacer.play(read_rtmp(options, self._fail))
        if source.startswith("http"):
            return read_http(options, self._config.fps or IMAGES_FPS, self._pacer, self._config.played)
        return read_usb(source)

    def _frames_of(self, item: SourceItem, now_s: float) -> Iterable[ArrivedFrame]:
        if item is None:
            return ()
        if isinstance(item, PlayedMark):
            self._send(ReaderProgress(cpu_s=time.process_time(), played=item))
            return ()
        if isinstance(item, PlayPosition):
            self._played = item.mark
            if self._packets:
                self._packets.lead_in(item.lead_in, now_s)
            return ()
        if isinstance(item, CapturedFrame):
            is_sampled = item.format == SNAPSHOTS or self._sampler.keeps(now_s)
            is_wanted = is_sampled or now_s - self._checked_s >= _FREEZE_CHECK_S
            return [ArrivedFrame(item, now_s, is_sampled)] if is_wanted else ()
        if isinstance(item, VideoTrack):
            if self._decoder and self._decoder.can_go_on_with(item):
                return ()
            self._decoder = PacketDecoder(item, self._config.options.decode_on)
            before, motion = self._packets, self._encoder.motion
            gate = self._encoder.gate if motion and motion.keyframes else None
            self._packets = PacketQueue(self._decoder, self._sampler, gate)
            return before.drain(now_s) if before else ()
        assert self._packets, "a source yields its track first"
        if self._played and self._played.packets is not None:
            self._played = self._played.after(self._played.packets + 1)
        if item.pts is not None and item.time_base:
            self._lag.note_packet(float(item.pts * item.time_base), now_s)
        return self._packets.add(item, now_s)

    def _handle_all(self, frames: Iterable[ArrivedFrame]) -> None:
        have_waited = False
        for capture, arrived_s, is_sampled in frames:
            self._pictured_s = time.monotonic()
            captured_at = time.time() - (self._pictured_s - arrived_s)
            if capture is None:
                self._hold_still(captured_at)
                have_waited = True
            else:
                self._handle(capture, arrived_s, captured_at, is_sampled=is_sampled)
        if have_waited and self._stills:  # For their keyframe, which is long enough.
            self._send()

    def _handle(self, capture: CapturedFrame, now_s: float, captured_at: float, *, is_sampled: bool) -> None:
        try:
            picture = capture.picture()
        except BadFrame:  # Passed on, so that the worker says what is wrong with it.
            self._checked_s = now_s
            if not is_sampled:
                return
            image, size = (capture.encoded or UNDECODABLE)[:MAX_FRAME_BYTES], None
        else:
            was_frozen = self._frozen
            if capture.is_key or was_frozen or now_s - self._checked_s >= _FREEZE_CHECK_S:
                self._checked_s = now_s
                self._frozen = self._freeze_detector.check(picture, now_s, is_key=capture.is_key, stamp=capture.stamp)
            if not is_sampled and self._frozen == was_frozen:
                return
            image, size = self._encoder.encode(picture, now_s, capture.encoded).image, picture.size
        before, self._told = self._told, (size, self._frozen, capture.decoded_on)
        if not image and self._told == before:
            self._hold_still(captured_at)
            return
        fields = {"format": capture.format, "frozen": self._frozen, "decoded_on": capture.decoded_on}
        self._send(ReaderFrame(cpu_s=time.process_time(), image=image, size=size, captured_at=captured_at, **fields))

    def _hold_still(self, captured_at: float) -> None:
        self._stills.append(captured_at)
        if len(self._stills) >= _MOST_STILLS:
            self._send()

    def _send(self, *reports: Message) -> None:
        """After the `still` frames that are held."""
        signal.alarm(_ORPHAN_S)  # Ends a reader that is stuck after those who would kill it have been killed.
        if self._stills:
            reports, self._stills = (ReaderStills(cpu_s=time.process_time(), captured_at=self._stills), *reports), []
        self._connection.sendall(b"".join(map(messages.length_prefixed, reports)))
        self._sent_s = time.monotonic()

    def _last_frames(self) -> Iterable[ArrivedFrame]:
        if not self._packets:
            return ()
        if self._played and self._played.packets is not None:
            return self._packets.finish()  # The next connection gives those in the decoder, in their order.
        return self._packets.drain(time.monotonic())

    def _fail(self, fault: CameraFault) -> NoReturn:
        with self._lock:
            with contextlib.suppress(Exception):  # The fault that is told is the first.
                self._handle_all(self._last_frames())
            with contextlib.suppress(OSError):
                if self._played:
                    self._send(ReaderProgress(cpu_s=time.process_time(), played=self._played))
                self._send(ReaderFailure(state=fault.state, reason=str(fault)))
            os._exit(0)
