"""What the publishers of cameras, recordings and jobs have in common: state, retries and cost."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from dualplane.media.frames.sizing import sizing_for
from dualplane.runtime.data.brokers import DataPlanes
from dualplane.runtime.delivery.producer import DirectRunManager, Producer
from dualplane.runtime.service.timing import backoff
from dualplane.schemas.control.heartbeat import StreamReport, StreamState
from dualplane.schemas.control.messages import StreamAssignment
from dualplane.schemas.errors import DualplaneError, Unavailable
from dualplane.schemas.wire.frames import Origin
from dualplane.schemas.wire.queues import frame_queue

log = logging.getLogger(__name__)

_WINDOW_S = 5.0


@dataclass(repr=False)  # Or it would show logins and tokens.
class SourcePublisher:
    """Publishes one source's frames into its stream, and starts again after a failure."""

    assignment: StreamAssignment
    _planes: DataPlanes

    def __post_init__(self) -> None:
        self.stream = self.assignment.stream
        self._queue = frame_queue(self.stream, self.assignment.spec.delivery)
        self._log = logging.LoggerAdapter(log, {"stream": self.stream})
        self._state: StreamState = "starting"
        self._reason: str | None = None
        self._sending = 0
        self._preview_px = 0
        self._sizing = sizing_for(self.assignment)

    @property
    def skipped(self) -> int:
        """How many frames were skipped because the broker was slow."""
        return 0

    def reconfigure(self, assignment: StreamAssignment) -> bool:
        """Applies an edit while it runs. False if that takes a new publisher."""
        old, new = self.assignment.spec, assignment.spec
        if (new.source, new.delivery) != (old.source, old.delivery):
            return False
        self.assignment = assignment
        self._resize()
        return True

    def set_preview(self, side_px: int) -> None:
        """Someone watches previews of this size, or with 0 nobody does."""
        if side_px != self._preview_px:
            self._preview_px = side_px
            self._resize()

    def _resize(self) -> None:
        self._sizing = sizing_for(self.assignment, self._preview_px)

    def report(self) -> StreamReport:
        epoch = self.assignment.epoch
        return StreamReport(stream=self.stream, epoch=epoch, state=self._state, reason=self._reason, held=self._sending)

    async def run(self) -> None:
        stream, queue = self.stream, self._queue
        for pause_s in backoff(0.2, max_s=5.0):
            producer = Producer(stream, queue, self._planes, DirectRunManager(stream, queue, self._planes))
            try:
                async with contextlib.aclosing(producer):
                    await self._publish(producer)
            except DualplaneError as error:
                if str(error) != self._reason:
                    self._log.warning("%s has no source, and will be retried: %s", stream, error)
                self._state, self._reason = "failed", str(error)
                await asyncio.sleep(pause_s)
            else:
                self._state = "finished"
                return

    async def _publish(self, producer: Producer) -> None:
        raise NotImplementedError

    async def _announce(self, run: str) -> None:
        """Tells subscribers that a run opens."""
        await DirectRunManager(self.stream, self._queue, self._planes, lambda: run).open_run()

    async def _send(
        self, producer: Producer, image: bytes, origin: Origin | None, meta: Mapping[str, object], captured_at: float
    ) -> None:
        seq = producer.sent
        await self._retry_while_down(
            lambda: producer.flush() if producer.sent > seq else producer.send(image, meta, captured_at, origin)
        )

    async def _retry_while_down(self, attempt: Callable[[], Awaitable[object]]) -> None:
        """Tries for as long as the broker is out of reach."""
        for pause_s in backoff():
            self._sending += 1
            try:
                await attempt()
            except Unavailable as outage:
                self._state, self._reason = "failed", str(outage)
                await asyncio.sleep(pause_s)
            else:
                self._state, self._reason = "running", None
                return
            finally:
                self._sending -= 1


class CoreMeter:
    """Measures the cores that reading a source takes, over the last whole window. Pure."""

    def __init__(self) -> None:
        self._start: tuple[float, float] | None = None
        self._cores: float | None = None

    def cores(self, cpu_s: float, now_s: float, *, reading: bool) -> float | None:
        """The last figure stays while the source is down, so that its cores are still reserved when it returns."""
        if not reading or self._start is None:
            self._start = (cpu_s, now_s) if reading else None
        elif now_s - self._start[1] >= _WINDOW_S:
            self._cores = round((cpu_s - self._start[0]) / (now_s - self._start[1]), 4)
            self._start = (cpu_s, now_s)
        return self._cores
