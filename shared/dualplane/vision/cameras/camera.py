"""One camera, for ever: connects again and again, and says what state it is in."""

import asyncio
import contextlib
import random
import time
from collections.abc import AsyncGenerator, Callable

from dualplane.schemas.cameras import CameraState, SourceOptions
from dualplane.schemas.frames import Origin
from dualplane.vision.cameras.backlog import Backlog, Sighting
from dualplane.vision.cameras.messages import Order, Picture, Pulse, Trouble
from dualplane.vision.cameras.readers import Link, Readers

SILENT_S = 6.5
_START_S = 30.0
_FIRST_PAUSE_S = 0.5
_MOST_PAUSE_S = 4.0
_MOST_LOGIN_PAUSE_S = 30.0  # Cameras lock an account that is tried too often.
_STEADY_S = 10.0
_THAW_S = 60.0
_DIED = Trouble(state="unreadable", reason="the process that decodes it ended; if this repeats, try another codec")


def pause_s(failures: int, state: CameraState, chance: random.Random) -> float:
    """Jittered, so that cameras that a switch took down together do not all come back at once."""
    most_s = _MOST_LOGIN_PAUSE_S if state == "unauthorized" else _MOST_PAUSE_S
    return min(_FIRST_PAUSE_S * 2.0 ** min(failures, 16), most_s) * chance.uniform(0.5, 1.0)


async def connect_once(readers: Readers, order: Order) -> AsyncGenerator[Pulse | Trouble, None]:
    """The reports of one connection. The last is always trouble."""
    advice = "restart the camera" if order.options.transport == "tcp" else "try transport: tcp"
    silent = Trouble(state="silent", reason=f"the connection is open, but the camera sends nothing; {advice}")
    try:
        async with readers.reading(order) as link:
            if (report := await _receive(link, _START_S)) is None:
                yield _DIED
                return
            heard = False
            while isinstance(report, Pulse):
                yield report
                if (report := await _receive(link, SILENT_S)) is None and not heard:
                    yield silent
                    report = await _receive(link, _START_S / 2)  # It may only be slow to start.
                heard = True
            yield report or silent
    except (EOFError, OSError):
        yield _DIED


async def _receive(link: Link, timeout_s: float) -> Pulse | Trouble | None:
    # Twice, so that a stall of this process, with a report waiting, is not taken for the camera's.
    for wait_s in (timeout_s, 0.1):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait_s):
                return await link.receive()
    return None


class Camera:
    """`run` must be running for `next_sighting` to return."""

    def __init__(
        self, readers: Readers, options: SourceOptions, fps: float | None, *, live: bool, on_change: Callable[[], None]
    ) -> None:
        self.state: CameraState = "connecting"
        self.reason: str | None = None
        self.cpu_s = 0.0
        self.backlog = Backlog(live=live)
        self._readers = readers
        self._order = Order(options=SourceOptions(**dict(options)), fps=fps)
        self._on_change = on_change
        self._arrived = asyncio.Event()

    async def run(self) -> None:
        failures, chance = 0, random.Random()
        while True:
            started_s = time.monotonic()
            await self._follow_connection()
            failures = 0 if time.monotonic() - started_s > _STEADY_S else failures + 1
            await asyncio.sleep(pause_s(failures, self.state, chance))

    async def next_sighting(self) -> Sighting:
        while (sighting := self.backlog.take()) is None:
            self._arrived.clear()
            await self._arrived.wait()
        return sighting

    async def _follow_connection(self) -> None:
        order = self._order.model_copy(update={"frozen": self.state == "frozen"})
        cpu_before_s, moving_s = self.cpu_s, time.monotonic()
        async with contextlib.aclosing(connect_once(self._readers, order)) as reports:
            async for report in reports:
                if isinstance(report, Trouble):
                    if self._enter(report.state, report.reason):
                        origin = Origin(status="offline", reason=report.reason, camera_state=report.state)
                        self._put(Sighting(b"", time.time(), origin))
                    continue
                self.cpu_s = cpu_before_s + report.cpu_s
                if isinstance(report, Picture):
                    self._pass_on(report)
                if self.state != "frozen":
                    moving_s = time.monotonic()
                elif time.monotonic() - moving_s > _THAW_S:
                    return  # A new connection often gets a frozen camera going.

    def _pass_on(self, picture: Picture) -> None:
        """A frozen camera's pictures go on too: it may be looking at a dark room."""
        changed = self._enter("frozen" if picture.frozen else "online", picture.frozen)
        origin = Origin(
            size=picture.size,
            status=None if picture.image else "still",
            camera_state=self.state if changed else None,
            reason=self.reason if changed else None,
        )
        self._put(Sighting(picture.image, picture.captured_at, origin))

    def _enter(self, state: CameraState, reason: str | None) -> bool:
        changed, self.state, self.reason = state != self.state, state, reason
        if changed:
            self._on_change()
        return changed

    def _put(self, sighting: Sighting) -> None:
        self.backlog.put(sighting, time.monotonic())
        self._arrived.set()
