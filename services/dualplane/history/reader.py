"""Moves what waits in one history queue, on one broker, into the database."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Sequence

from dualplane.history.batches import StoredBatch
from dualplane.runtime.data.plane import Consumer, DataPlane, Delivered, Locked, Missing
from dualplane.runtime.service.timing import backoff, first_to_end, now_s, wait_for_any, wall_s
from dualplane.schemas.errors import DualplaneError
from dualplane.schemas.limits import MIB
from dualplane.schemas.wire.queues import HistoryKind, history_queue

log = logging.getLogger(__name__)

_PREFETCH: dict[HistoryKind, int] = {"events": 512, "reports": 64, "pictures": 64}
_BATCH_BYTES = 2 * MIB
_MOST_PAUSE_S = 2.0
_RECOUNT_S = 1.0
_SLOW_S = 5.0
"""A write that takes longer puts the reader behind."""


class QueueReader:
    """Stores the queue's messages in batches while it has the lease, and knows how far it has got."""

    def __init__(
        self,
        tenant: str,
        kind: HistoryKind,
        data: DataPlane,
        save: Callable[[Sequence[bytes]], Awaitable[StoredBatch]],
        is_database_down: Callable[[], bool],
    ) -> None:
        """`save` returns once the batch is committed, however long that takes."""
        self.tenant = tenant
        self.kind = kind
        self.backlog = 0
        """Messages that it knows to be waiting, beyond the usual few that have just come."""
        self.failure: DualplaneError | None = None
        """Why it has no lease. `Locked` if another service has."""
        self._failing_since_s = 0.0
        self._queue = history_queue(tenant, kind)
        self._data = data
        self._save = save
        self._is_database_down = is_database_down
        self._is_reading = False
        self._read_until = 0.0

    @property
    def failing_s(self) -> float:
        return now_s() - self._failing_since_s if self.failure else 0.0

    @property
    def is_cut_off(self) -> bool:
        return self.failure is not None and not isinstance(self.failure, Locked)

    @property
    def is_behind(self) -> bool:
        return self.backlog > 0 or not self._is_reading

    @property
    def read_until(self) -> float:
        """The Unix time up to which all that was sent here is stored. 0 if it has not got anywhere yet."""
        return self._read_until if self.is_behind else wall_s()

    async def run(self) -> None:
        pauses = backoff(max_s=_MOST_PAUSE_S)
        while True:
            try:
                await self._read_under_lease()
                pauses = backoff(max_s=_MOST_PAUSE_S)
            except DualplaneError as error:
                if type(error) is not type(self.failure):
                    log.debug("cannot read the %s of tenant %s: %s", self.kind, self.tenant, error)
                    self._failing_since_s = now_s()
                self.failure = error
                await self._follow_holder()
            await asyncio.sleep(next(pauses))

    async def _follow_holder(self) -> None:
        """Another service may write to the same database, and then we are as far as it is."""
        if isinstance(self.failure, Locked):
            with contextlib.suppress(DualplaneError):
                depth = await self._data.backlog(self._queue)
                self._note(is_reading=depth.has_consumer, backlog=depth.waiting)
                return
        self._note(is_reading=False, backlog=0 if isinstance(self.failure, Missing) else self.backlog)

    async def _read_under_lease(self) -> None:
        held, arrived = deque[Delivered](), asyncio.Event()  # The prefetch bounds it.

        def receive(delivered: Delivered) -> None:
            held.append(delivered)
            arrived.set()

        consumer = await self._data.consume(self._queue, receive, prefetch=_PREFETCH[self.kind])
        try:
            self.failure = None
            self._note(is_reading=True, backlog=consumer.backlog)
            while not consumer.lost.is_set():
                arrived.clear()
                if held:
                    await self._store_next(held, consumer)
                else:
                    await wait_for_any(arrived, consumer.lost, timeout_s=_RECOUNT_S if self.backlog else None)
                    if not held and not consumer.lost.is_set():  # The broker has shed some that we had counted.
                        self._note(is_reading=True, backlog=(await self._data.backlog(self._queue)).waiting)
        finally:
            self._note(is_reading=False, backlog=self.backlog)
            await consumer.close()

    async def _store_next(self, held: deque[Delivered], consumer: Consumer) -> None:
        is_crowded, batch, size = len(held) >= _PREFETCH[self.kind] // 2, [], 0
        if is_crowded:
            self._note(is_reading=True, backlog=max(self.backlog, len(held)))
        while held and size < _BATCH_BYTES:
            batch.append(held.popleft())
            size += len(batch[-1].body)

        async def save() -> None:
            stored = await self._save([each.body for each in batch])
            self._read_until = max(self._read_until, min(stored.latest, wall_s()))

        await first_to_end(save(), self._watch_write(consumer, len(batch)))
        await consumer.ack(batch[-1].tag)  # Last: a crash above repeats the batch instead of losing it.
        if self.backlog and not consumer.lost.is_set():
            waiting = (await self._data.backlog(self._queue)).waiting
            self.backlog = max(self.backlog - len(batch), waiting and waiting + len(held))

    async def _watch_write(self, consumer: Consumer, held: int) -> None:
        """Lets go while the database is down, since a broker can neither shed nor free its disk behind a held message.

        The write goes on from our copy, and the store knows a repeat. Slowness is no reason, or we might never get to
        acknowledge anything.
        """
        began = self.read_until
        while True:
            await asyncio.sleep(_SLOW_S)
            self._read_until, self.backlog = began, max(self.backlog, held)
            if self._is_database_down() and not consumer.lost.is_set():
                await consumer.close()
            if consumer.lost.is_set():
                with contextlib.suppress(DualplaneError):
                    self.backlog = max((await self._data.backlog(self._queue)).waiting, held)

    def _note(self, *, is_reading: bool, backlog: int) -> None:
        self._read_until = self.read_until
        self._is_reading, self.backlog = is_reading, backlog
