"""The frames of a camera's run that the broker does not have yet: first those on disk, then those in memory."""

import asyncio
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from dualplane.ingest.spool import Spool
from dualplane.media.cameras.backlog import BufferedFrame, CameraBuffer
from dualplane.runtime.delivery.producer import Producer

T = TypeVar("T")

_SAVE_PERIOD_S = 0.2


class UnsentFrames:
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
