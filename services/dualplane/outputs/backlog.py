"""One of an output's queues on one broker: reads it, and keeps it within its bound.

The backlog stays on the broker, so that it outlives this service. The broker would shed it without a word,
so we shed at half of the broker's bound, and count.
"""

import asyncio
import contextlib
import logging
import math
from collections import deque

from dualplane.outputs.messages import OutputMessage, messages_in
from dualplane.outputs.stats import DropCause, StatsStore
from dualplane.policy.tenancy.limits import BacklogCap
from dualplane.runtime.data.plane import PREFETCH, Consumer, DataPlane, Delivered, Missing
from dualplane.runtime.service.timing import now_s, wait_for_any
from dualplane.schemas.codec import Malformed
from dualplane.schemas.site.outputs import Selection
from dualplane.schemas.wire.queues import Queue, selection_queue

log = logging.getLogger(__name__)

_REFILL_S = 0.2


def backlog_bound(queue: Queue, limit: BacklogCap | None, mean_bytes: float, kept: int = 0) -> int:
    """In batches. The broker does not know the cap, so all of that can be used.

    Nobody chose a default cap, so it only stops a backlog from growing past the `kept` batches that it has already.
    """
    bound = min((queue.max_messages or math.inf) / 2, queue.max_bytes / 2 / max(mean_bytes, 1))
    if limit:
        capped = min(limit.cap.max_messages or math.inf, limit.cap.max_bytes / max(mean_bytes, 1))
        bound = min(bound, max(capped, kept) if limit.is_default else capped)
    return max(int(bound), PREFETCH)


class OverflowCheck:
    """Finds out whether a queue was at the broker's bound. Pure.

    The broker tells a queue's length but not its bytes, so those are added up as the batches are taken.
    """

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._taken = 0
        self._taken_bytes = 0
        self._largest_bytes = 0
        self._measurements: deque[tuple[int, int]] = deque()
        """For each, `_taken` once its batches have gone, and `_taken_bytes` before they went."""
        self._reported_until = 0

    def measured(self, length: int) -> bool:
        """Whether the queue is newly found to be full."""
        end = self._taken + length
        if end > (self._measurements[-1][0] if self._measurements else self._taken):
            self._measurements.append((end, self._taken_bytes))
        return length >= (self._queue.max_messages or math.inf) and self._is_unreported()

    def taken(self, size_bytes: int) -> bool:
        """Whether the queue is newly found to have been full when it was measured."""
        self._taken += 1
        self._taken_bytes += size_bytes
        self._largest_bytes = max(self._largest_bytes, size_bytes)
        while self._measurements and self._measurements[0][0] < self._taken:
            self._measurements.popleft()
        if not self._measurements:
            return False
        held_bytes = self._taken_bytes - self._measurements[0][1]
        return held_bytes + self._largest_bytes > self._queue.max_bytes and self._is_unreported()

    def _is_unreported(self) -> bool:
        if self._measurements[0][0] <= self._reported_until:
            return False
        self._reported_until = self._measurements[-1][0]
        return True


class OutputBacklog:
    """The consumer of one queue, with the batches that it holds and has not yet acknowledged."""

    def __init__(
        self, output: str, store: StatsStore, selection: Selection, data: DataPlane, arrived: asyncio.Event
    ) -> None:
        """`arrived` is set whenever a batch arrives."""
        self.queue = selection_queue(output, selection)
        self.held: deque[Delivered] = deque()  # The broker's prefetch bounds it.
        self.length = 0
        self.excess = 0
        """How many batches are to be shed."""
        self._kept: int | None = None
        self._store = store
        self._stats = store.of(output)
        self._selection = selection
        self._data = data
        self._arrived = arrived
        self._consumer: Consumer | None = None
        self._overflow = OverflowCheck(self.queue)

    @property
    def is_open(self) -> bool:
        return self._consumer is not None

    @property
    def is_lost(self) -> bool:
        return self._consumer is not None and self._consumer.lost.is_set()

    async def open(self) -> None:
        held = self.held = deque[Delivered]()

        def receive(delivered: Delivered) -> None:
            held.append(delivered)
            self._arrived.set()

        waiting = (await self._data.backlog(self.queue)).waiting  # Exact only before anything is on its way to us.
        self._consumer = await self._data.consume(self.queue, receive)
        self._overflow = OverflowCheck(self.queue)
        self._note_length(waiting)
        self._kept = waiting if self._kept is None else self._kept

    async def close(self) -> None:
        """What is held goes back to the queue."""
        consumer, self._consumer, self.held, self.excess = self._consumer, None, deque(), 0
        if consumer:
            await consumer.close()

    async def open_if_filled(self) -> None:
        self.length = 0
        with contextlib.suppress(Missing):
            found = await self._data.backlog(self.queue)
            if found.waiting or found.has_consumer:
                await self.open()

    async def close_if_empty(self) -> None:
        if self.is_open and not await self.has_batch():
            await self.close()  # Only without a consumer does the broker's count include what is on its way to us.
            await self.open_if_filled()

    async def has_batch(self) -> bool:
        """Gives the broker a moment to send the next."""
        deadline_s = now_s() + _REFILL_S
        while not self.held and now_s() < deadline_s:
            self._arrived.clear()
            await wait_for_any(self._arrived, timeout_s=deadline_s - now_s())
        return bool(self.held)

    def starts_with(self, batch: Delivered) -> bool:
        """False once that batch has been shed."""
        return bool(self.held) and self.held[0] is batch

    def messages_in(self, batch: Delivered) -> list[OutputMessage]:
        try:
            return messages_in(batch.body, self._selection)
        except Malformed as error:
            log.debug("output %s cannot read a batch: %s", self._stats.output, error)
            self._stats.count_gap("unreadable")
            return []

    async def measure(self, limit: BacklogCap | None) -> None:
        is_long = max(len(self.held), self.length) >= PREFETCH // 2
        waiting = (await self._data.backlog(self.queue)).waiting if is_long else 0
        self._note_length(waiting + len(self.held))
        if self.held:
            mean_bytes = sum(len(each.body) for each in self.held) / len(self.held)
            self.excess = max(self.length - backlog_bound(self.queue, limit, mean_bytes, self._kept or 0), 0)
            self._kept = self.length - self.excess

    async def drop_oldest(self, most: int, cause: DropCause) -> None:
        """Gives up batches that are held, and counts their messages."""
        oldest = list(self.held)[:most]
        for batch in oldest:
            self._stats.count_lost(self.messages_in(batch), cause)
        await self._store.save()  # First, or a crash would lose them without a count.
        await self.ack_oldest(len(oldest))

    async def ack_oldest(self, count: int) -> None:
        assert self._consumer is not None
        finished = [self.held.popleft() for _ in range(count)]
        self.length, self.excess = max(self.length - count, 0), max(self.excess - count, 0)
        for batch in finished:
            if self._overflow.taken(len(batch.body)):
                self._stats.count_gap("overflow")
        await self._consumer.ack(finished[-1].tag)

    def _note_length(self, length: int) -> None:
        self.length = length
        if self._overflow.measured(length):
            self._stats.count_gap("overflow")
