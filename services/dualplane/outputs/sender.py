"""Reads an output's queues, keeps them within their bounds, and sends what is in them to the endpoint.

The backlog stays on the broker, so that it outlives this service. The broker would shed it without a word,
so we shed at half of the broker's bound, and count.
"""

import asyncio
import contextlib
import logging
import math
import random
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, tzinfo
from typing import Literal

from dualplane.outputs.holds import hold_of, to_remember
from dualplane.outputs.sink import OutputMessage, SendFailed, Sink, messages_in, retry_pause_s
from dualplane.outputs.stats import OutputsDatabase, OutputStats, StatsStore
from dualplane.policy.tenancy.limits import BacklogCap
from dualplane.runtime.data.plane import PREFETCH, Consumer, DataPlane, Delivered, Locked, Missing
from dualplane.runtime.service.timing import backoff, first_to_end, now_s, wait_for_any, wall_s
from dualplane.schemas.codec import Malformed
from dualplane.schemas.errors import DualplaneError, Unauthorized, Unavailable
from dualplane.schemas.names import tenant_of
from dualplane.schemas.site.outputs import Selection
from dualplane.schemas.wire.queues import Queue, selection_queue

log = logging.getLogger(__name__)

_REFILL_S = 0.2
_POLL_S = 1.0
_LEASE_WAIT_S = 10.0
"""For a deleted output's sender, which may be another service's, to hear of the deletion and let go."""
_LOGIN_REFUSED = (
    "RabbitMQ refuses the outputs service's login; check that a gateway runs, and restart the service with the "
    "gateway's DUALPLANE_OUTPUTS_KEY"
)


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

    def __init__(self, stats: OutputStats, selection: Selection, data: DataPlane, arrived: asyncio.Event) -> None:
        """`arrived` is set whenever a batch arrives."""
        self.queue = selection_queue(stats.output, selection)
        self.selection = selection
        self.held: deque[Delivered] = deque()  # The broker's prefetch bounds it.
        self.length = 0
        self.excess = 0
        """How many batches are to be shed."""
        self._kept: int | None = None
        self._stats = stats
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
            return messages_in(batch.body, self.selection)
        except Malformed as error:
            log.debug("output %s cannot read a batch: %s", self._stats.output, error)
            self._stats.count_gap("unreadable")
            return []

    def holds_back(self, message: OutputMessage, zone: tzinfo) -> bool:
        """Whether the schedule or the cool-down does. If so, it is counted."""
        if hold := hold_of(message, self.selection, zone, self._stats.last_sent):
            self._stats.count(message, hold)
        return hold is not None

    def count_sent(self, message: OutputMessage, zone: tzinfo) -> None:
        """Only now does its cool-down begin, so an alarm that never arrived silences no other."""
        self._stats.note_sent(to_remember(message, self.selection, zone, self._stats.last_sent))
        self._stats.count(message, "sent")

    async def measure(self, limit: BacklogCap | None) -> None:
        is_long = max(len(self.held), self.length) >= PREFETCH // 2
        waiting = (await self._data.backlog(self.queue)).waiting if is_long else 0
        self._note_length(waiting + len(self.held))
        if self.held:
            mean_bytes = sum(len(each.body) for each in self.held) / len(self.held)
            self.excess = max(self.length - backlog_bound(self.queue, limit, mean_bytes, self._kept or 0), 0)
            self._kept = self.length - self.excess

    async def drop_oldest(
        self, most: int, cause: Literal["backlog_full", "deleted"], store: StatsStore, zone: tzinfo
    ) -> None:
        """Gives up batches that are held, and counts their messages. One that would not have been sent is no loss."""
        oldest = list(self.held)[:most]
        for message in (message for batch in oldest for message in self.messages_in(batch)):
            if not self._stats.is_repeat(message) and not self.holds_back(message, zone):
                self._stats.count(message, "shed" if cause == "backlog_full" else "discarded")
                self._stats.note_loss(cause)
        await store.save()  # First, or a crash would lose them without a count.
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


@dataclass
class OutputSender:
    """Sends what is in one output's queues on one broker, oldest first, while it holds their lease."""

    stats: OutputStats
    selections: Sequence[Selection]
    """Each has a queue. The last is the one that fills, and its lease decides which service sends."""
    data: DataPlane
    make_sink: Callable[[], Sink]
    store: StatsStore
    cap: BacklogCap | None = None
    """Each queue's part of its tenant's `max_queued`."""
    zone: tzinfo = UTC
    """The site's."""

    def __post_init__(self) -> None:
        self._arrived = asyncio.Event()
        self.backlogs = [OutputBacklog(self.stats, each, self.data, self._arrived) for each in self.selections]
        self._sink: Sink | None = None
        self._problem: str | None = None
        self._measured_s = self._not_before_s = -math.inf
        self._failures_in_a_row = 0

    @property
    def problem(self) -> str | None:
        return (self._sink and self._sink.problem) or self._problem

    async def run(self) -> None:
        while True:
            try:
                await self._send_under_lease()
            except _LeaseLost:
                log.debug("output %s lost its queue's lease, and takes it again", self.stats.output)
            except Locked:  # Another service sends it.
                self._problem = None
                for backlog in self.backlogs:
                    with contextlib.suppress(DualplaneError):
                        backlog.length = (await self.data.backlog(backlog.queue)).waiting
            except Unauthorized:
                self._set_problem(_LOGIN_REFUSED)
            except DualplaneError as error:
                log.debug("output %s cannot read its queue: %s", self.stats.output, error)
                self._set_problem("its queue on RabbitMQ is out of reach; check the broker")
            await asyncio.sleep(_POLL_S)

    async def _send_under_lease(self) -> None:
        await self.backlogs[-1].open()
        async with contextlib.AsyncExitStack() as leases:  # It lets go of each, even if we are cancelled meanwhile.
            for backlog in reversed(self.backlogs):
                leases.push_async_callback(backlog.close)
            try:
                await self.store.load_handled(self.stats.output)
                self._problem, self._sink, self._measured_s = None, self.make_sink(), -math.inf
                await first_to_end(self._send_batches(self._sink), self._sink.run())
            finally:
                self._sink = None
                await self.store.save()  # First, so that the next holder knows what was sent.

    async def _send_batches(self, sink: Sink) -> None:
        while True:
            await self._keep_within_bounds()
            backlog = await self._oldest()
            if backlog is None:
                await wait_for_any(self._arrived, timeout_s=_POLL_S)
                self._arrived.clear()
                continue
            batch = backlog.held[0]
            for message in backlog.messages_in(batch):
                await self._deliver(message, sink, backlog, batch)
            if self.stats.unsaved.last_sent and backlog.selection.holds_back and not self.store.problem:
                await self.store.save()  # Before the ack, or a crash would forget a cool-down.
            if backlog.starts_with(batch):
                await backlog.ack_oldest(1)  # Last: a crash above repeats an event instead of losing it.
            await asyncio.sleep(0)

    async def _oldest(self) -> OutputBacklog | None:
        """The queue whose turn it is, if it has a batch at hand."""
        *earlier, current = self.backlogs
        for backlog in earlier:
            await backlog.close_if_empty()
            if backlog.is_open:
                return backlog if backlog.held else None
        if not current.held:
            current.length = 0
        return current if current.held else None

    async def _keep_within_bounds(self) -> None:
        if any(backlog.is_lost for backlog in self.backlogs):
            raise _LeaseLost
        if now_s() - self._measured_s < _POLL_S:
            return
        for backlog in self.backlogs:
            if not backlog.is_open:
                await backlog.open_if_filled()
            await backlog.measure(self.cap)
            while backlog.excess and not backlog.is_lost and await backlog.has_batch():
                await backlog.drop_oldest(backlog.excess, "backlog_full", self.store, self.zone)
        self._measured_s = now_s()  # After shedding, or a flood would leave no turn for sending.

    async def _deliver(self, message: OutputMessage, sink: Sink, backlog: OutputBacklog, batch: Delivered) -> None:
        """Returns once it is sent, held back, kept as rejected, or shed."""
        refusals = 0
        while True:
            await self._keep_within_bounds()
            if self.stats.is_repeat(message) or not backlog.starts_with(batch):
                return
            if (wait_s := self._not_before_s - now_s()) > 0:
                await asyncio.sleep(min(wait_s, _POLL_S))
                continue
            try:
                async with self.stats.sending:
                    if not self.stats.is_repeat(message):  # Another broker may have brought it too.
                        if backlog.holds_back(message, self.zone):
                            return
                        await sink.send(message)
                        backlog.count_sent(message, self.zone)
                self._problem, self._failures_in_a_row = None, 0
                return
            except SendFailed as failure:
                self.stats.unsaved.counts["failures"] += 1
                refusals += failure.tries is not None
                if failure.tries is None or refusals < failure.tries:
                    self._back_off(str(failure), failure.wait_s)
                elif await self._reject(message, failure):
                    return

    async def _reject(self, message: OutputMessage, failure: SendFailed) -> bool:
        try:
            await self.store.call(OutputsDatabase.keep, self.stats.output, message, str(failure), wall_s())
        except Unavailable as error:
            self._back_off(f"it holds a rejected message, because {error}", failure.wait_s)
            return False
        self.stats.remember([message.id])
        await self.store.save()
        rejected = self.stats.counts["rejected"]
        if rejected.bit_count() == 1:  # The 1st, 2nd, 4th...: a flood must not fill the log.
            log.warning("output %s keeps rejected message number %d: %s", self.stats.output, rejected, failure)
        self._problem, self._failures_in_a_row, self._not_before_s = None, 0, now_s() + failure.wait_s
        return True

    def _back_off(self, problem: str, at_least_s: float) -> None:
        self._set_problem(problem)
        self._failures_in_a_row += 1
        self._not_before_s = now_s() + max(at_least_s, retry_pause_s(self._failures_in_a_row, random.random()))

    def _set_problem(self, problem: str) -> None:
        if problem != self._problem:
            log.warning("output %s: %s", self.stats.output, problem, extra={"tenant": tenant_of(self.stats.output)})
        self._problem = problem


async def discard_backlog(
    stats: OutputStats, selection: Selection, data: DataPlane, store: StatsStore, zone: tzinfo
) -> None:
    """Empties one queue of a deleted output, and counts its messages as discarded."""
    backlog, deadline_s = OutputBacklog(stats, selection, data, asyncio.Event()), now_s() + _LEASE_WAIT_S
    try:
        for pause_s in backoff():
            with contextlib.suppress(Locked):
                await backlog.open_if_filled()
                break
            if now_s() >= deadline_s:
                raise Unavailable(
                    f"deleted output {stats.output} is still being sent; check its service's link to NATS"
                )
            await asyncio.sleep(pause_s)
        await store.load_handled(stats.output)
        while backlog.is_open:
            if backlog.held:
                await backlog.drop_oldest(len(backlog.held), "deleted", store, zone)
            await backlog.close_if_empty()
    finally:
        await backlog.close()


class _LeaseLost(Exception):
    """The broker has taken back what we held."""
