"""A service's spools. It sends on those whose run has ended, whoever wrote them and whoever reads the camera now."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

from dualplane.ingest.spool import Spool, adopt_spools
from dualplane.media.cameras.buffer import BufferedFrame, CameraBuffer
from dualplane.runtime.control.store import Store
from dualplane.runtime.data.brokers import DataPlanes
from dualplane.runtime.delivery.producer import DirectRunManager, Producer
from dualplane.runtime.service.base import Spawn
from dualplane.runtime.service.timing import backoff, wait_until, wall_s
from dualplane.schemas.control.spool import SpoolReport, SpoolState
from dualplane.schemas.errors import DualplaneError, NotFound
from dualplane.schemas.records.cluster import StreamRecord
from dualplane.schemas.site.spec import Delivery
from dualplane.schemas.wire.frames import SendPosition
from dualplane.schemas.wire.queues import Queue, frame_queue

log = logging.getLogger(__name__)

T = TypeVar("T")

_SAVE_PERIOD_S = 0.2


class SendQueue:
    """While the broker keeps up, nothing is written. A live run's spool takes no frames, and only counts them."""

    def __init__(self, spool: Spool) -> None:
        self.spool = spool
        self.lossless = spool.state.delivery == "lossless"
        self.backlog = CameraBuffer(live=not self.lossless)
        self.backlog.sampled = max(spool.state.sampled, spool.state.sent, spool.newest + 1)
        self.backlog.sampled_at = spool.state.sampled_at
        self.sent = spool.state.sent
        self._sending: BufferedFrame | None = None
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="spool")

    @property
    def unsent(self) -> int:
        return self.backlog.sampled - self.sent

    async def send_next(self, producer: Producer) -> None:
        """Needs a frame that is `unsent`. If it raises or is cancelled, the next call goes on with the same frame."""
        sighting = self._sending = self._sending or await self._take()
        sent = sighting.seq + 1 if sighting else self.backlog.sampled
        if sighting is None:
            producer.skip_to(sent)
            await producer.report_skipped(self.backlog.sampled_at)
        elif sighting.seq < producer.sent:
            await producer.flush()
        else:
            producer.skip_to(sighting.seq)
            await producer.send(sighting.image, None, sighting.captured_at, sighting.origin)
        self.sent, self._sending = sent, None
        if self.spool.is_owing:
            await self._on_disk(functools.partial(self.spool.release, self.sent))

    async def keep_saving(self, room_bytes: Callable[[], int]) -> None:
        if self.lossless:  # At once, so that a disk that will not do is known before it is needed.
            await self.save(room_bytes())
        while True:
            sampled = self.backlog.sampled
            await asyncio.sleep(_SAVE_PERIOD_S)
            if self.sent < sampled or self.spool.is_owing or self.spool.trouble:
                await self.save(room_bytes())

    async def save(self, room_bytes: int) -> None:
        await self._on_disk(self._saving(room_bytes))
        self.backlog.forget(before=self.spool.newest + 1)

    async def close(self, room_bytes: int, *, discard: bool = False) -> None:
        """It is carried out even if the wait for it is cancelled."""
        if not discard and (self.unsent or self.spool.is_owing):
            self._thread.submit(self._saving(room_bytes))
        closed = self._on_disk(functools.partial(self.spool.close, discard=discard))
        self._thread.shutdown(wait=False)
        await asyncio.shield(closed)

    def _saving(self, room_bytes: int) -> Callable[[], None]:
        sent, sampled, sampled_at = self.sent, self.backlog.sampled, self.backlog.sampled_at
        waiting = [each for each in (self._sending, *self.backlog.waiting) if each and self.lossless]

        def save() -> None:
            self.spool.release(sent)
            self.spool.save(sampled, sampled_at, waiting, room_bytes)

        return save

    async def _take(self) -> BufferedFrame | None:
        """None if all that are unsent were skipped."""
        looked_at = -1
        while self.sent <= self.spool.newest > looked_at:  # More may be saved while it reads.
            looked_at = self.spool.newest
            if sighting := await self._on_disk(functools.partial(self.spool.first, self.sent)):
                return sighting
        self.backlog.forget(before=self.sent)
        return self.backlog.take()

    def _on_disk(self, work: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._thread, work)


_LOOK_PERIOD_S = 2.0


class SpoolSettings(NamedTuple):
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
    def __init__(self, settings: SpoolSettings, planes: DataPlanes, store: Store, spawn: Spawn) -> None:
        self._size_bytes = settings.size_bytes
        self._folder = settings.folder
        self._planes = planes
        self._store = store
        self._spawn = spawn
        self._open: list[SendQueue] = []
        self._ended: dict[str, list[SendQueue]] = {}
        """By stream, oldest first. Each stream here has a task that sends them."""
        self._looking = asyncio.Lock()

    def room_bytes(self, stream: str) -> int:
        return self._size_bytes - sum(spool.size_bytes for spool in self._of(stream))

    def report(self, stream: str) -> SpoolReport:
        spools = self._of(stream)
        return SpoolReport(
            frames=sum(spool.frames for spool in spools),
            size_bytes=sum(spool.size_bytes for spool in spools),
            max_bytes=self._size_bytes,
            trouble=spools[-1].trouble if spools else None,
        )

    def problems(self) -> Iterator[str]:
        """A stream that is read here tells of its own."""
        read_here = {each.spool.state.stream for each in self._open}
        for stream in self._ended:
            if stream not in read_here and (frames := self.report(stream).frames):
                yield f"{frames} earlier frames of {stream} wait on its disk; keep it running until they are sent"

    @contextlib.asynccontextmanager
    async def opened(self, stream: str, run: str, delivery: Delivery) -> AsyncIterator[SendQueue]:
        await asyncio.shield(self._spawn(self._look()))  # Or what it has locked would have no owner.
        outbox = SendQueue(
            Spool(self._folder, SpoolState(stream=stream, run=run, delivery=delivery, opened_at=wall_s()))
        )
        self._open.append(outbox)
        try:
            yield outbox
        finally:
            room_bytes = self.room_bytes(stream)
            self._open.remove(outbox)
            await outbox.close(room_bytes)

    async def earlier_runs_sent(self, stream: str) -> None:
        """For as long as they take."""
        await wait_until(lambda: stream not in self._ended, float("inf"), poll_s=0.05)

    async def keep_looking(self) -> None:
        while True:
            await self._look()
            await asyncio.sleep(_LOOK_PERIOD_S)

    def _of(self, stream: str) -> list[Spool]:
        outboxes = (*self._ended.get(stream, ()), *self._open)
        return [each.spool for each in outboxes if each.spool.state.stream == stream]

    async def _look(self) -> None:
        async with self._looking:
            found = await asyncio.to_thread(lambda: list(adopt_spools(self._folder)))
            for spool in sorted(found, key=lambda each: each.state.opened_at):
                if (stream := spool.state.stream) not in self._ended:
                    self._ended[stream] = []
                    self._spawn(self._send_ended(stream))
                self._ended[stream].append(SendQueue(spool))

    async def _send_ended(self, stream: str) -> None:
        outboxes = self._ended[stream]
        try:
            while outboxes:
                try:
                    await self._send(outboxes[0])
                except _Deleted:
                    log.warning("%s was deleted, and %d of its frames with it", stream, outboxes[0].unsent)
                await outboxes.pop(0).close(0, discard=True)
        finally:
            del self._ended[stream]
            await asyncio.gather(*(outbox.close(0) for outbox in outboxes))

    async def _send(self, outbox: SendQueue) -> None:
        """Without the lease, which is the present run's. The lock on the spool keeps other senders out."""
        state, pauses = outbox.spool.state, backoff(0.2, most_s=5.0)
        queue = frame_queue(state.stream, state.delivery)
        run_manager = _StoredRunManager(state.stream, queue, self._planes, self._store)
        producer = Producer(state.stream, queue, self._planes, run_manager, exclusive=False)
        producer.resume(SendPosition(run=state.run, next_seq=outbox.sent))
        producer.begin_leg()
        if not outbox.unsent:
            return
        async with contextlib.aclosing(producer):
            while outbox.unsent:
                try:
                    await outbox.send_next(producer)
                except _Deleted:
                    raise
                except DualplaneError as error:
                    log.warning("the spool of %s waits: %s", state.stream, error, extra={"stream": state.stream})
                    await asyncio.sleep(next(pauses))
