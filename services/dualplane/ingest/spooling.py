"""Sends cameras' frames in order through outages of the broker, keeping on disk those that have to wait."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

from dualplane.ingest.spool import Spool, adopt_spools
from dualplane.media.cameras.buffer import BufferedFrame, CameraBuffer
from dualplane.runtime.control.store import Store
from dualplane.runtime.data.brokers import DataPlanes
from dualplane.runtime.delivery.producer import DirectRunManager, OutgoingFrame, Producer
from dualplane.runtime.service.base import Spawn
from dualplane.runtime.service.timing import backoff, wait_until, wall_s
from dualplane.schemas.control.heartbeat import SpoolReport
from dualplane.schemas.errors import DualplaneError, NotFound
from dualplane.schemas.records.bookmarks import SpoolState
from dualplane.schemas.records.cluster import StreamRecord
from dualplane.schemas.site.spec import Delivery
from dualplane.schemas.wire.frames import SendPosition
from dualplane.schemas.wire.queues import Queue, frame_queue

log = logging.getLogger(__name__)

T = TypeVar("T")

_SAVE_PERIOD_S = 0.2
_ADOPT_PERIOD_S = 2.0


class SendQueue:
    """The frames of a camera's run that the broker does not have yet: first those on disk, then those in memory.

    While the broker keeps up, nothing is written. A live run's spool takes no frames, and only counts them.
    """

    def __init__(self, spool: Spool) -> None:
        self.spool = spool
        self.lossless = spool.state.delivery == "lossless"
        self.buffer = CameraBuffer(live=not self.lossless, on_put=self._start_timer)
        self.buffer.sampled = max(spool.state.sampled, spool.state.sent, spool.newest + 1)
        self.buffer.sampled_at = spool.state.sampled_at
        self.sent = spool.state.sent
        self._sending: list[BufferedFrame] = []
        self._timer: asyncio.TimerHandle | None = None
        self._is_behind = asyncio.Event()
        """Set by the timer, which a broker that keeps up never lets run out."""
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="spool")

    @property
    def unsent(self) -> int:
        return self.buffer.sampled - self.sent

    async def send_next(self, producer: Producer) -> None:
        """Needs a frame that is `unsent`. If it raises or is cancelled, the next call goes on with the same frames."""
        frames = self._sending = self._sending or await self._take()
        sent = frames[-1].seq + 1 if frames else self.buffer.sampled
        if not frames:
            producer.skip_to(sent)
            await producer.report_skipped(self.buffer.sampled_at)
        elif unnumbered := [each for each in frames if each.seq >= producer.sent]:
            await producer.send_many(
                OutgoingFrame(each.image, None, each.captured_at, each.origin, each.seq) for each in unnumbered
            )
        else:
            await producer.flush()
        self.sent, self._sending = sent, []
        if self._timer and not self.unsent:
            self._timer.cancel()
            self._timer = None
            self._is_behind.clear()
        if self.spool.has_unsent:
            await self._on_disk(self.spool.release, self.sent)

    async def keep_saving(self, room_bytes: Callable[[], int]) -> None:
        if self.lossless:  # At once, so that a disk that will not do is known before it is needed.
            await self.save(room_bytes())
        while True:
            if not (self._is_behind.is_set() or self.spool.has_unsent or self.spool.error):
                await self._is_behind.wait()
                await self.save(room_bytes())
            sampled = self.buffer.sampled
            await asyncio.sleep(_SAVE_PERIOD_S)
            if self.sent < sampled or self.spool.has_unsent or self.spool.error:
                await self.save(room_bytes())

    async def save(self, room_bytes: int) -> None:
        await self._on_disk(self._saving(room_bytes))
        self.buffer.forget(before=self.spool.newest + 1)

    async def close(self, room_bytes: int, *, discard: bool = False) -> None:
        """It is carried out even if the wait for it is cancelled."""
        if not discard and (self.unsent or self.spool.has_unsent):
            self._thread.submit(self._saving(room_bytes))
        closed = self._on_disk(lambda: self.spool.close(discard=discard))
        self._thread.shutdown(wait=False)
        await asyncio.shield(closed)

    def _start_timer(self) -> None:
        self._timer = self._timer or asyncio.get_running_loop().call_later(_SAVE_PERIOD_S, self._is_behind.set)

    def _saving(self, room_bytes: int) -> Callable[[], None]:
        sent, sampled, sampled_at = self.sent, self.buffer.sampled, self.buffer.sampled_at
        waiting = [*self._sending, *self.buffer.waiting] if self.lossless else []

        def save() -> None:
            self.spool.release(sent)
            self.spool.save(sampled, sampled_at, waiting, room_bytes)

        return save

    async def _take(self) -> list[BufferedFrame]:
        """One image, or a run of frames that have none. Empty if all that are unsent were skipped."""
        looked_at = -1
        while self.sent <= self.spool.newest > looked_at:  # More may be saved while it reads.
            looked_at = self.spool.newest
            if frame := await self._on_disk(self.spool.first, self.sent):
                return [frame]
        self.buffer.forget(before=self.sent)
        if without_images := self.buffer.take_without_images():
            return without_images
        return [frame] if (frame := self.buffer.take()) else []

    def _on_disk(self, work: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)


class SpoolSettings(NamedTuple):
    """Where spools are kept, and how large they may grow."""

    folder: Path
    size_bytes: int
    """For each camera, over all its runs."""


class _Deleted(NotFound):
    """The stream is gone, and not just its queue."""


class _StoredRunManager(DirectRunManager):
    """The stream may have been edited or deleted since its frames were spooled."""

    def __init__(self, stream: str, queue: Queue, planes: DataPlanes, store: Store) -> None:
        super().__init__(stream, queue, planes)
        self._store = store

    async def locate(self) -> Queue:
        await self._store.refresh()
        if (record := self._store.records.of(StreamRecord).get(self._stream)) is None:
            raise _Deleted(f"{self._stream} was deleted")
        return frame_queue(self._stream, record.spec.delivery)


class SpoolManager:
    """A service's spools. It sends those whose run has ended, whoever wrote them and whoever reads the camera now."""

    def __init__(self, settings: SpoolSettings, planes: DataPlanes, store: Store, spawn: Spawn) -> None:
        self._folder, self._size_bytes = settings
        self._planes = planes
        self._store = store
        self._spawn = spawn
        self._open: list[SendQueue] = []
        self._ended: dict[str, list[SendQueue]] = {}
        """By stream, oldest first. Each stream here has a task that sends them."""
        self._adopting = asyncio.Lock()

    def room_bytes(self, stream: str) -> int:
        return self._size_bytes - sum(spool.size_bytes for spool in self._of(stream))

    def report(self, stream: str) -> SpoolReport:
        spools = self._of(stream)
        return SpoolReport(
            frames=sum(spool.frames for spool in spools),
            size_bytes=sum(spool.size_bytes for spool in spools),
            max_bytes=self._size_bytes,
            trouble=spools[-1].error if spools else None,
        )

    def problems(self) -> Iterator[str]:
        """Leaves out the streams that are read here, whose own reports say it."""
        read_here = {each.spool.state.stream for each in self._open}
        for stream in self._ended:
            if stream not in read_here and (frames := self.report(stream).frames):
                yield f"{frames} earlier frames of {stream} wait on its disk; keep it running until they are sent"

    @contextlib.asynccontextmanager
    async def opened(self, stream: str, run: str, delivery: Delivery) -> AsyncIterator[SendQueue]:
        await asyncio.shield(self._spawn(self._adopt()))  # Or what it has locked would have no owner.
        state = SpoolState(stream=stream, run=run, delivery=delivery, opened_at=wall_s())
        send_queue = SendQueue(Spool(self._folder, state))
        self._open.append(send_queue)
        try:
            yield send_queue
        finally:
            room_bytes = self.room_bytes(stream)
            self._open.remove(send_queue)
            await send_queue.close(room_bytes)

    async def earlier_runs_sent(self, stream: str) -> None:
        """Waits for as long as they take."""
        await wait_until(lambda: stream not in self._ended, float("inf"), poll_s=0.05)

    async def keep_adopting(self) -> None:
        while True:
            await self._adopt()
            await asyncio.sleep(_ADOPT_PERIOD_S)

    def _of(self, stream: str) -> list[Spool]:
        send_queues = (*self._ended.get(stream, ()), *self._open)
        return [each.spool for each in send_queues if each.spool.state.stream == stream]

    async def _adopt(self) -> None:
        async with self._adopting:
            found = await asyncio.to_thread(lambda: list(adopt_spools(self._folder)))
            for spool in sorted(found, key=lambda each: each.state.opened_at):
                if (stream := spool.state.stream) not in self._ended:
                    self._ended[stream] = []
                    self._spawn(self._send_ended(stream))
                self._ended[stream].append(SendQueue(spool))

    async def _send_ended(self, stream: str) -> None:
        send_queues = self._ended[stream]
        try:
            while send_queues:
                try:
                    await self._send(send_queues[0])
                except _Deleted:
                    log.warning("%s was deleted, and %d of its frames with it", stream, send_queues[0].unsent)
                await send_queues.pop(0).close(0, discard=True)
        finally:
            del self._ended[stream]
            await asyncio.gather(*(send_queue.close(0) for send_queue in send_queues))

    async def _send(self, send_queue: SendQueue) -> None:
        """Without the lease, which is the present run's. The lock on the spool keeps other senders out."""
        state, pauses = send_queue.spool.state, backoff(0.2, max_s=5.0)
        queue = frame_queue(state.stream, state.delivery)
        run_manager = _StoredRunManager(state.stream, queue, self._planes, self._store)
        producer = Producer(state.stream, queue, self._planes, run_manager, exclusive=False)
        producer.resume(SendPosition(run=state.run, next_seq=send_queue.sent))
        producer.begin_leg()
        if not send_queue.unsent:
            return
        async with contextlib.aclosing(producer):
            while send_queue.unsent:
                try:
                    await send_queue.send_next(producer)
                except _Deleted:
                    raise
                except DualplaneError as error:
                    log.warning("the spool of %s waits: %s", state.stream, error, extra={"stream": state.stream})
                    await asyncio.sleep(next(pauses))
