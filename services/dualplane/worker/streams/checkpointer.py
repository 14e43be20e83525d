"""Keeps a stream's checkpoint on the broker: at once when an outcome waits for it, and else every second."""

import asyncio
from collections.abc import Awaitable, Callable

from dualplane.runtime.data.plane import Consumer
from dualplane.runtime.service.timing import backoff, wait_for_any
from dualplane.schemas.codec import encode
from dualplane.schemas.errors import DualplaneError
from dualplane.schemas.wire.checkpoint import Tracking
from dualplane.worker.streams.result_queue import ResultQueue

_PERIOD_S = 1.0


class Checkpointer:
    """Saves one stream's checkpoint through the consumer that holds its lease."""

    def __init__(
        self,
        results: ResultQueue,
        consumer: Consumer,
        on_saved: Callable[[Tracking], None],
        on_trouble: Callable[[], None] = lambda: None,
        send_pictures: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self.consumer = consumer
        self.trouble: str | None = None
        self._results = results
        self._on_saved = on_saved
        self._on_trouble = on_trouble
        self._send_pictures = send_pictures
        self._due = asyncio.Event()
        self._urgent = asyncio.Event()
        self._lock = asyncio.Lock()
        self._released = False
        self.save_soon()  # The last owner's says that it let go, which must not excuse our crash.

    def check(self) -> None:
        """The results may have changed."""
        if self._results.unsaved or self._results.lacks_events:
            self.save_soon()
        elif self._results.needs_saving:
            self._due.set()

    def save_soon(self) -> None:
        self._due.set()
        self._urgent.set()

    async def run(self) -> None:
        pauses = backoff()
        while True:
            await self._due.wait()
            if not self._urgent.is_set():
                await wait_for_any(self._urgent, timeout_s=_PERIOD_S)
            if await self.save():
                pauses = backoff()
            else:
                await asyncio.sleep(next(pauses))

    async def save(
        self, *, released: bool = False, unchecked: Callable[[bytes], Awaitable[None]] | None = None
    ) -> bool:
        """Once it is `released`, nothing more is saved.

        `unchecked` writes without asking whether the lease still holds. On a full link that answer waits behind the
        frames, and so would the next owner. It will do when no outcome is left to publish.
        """
        async with self._lock:
            if self._released or self.consumer.lost.is_set():
                return False
            self._released = released
            if not await self._publish_pictures():  # First: after a crash, nobody has the images of saved events.
                return False
            checkpoint = self._results.checkpoint(released=released)
            write = unchecked if unchecked and not self._results.unpublished else self.consumer.save_checkpoint
            try:
                await write(encode(checkpoint))
            except DualplaneError as error:
                self._note_trouble(f"its tracks cannot be saved: {error}")
                return False
            self.trouble = None
            self._results.note_saved(checkpoint)
            self._due.clear()
            self._urgent.clear()
            self._on_saved(checkpoint.tracking)
            self.check()
            return True

    async def _publish_pictures(self) -> bool:
        """True if none waits, and the lease still holds."""
        if self._send_pictures and self._results.pictures.waiting:
            try:
                await self._send_pictures()
            except DualplaneError as error:
                self._note_trouble(f"its events wait for their pictures: {error}")
                return False
        return not self.consumer.lost.is_set()

    def _note_trouble(self, trouble: str) -> None:
        self.trouble = trouble
        self.save_soon()
        self._on_trouble()
