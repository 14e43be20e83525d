"""The service's side of a camera: starts a reader process for each connection, and tracks the camera's state."""

import asyncio
import contextlib
import functools
import os
import random
import socket
import subprocess
import sys
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable

from dualplane.media.cameras import messages
from dualplane.media.cameras.buffer import CameraBuffer
from dualplane.media.cameras.capture import ENDED, HARDWARE_FIX, UNTRUSTED
from dualplane.media.cameras.messages import (
    ReaderConfig,
    ReaderFailure,
    ReaderFrame,
    ReaderHeartbeat,
    ReaderLag,
    ReaderProgress,
    ReaderReport,
    ReaderSizing,
    ReaderStills,
)
from dualplane.media.environment import ONE_THREAD
from dualplane.media.frames.sizing import FrameSizing
from dualplane.schemas.codec import decode
from dualplane.schemas.errors import cause_and_fix
from dualplane.schemas.records.bookmarks import PlayedMark
from dualplane.schemas.site.cameras import CameraState, SourceOptions, is_video_camera
from dualplane.schemas.wire.frames import Origin

_STOP_TIMEOUT_S = 2.0
_LAST_REPORTS_S = 2.0
# Threads would not survive the fork. The allocator's arenas would only waste memory.
_ENVIRONMENT = ONE_THREAD | {"MALLOC_ARENA_MAX": "1"}
SILENT_S = 6.5
_START_S = 30.0
_FIRST_PAUSE_S = 0.5
_MOST_PAUSE_S = 4.0
_MOST_LOGIN_PAUSE_S = 30.0  # Cameras lock an account that is tried too often.
_MOST_AUTO_HARDWARE = 4  # Each reader on a GPU takes some hundred MB of the memory that models need.
_STEADY_S = 10.0
_FROZEN_RECONNECT_S = 60.0
_DIED = ReaderFailure(
    state="unreadable", reason="the process that decodes it ended; if this repeats, try another codec"
)
_CONNECTION_FIELDS = ("source", "username", "password", "transport", "verify_tls", "decode_on")
_FIXES_AFTER_WORKING = {
    "unreachable": "it worked with these settings until then, so check its power and its network, or restart it",
    "unauthorized": "it worked until then, so find out whether its password was changed or its account locked",
    "unreadable": "it worked with these settings until then, so restart it, or undo what was changed on it",
    "silent": "it worked with these settings until then, so check its network, or restart it",
}


class ReaderConnection:
    """The service's end of the socket to one reader process."""

    def __init__(self, incoming: asyncio.StreamReader, outgoing: asyncio.StreamWriter) -> None:
        self._incoming = incoming
        self._outgoing = outgoing
        self._length: int | None = None

    def resize(self, sizing: FrameSizing) -> None:
        if not self._outgoing.is_closing():
            self._outgoing.write(messages.length_prefixed(ReaderSizing(sizing=sizing)))

    async def receive(self) -> ReaderReport:
        """Loses nothing when it is cancelled. Raises `EOFError` or `OSError` if the reader has died."""
        if self._length is None:
            self._length = int.from_bytes(await self._incoming.readexactly(messages.LENGTH_BYTES))
        data, self._length = await self._incoming.readexactly(self._length), None
        message = decode(data, ReaderFrame, ReaderStills, ReaderLag, ReaderProgress, ReaderHeartbeat, ReaderFailure)
        assert isinstance(message, ReaderReport)
        return message

    async def finish(self, on_report: Callable[[ReaderHeartbeat], None]) -> None:
        """Ends the reader, which first reports the frames that it holds, and how far it has played."""
        with contextlib.suppress(EOFError, OSError, TimeoutError):
            self._outgoing.write_eof()
            async with asyncio.timeout(_LAST_REPORTS_S):
                while isinstance(report := await self.receive(), ReaderHeartbeat):
                    on_report(report)


class ReaderLauncher:
    """Starts reader processes through a fork server, which itself starts only with the first camera."""

    def __init__(self) -> None:
        self._forkserver: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._may_use_hardware: set[object] = set()
        """One for each reader that is free to choose."""

    @contextlib.asynccontextmanager
    async def connect(self, config: ReaderConfig) -> AsyncIterator[ReaderConnection]:
        """Leaving kills the reader. The config, with its password, goes through a socket."""
        with contextlib.ExitStack() as stack:
            ours, theirs = map(stack.enter_context, socket.socketpair())
            _keepalive, their_keepalive = map(stack.enter_context, socket.socketpair())
            with theirs, their_keepalive:
                socket.send_fds(self._control(), [b"r"], [theirs.fileno(), their_keepalive.fileno()])
            incoming, outgoing = await asyncio.open_unix_connection(sock=ours.dup())
            stack.callback(outgoing.transport.abort)
            if config.options.decode_on == "auto":
                if is_video_camera(config.options.source or "") and len(self._may_use_hardware) < _MOST_AUTO_HARDWARE:
                    self._may_use_hardware.add(outgoing)
                    stack.callback(self._may_use_hardware.remove, outgoing)
                else:
                    on_cpu = config.options.model_copy(update={"decode_on": "cpu"})
                    config = config.model_copy(update={"options": on_cpu})
            outgoing.write(messages.length_prefixed(config))
            yield ReaderConnection(incoming, outgoing)

    def close(self) -> None:
        if self._forkserver is None:
            return
        (process, control), self._forkserver = self._forkserver, None
        control.close()
        try:
            process.wait(_STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()

    def _control(self) -> socket.socket:
        if self._forkserver is None or self._forkserver[0].poll() is not None:
            self.close()
            control, theirs = socket.socketpair()
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "dualplane.media.cameras.forkserver"],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    env=os.environ | _ENVIRONMENT,
                    start_new_session=True,  # Ctrl-C is for the service, which then ends its readers.
                )
            control.setblocking(False)
            self._forkserver = (process, control)
        return self._forkserver[1]


def reason_after_working(failure: ReaderFailure) -> str:
    """The usual advice is for a first set-up, and would send people to look at settings that are right."""
    if any(each in failure.reason for each in (UNTRUSTED, HARDWARE_FIX, ENDED)):  # These come about by themselves.
        return failure.reason
    cause, fix = cause_and_fix(failure.reason, "")
    return f"{cause}; {_FIXES_AFTER_WORKING.get(failure.state, fix)}"


def _connects_alike(one: SourceOptions, other: SourceOptions) -> bool:
    return all(getattr(one, key) == getattr(other, key) for key in _CONNECTION_FIELDS)


def _config_of(options: SourceOptions, fps: float | None) -> ReaderConfig:
    """Only what the reader uses of a stream's settings, so that an edit of the others keeps the connection."""
    return ReaderConfig(options=SourceOptions(**dict(options)), fps=fps, motion_masks=options.motion_masks)


def pause_s(failures: int, state: CameraState, rng: random.Random) -> float:
    """Jittered, so that cameras that a switch took down together do not all come back at once."""
    most_s = _MOST_LOGIN_PAUSE_S if state == "unauthorized" else _MOST_PAUSE_S
    return min(_FIRST_PAUSE_S * 2.0 ** min(failures, 16), most_s) * rng.uniform(0.5, 1.0)


async def connect_once(
    launcher: ReaderLauncher,
    config: ReaderConfig,
    on_connect: Callable[[ReaderConnection], None] = lambda _: None,
    on_held: Callable[[ReaderHeartbeat], None] | None = None,
) -> AsyncGenerator[ReaderReport, None]:
    """One connection's reports. The last is a failure. If it is cancelled or silent, `on_held` gets the rest."""
    advice = "restart the camera" if config.options.transport == "tcp" else "try transport: tcp"
    silent = ReaderFailure(state="silent", reason=f"the connection is open, but the camera sends nothing; {advice}")
    try:
        async with launcher.connect(config) as connection:
            on_connect(connection)
            if (report := await _receive(connection, _START_S)) is None:
                yield _DIED
                return
            has_reported = False
            while isinstance(report, ReaderHeartbeat):
                yield report
                try:
                    report = await _receive(connection, SILENT_S)
                except asyncio.CancelledError:
                    if on_held:
                        await connection.finish(on_held)
                    raise
                if report is None and not has_reported:
                    yield silent
                    report = await _receive(connection, _START_S / 2)  # It may only be slow to start.
                has_reported = True
            if report is None and on_held:
                await connection.finish(on_held)
            yield report or silent
    except (EOFError, OSError):
        yield _DIED


async def _receive(connection: ReaderConnection, timeout_s: float) -> ReaderReport | None:
    # Twice, so that a stall of this process, with a report waiting, is not taken for the camera's.
    for wait_s in (timeout_s, 0.1):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait_s):
                return await connection.receive()
    return None


class Camera:
    """A live camera. While `run` runs, its frames and its changes of state go into `buffer`."""

    def __init__(
        self,
        launcher: ReaderLauncher,
        options: SourceOptions,
        fps: float | None,
        buffer: CameraBuffer,
        on_change: Callable[[], None],
    ) -> None:
        self.state: CameraState = "connecting"
        self.reason: str | None = None
        self.cpu_s = 0.0
        self.decoded_on: str | None = None
        self.is_behind = False
        """Its reader is too slow for it."""
        self.played: PlayedMark | None = None
        self.has_played_on = asyncio.Event()
        self.buffer = buffer
        self._launcher = launcher
        self._config = _config_of(options, fps)
        self._on_change = on_change
        self._worked_with: SourceOptions | None = None
        self._arrived = asyncio.Event()
        self._connection: asyncio.Timeout | None = None
        self._reader: ReaderConnection | None = None
        self._sizing: FrameSizing | None = None
        self._still = Origin(status="still")

    def resize(self, sizing: FrameSizing) -> None:
        before, self._sizing = self._sizing, sizing
        if self._reader and sizing != before:
            self._reader.resize(sizing)

    def configure(self, options: SourceOptions, fps: float | None) -> None:
        """Connects again at once, if these differ from what it has."""
        before, self._config = self._config, _config_of(options, fps)
        if self._config != before and self._connection and not self._connection.expired():
            self._connection.reschedule(0)

    async def run(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                try:
                    async with asyncio.timeout(None) as self._connection:
                        await self._stay_connected()
                finally:
                    self._connection = None

    async def sampled(self, seq: int) -> None:
        """Returns once the frame with this number has been put in the buffer."""
        while self.buffer.sampled <= seq:
            self._arrived.clear()
            await self._arrived.wait()

    async def _stay_connected(self) -> None:
        failures, rng = 0, random.Random()
        while True:
            started_s = time.monotonic()
            await self._follow_connection()
            failures = 0 if time.monotonic() - started_s > _STEADY_S else failures + 1
            await asyncio.sleep(pause_s(failures, self.state, rng))

    async def _follow_connection(self) -> None:
        known = {"frozen": self.state == "frozen", "sizing": self._sizing, "played": self.played}
        config = self._config.model_copy(update=known)
        on_connect = functools.partial(self._connected, config)
        cpu_before_s, moving_s, self.is_behind = self.cpu_s, time.monotonic(), False
        may_resume = (config.options.source or "").startswith("http")
        on_held = self._apply_report if config.options.motion or may_resume else None
        async with contextlib.aclosing(connect_once(self._launcher, config, on_connect, on_held)) as reports:
            async for report in reports:
                if isinstance(report, ReaderFailure):
                    self.decoded_on = None
                    has_worked = self._worked_with and _connects_alike(self._worked_with, config.options)
                    reason = reason_after_working(report) if has_worked else report.reason
                    if self._set_state(report.state, reason):
                        origin = Origin(status="offline", reason=reason, camera_state=report.state)
                        self._put(b"", time.time(), origin)
                    continue
                self.cpu_s = cpu_before_s + report.cpu_s
                self._worked_with = config.options if isinstance(report, ReaderFrame) else self._worked_with
                if isinstance(report, ReaderLag):
                    self.is_behind = report.is_behind
                self._apply_report(report)
                if self.state != "frozen":
                    moving_s = time.monotonic()
                elif time.monotonic() - moving_s > _FROZEN_RECONNECT_S:
                    return  # A new connection often gets a frozen camera going.

    def _connected(self, config: ReaderConfig, reader: ReaderConnection) -> None:
        self._reader = reader
        if self._sizing and self._sizing != config.sizing:
            reader.resize(self._sizing)

    def _apply_report(self, report: ReaderHeartbeat) -> None:
        if isinstance(report, ReaderFrame):
            self._add_frame(report)
        elif isinstance(report, ReaderStills):
            for captured_at in report.captured_at:
                self._put(b"", captured_at, self._still)
        elif isinstance(report, ReaderProgress) and report.played != self.played:
            self.played = report.played
            self.has_played_on.set()

    def _add_frame(self, frame: ReaderFrame) -> None:
        """A frozen camera's pictures go on too: it may be looking at a dark room."""
        self.decoded_on = frame.decoded_on
        is_frozen = bool(frame.frozen)
        if (frame.size, is_frozen) != (self._still.size, self._still.frozen):
            self._still = Origin(size=frame.size, status="still", frozen=is_frozen)
        changed = self._set_state("frozen" if frame.frozen else "online", frame.frozen)
        origin = Origin(
            size=frame.size,
            status=None if frame.image else "still",
            camera_state=self.state if changed else None,
            reason=self.reason if changed else None,
            frozen=is_frozen,
        )
        self._put(frame.image, frame.captured_at, origin)

    def _set_state(self, state: CameraState, reason: str | None) -> bool:
        changed, self.state, self.reason = state != self.state, state, reason
        if changed:
            self._on_change()
        return changed

    def _put(self, image: bytes, captured_at: float, origin: Origin) -> None:
        self.buffer.put(image, captured_at, origin, time.monotonic())
        self._arrived.set()
