"""Carries one output's backlog from its queue to its endpoint, in order.

The backlog stays on the broker, so that it outlives this gateway. The broker would shed it without a word,
so we shed at half of the broker's bound, and count.
"""

import asyncio
import contextlib
import logging
import math
import random
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

from dualplane.gateway.outputs.parcels import Parcel, Watermarks, parcels_of
from dualplane.gateway.outputs.sink import Sink, Undelivered, pause_s
from dualplane.runtime.data import PREFETCH, Consumer, DataPlane, Delivered, Locked
from dualplane.runtime.timing import first_to_end, now_s
from dualplane.schemas.codec import Malformed, decode
from dualplane.schemas.errors import DualplaneError
from dualplane.schemas.queues import Queue
from dualplane.schemas.records import OutputRecord
from dualplane.schemas.results import ResultBatch, RunNotice

log = logging.getLogger(__name__)

_POLL_S = 1.0
_LOSS_SHOWN_S = 600.0


@dataclass
class Tally:
    """What is kept of an output when its settings change."""

    fates: dict[str, int] = field(default_factory=lambda: {"sent": 0, "rejected": 0, "shed": 0})
    failures: int = 0
    lost_s: float = -math.inf
    done: defaultdict[DataPlane, Watermarks] = field(default_factory=lambda: defaultdict(Watermarks))
    """By broker, since one that returns has results from before those of the others."""


def backlog_bound(queue: Queue, cap_bytes: int | None, mean_bytes: float) -> int:
    """In messages."""
    max_bytes = min(queue.max_bytes, cap_bytes or math.inf)
    return max(int(min(queue.max_messages or math.inf, max_bytes / max(mean_bytes, 1))) // 2, PREFETCH)


class Courier:
    def __init__(
        self, output: OutputRecord, queue: Queue, data: DataPlane, make_sink: Callable[[], Sink], tally: Tally
    ) -> None:
        self.output = output
        self.tally = tally
        self.backlog = 0
        self.cap_bytes: int | None = None
        """The queue's part of its tenant's `max_queued`."""
        self._queue = queue
        self._data = data
        self._make_sink = make_sink
        self._sink: Sink | None = None
        self._trouble: str | None = None
        self._held: deque[Delivered] = deque()  # The broker's prefetch bounds it.
        self._news = asyncio.Event()
        self._excess = 0
        self._measured_s = -math.inf
        self._failures_in_a_row = 0
        self._not_before_s = -math.inf

    @property
    def trouble(self) -> str | None:
        return (self._sink and self._sink.trouble) or self._trouble

    def problems(self) -> list[str]:
        problems = [self.trouble] if self.trouble else []
        if now_s() - self.tally.lost_s < _LOSS_SHOWN_S:
            shed, rejected = self.tally.fates["shed"], self.tally.fates["rejected"]
            problems.append(f"it has lost messages: {shed} shed from a full backlog, {rejected} rejected; see the log")
        return problems

    async def run(self) -> None:
        while True:
            try:
                await self._take_turn()
            except Locked:
                await self._stand_by()
            except DualplaneError as error:
                log.debug("output %s cannot read its queue: %s", self.output.name, error)
                self._complain("its queue on RabbitMQ is out of reach; check the broker")
            await asyncio.sleep(_POLL_S)

    async def _stand_by(self) -> None:
        with contextlib.suppress(DualplaneError):
            self.backlog = (await self._data.backlog(self._queue)).waiting
        is_behind = self.backlog > 0
        self._trouble = "it is behind, and another gateway sends it; see that one's status" if is_behind else None

    async def _take_turn(self) -> None:
        held: deque[Delivered] = deque()
        self._held, self._excess = held, 0

        def receive(delivered: Delivered) -> None:
            held.append(delivered)
            self._news.set()

        async def until_lost() -> None:
            await consumer.lost.wait()

        consumer = await self._data.consume(self._queue, receive)
        try:
            self._trouble, self._sink = None, self._make_sink()
            await first_to_end(self._carry(consumer, self._sink), self._sink.run(), until_lost())
        finally:
            self._sink = None
            await consumer.close()

    async def _carry(self, consumer: Consumer, sink: Sink) -> None:
        while True:
            while not self._held:
                self.backlog = 0
                self._news.clear()
                await self._news.wait()
            for parcel in self._unpack(self._held[0].body):
                if not self.tally.done[self._data].is_repeat(parcel):
                    self._count(await self._deliver(parcel, sink))
                    self.tally.done[self._data].note(parcel)
            if self._excess:
                self._excess -= 1
                self._measured_s = now_s()  # Or a flood would leave no turn for sending.
            await consumer.ack(self._held.popleft().tag)  # Last: a crash above repeats an event instead of losing it.
            await asyncio.sleep(0)

    def _unpack(self, body: bytes) -> list[Parcel]:
        try:
            message = cast(ResultBatch | RunNotice, decode(body, ResultBatch, RunNotice))
        except Malformed as error:
            log.warning("output %s dropped a malformed message: %s", self.output.name, error)
            return []
        return list(parcels_of(message, self.output)) if isinstance(message, ResultBatch) else []

    async def _deliver(self, parcel: Parcel, sink: Sink) -> str:
        """Returns its fate."""
        refusals = 0
        while not await self._is_overfull():
            if (wait_s := self._not_before_s - now_s()) > 0:
                await asyncio.sleep(min(wait_s, _POLL_S))
                continue
            try:
                await sink.send(parcel)
            except Undelivered as failure:
                self._complain(str(failure))
                self.tally.failures += 1
                refusals += failure.tries is not None
                gives_up = failure.tries is not None and refusals >= failure.tries
                self._failures_in_a_row = 0 if gives_up else self._failures_in_a_row + 1
                self._not_before_s = now_s() + max(failure.wait_s, pause_s(self._failures_in_a_row, random.random()))
                if gives_up:
                    return "rejected"
            else:
                self._trouble, self._failures_in_a_row = None, 0
                return "sent"
        return "shed"

    async def _is_overfull(self) -> bool:
        if not self._excess and now_s() - self._measured_s >= _POLL_S:
            waiting = (await self._data.backlog(self._queue)).waiting if len(self._held) >= PREFETCH // 2 else 0
            mean_bytes = sum(len(each.body) for each in self._held) / len(self._held)
            self.backlog, self._measured_s = waiting + len(self._held), now_s()
            self._excess = max(self.backlog - backlog_bound(self._queue, self.cap_bytes, mean_bytes), 0)
        return self._excess > 0

    def _count(self, fate: str) -> None:
        self.tally.fates[fate] += 1
        if fate != "sent":
            self.tally.lost_s = now_s()
            if self.tally.fates[fate].bit_count() == 1:  # The 1st, 2nd, 4th...: a flood must not fill the log.
                log.warning("output %s lost a message: %d %s so far", self.output.name, self.tally.fates[fate], fate)

    def _complain(self, trouble: str) -> None:
        if trouble != self._trouble:
            log.warning("output %s: %s", self.output.name, trouble, extra={"tenant": self._queue.tenant})
        self._trouble = trouble
