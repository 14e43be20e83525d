"""The reading end of a stream: reads a subscription's queues through any outage, and yields results in order."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from functools import partial
from typing import NamedTuple, Self, cast

from dualplane.runtime.data.brokers import DataPlanes, on_each, take_when_free
from dualplane.runtime.data.plane import PREFETCH, Consumer, DataPlane, Delivered, Locked, Missing
from dualplane.runtime.delivery.redelivery import Progress, Returned, in_order, next_step
from dualplane.runtime.delivery.sequencer import Arrival, ResultSequencer
from dualplane.runtime.service.timing import backoff, cancel_all, now_s, wait_for_any
from dualplane.schemas.api.bodies import Feed, Subscribe
from dualplane.schemas.codec import Malformed, decode
from dualplane.schemas.errors import DualplaneError, NotFound, Refused, Unauthorized, Unavailable
from dualplane.schemas.names import name_of
from dualplane.schemas.wire.queues import Queue
from dualplane.schemas.wire.results import Result, ResultBatch, RunNotice

log = logging.getLogger(__name__)

Relocate = Callable[[Queue], Awaitable[Queue]]
"""Replaces a queue that the broker no longer has, or raises."""

Discover = Callable[[list[str]], Awaitable[Sequence[Feed]]]
"""Gives the feeds of the tenants other than these."""

DISCOVERY_PERIOD_S = 1.0

_YIELD_EVERY_MESSAGES = 256  # Collecting thousands must not keep the loop from answering the broker's heartbeats.


class QueueReader:
    """Keeps a consumer on one results queue of one broker, through outages and changes of its prefetch."""

    def __init__(
        self,
        queue: Queue,
        plane: DataPlane,
        receive: Callable[["QueueReader", Delivered], None],
        discard: Callable[["QueueReader"], None],
        changed: asyncio.Event,
    ) -> None:
        """`discard` is called when what it has received is void, because the broker will send it again."""
        self.queue = queue
        self.consumer: Consumer | None = None
        self.prefetch = PREFETCH
        self.collected: list[Returned] = []
        """Returned messages that wait for the rest, to be sorted."""
        self._collected_bytes = 0
        self._collected_s = 0.0
        self._received = 0
        self._plane = plane
        self._receive = receive
        self._discard = discard
        self._changed = changed
        self._resized = asyncio.Event()

    @property
    def progress(self) -> Progress | None:
        """None between two consumers."""
        if self.consumer is None or self.consumer.lost.is_set() or self._resized.is_set():
            return None
        to_come = self.consumer.backlog - self._received
        return Progress(self.prefetch, len(self.collected), self._collected_bytes, to_come, now_s() - self._collected_s)

    def collect(self, returned: Returned, size_bytes: int) -> None:
        self.collected.append(returned)
        self._collected_bytes += size_bytes
        self._collected_s = now_s()

    def take_collected(self) -> list[Returned]:
        collected, self.collected, self._collected_bytes = self.collected, [], 0
        return collected

    def resize(self, prefetch: int) -> None:
        """A consumer's prefetch is fixed, so this takes the queue again."""
        self.prefetch = prefetch
        self._forget()
        self._resized.set()

    async def open(self) -> None:
        if not await take_when_free(self._consume):
            raise Refused("the durable subscription has another reader; stop that one, or use another name")

    async def run(self, relocate: Relocate) -> None:
        while True:
            if self.consumer:
                await wait_for_any(self.consumer.lost, self._resized)
                if not self._resized.is_set():
                    log.warning("the subscription lost its broker, and reconnects")
                await self.close()
            for pause_s in backoff():
                with contextlib.suppress(Unavailable, Locked):
                    try:
                        await self._consume()
                        break
                    except (Missing, Unauthorized):  # A broker that was down knows nothing of what was made meanwhile.
                        self.queue = await relocate(self.queue)
                await asyncio.sleep(pause_s)

    async def close(self) -> None:
        self._forget()
        if self.consumer:
            await self.consumer.close()
            self.consumer = None

    async def _consume(self) -> None:
        self._resized.clear()
        self._received = 0
        try:
            self.consumer = await self._plane.consume(self.queue, self._on_delivery, prefetch=self.prefetch)
        except DualplaneError:
            self._forget()
            raise
        finally:
            self._changed.set()

    def _on_delivery(self, delivered: Delivered) -> None:
        if not self._resized.is_set():
            self._received += 1
            self._receive(self, delivered)
            self._changed.set()

    def _forget(self) -> None:
        self.take_collected()
        self._discard(self)


class _Batch(NamedTuple):
    """Results to hand out, and what to acknowledge once they are handled."""

    reader: QueueReader
    results: Iterator[Result]
    ack: Callable[[], Awaitable[None]] | None = None


class Subscriber:
    """An async iterator that yields each frame's outcome once, in order.

    A message is acknowledged only once the caller has come back for more, or has closed in good order.
    """

    def __init__(
        self,
        pattern: str,
        feeds: Sequence[Feed],
        planes: DataPlanes,
        relocate: Relocate,
        discover: Discover | None = None,
    ) -> None:
        """With `discover` it follows every tenant, and outlasts all but the last of its feeds."""
        self.sequencer = ResultSequencer(
            pattern, durable=next((feed.queue.name for feed in feeds if feed.queue.lossless), None)
        )
        self.malformed = 0
        self._first_feeds = feeds
        self._planes = planes
        self._relocate = relocate
        self._discover = discover
        self._readers: dict[QueueReader, asyncio.Task[None]] = {}
        self._discovery: asyncio.Task[None] | None = None
        self._failure: BaseException | None = None
        # The broker's prefetch bounds both.
        self._inbox: deque[tuple[QueueReader, Delivered]] = deque()
        self._batches: deque[_Batch] = deque()
        self._current: _Batch | None = None
        self._changed = asyncio.Event()
        self._closed = False

    @property
    def tenants(self) -> list[str]:
        return sorted({reader.queue.tenant for reader in self._readers})

    async def open(self) -> None:
        feeds = [self._readers_of(feed) for feed in self._first_feeds]
        readers = [reader for feed in feeds for reader in feed.values()]
        try:
            for feed in feeds:
                await on_each(feed, QueueReader.open)
        except BaseException:
            await asyncio.gather(*(reader.close() for reader in readers))
            raise
        for reader in readers:
            if reader.consumer and not reader.consumer.backlog:  # No earlier reader has left anything.
                list(self.sequencer.catch_up(reader))
            self._readers[reader] = self._start(self._run_reader(reader))
        if self._discover:
            self._discovery = self._start(self._discover_tenants(self._discover))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result:
        """Safe to cancel: nothing is awaited between taking a result and returning it."""
        while not self._closed:
            if self._current and (result := next(self._current.results, None)):
                return result
            await self._finish_batch()
            if self._failure and not self._closed:
                raise self._failure
            if self._batches:
                self._current = self._batches.popleft()
            elif self._inbox and self._inbox[0][0].consumer:
                reader, delivered = self._inbox.popleft()
                self._accept(reader, delivered)
                if reader.collected and len(reader.collected) % _YIELD_EVERY_MESSAGES == 0:
                    await asyncio.sleep(0)
            else:
                await self._wait()
        raise StopAsyncIteration

    async def close(self, *, all_handled: bool = False) -> None:
        """With `all_handled`, the caller has dealt with every result that it took. Take the cursor first."""
        if all_handled and self._current and next(self._current.results, None) is None:
            await self._finish_batch()
        self._closed = True
        self._changed.set()
        readers = [*self._readers]
        await cancel_all(task for task in (*self._readers.values(), self._discovery) if task)
        await asyncio.gather(*(reader.close() for reader in readers))

    def _accept(self, reader: QueueReader, delivered: Delivered) -> None:
        assert reader.consumer is not None
        message = self._decode(delivered.body)
        if delivered.returns and (reader.collected or not self.sequencer.follows_on(message)):
            reader.collect(Returned(delivered.tag, message), len(delivered.body))
            return
        if reader.collected:  # Returned messages come first, so these are all.
            self._sort(reader, "sorted")
        results = self.sequencer.read(message, "unsorted" if delivered.returns else "first", reader)
        self._batches.append(_Batch(reader, results, partial(reader.consumer.ack, delivered.tag)))

    def _decode(self, body: bytes) -> ResultBatch | RunNotice:
        try:
            return cast(ResultBatch | RunNotice, decode(body, ResultBatch, RunNotice))
        except Malformed as error:
            self.malformed += 1
            log.warning("dropped a malformed message from the results queue: %s", error)
            return ResultBatch(outcomes=[])

    def _sort(self, reader: QueueReader, arrival: Arrival) -> None:
        assert reader.consumer is not None
        for message, tag in in_order(reader.take_collected(), self.sequencer):
            ack = None if tag is None else partial(reader.consumer.ack, tag, multiple=False)
            self._batches.append(_Batch(reader, self.sequencer.read(message, arrival, reader), ack))
        if arrival == "sorted":
            self._batches.append(_Batch(reader, self.sequencer.catch_up(reader)))

    async def _wait(self) -> None:
        """Waits for a change, unless a reader with nothing left in the inbox can advance without one."""
        self._changed.clear()
        waits_s = [] if self._inbox else [wait_s for each in self._readers if (wait_s := self._advance(each))]
        if not self._batches:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(waits_s, default=None)):
                    await self._changed.wait()

    def _advance(self, reader: QueueReader) -> float | None:
        """Sorts what the reader has collected, or changes its prefetch, if it is time. Returns when to try again."""
        if (progress := reader.progress) is None:
            return None
        if reader.collected:
            step = next_step(progress)
            if isinstance(step, float):
                return step
            if step == "raise_prefetch":
                reader.resize(progress.larger_prefetch)
            else:
                self._sort(reader, "sorted" if step == "sort_all" else "unsorted")
        elif progress.prefetch > PREFETCH and progress.to_come <= 0:
            reader.resize(PREFETCH)
        return None

    async def _finish_batch(self) -> None:
        batch, self._current = self._current, None
        if batch and batch.ack:
            await batch.ack()

    def _readers_of(self, feed: Feed) -> dict[str, QueueReader]:
        self.sequencer.resume(feed.cursor)
        return {
            name: QueueReader(feed.queue, plane, self._receive, self._discard, self._changed)
            for name, plane in self._planes.items()
        }

    def _receive(self, reader: QueueReader, delivered: Delivered) -> None:
        self._inbox.append((reader, delivered))

    def _discard(self, reader: QueueReader) -> None:
        self._inbox = deque(item for item in self._inbox if item[0] is not reader)
        self._batches = deque(batch for batch in self._batches if batch.reader is not reader)

    def _start(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        task.add_done_callback(self._record_failure)
        return task

    def _record_failure(self, task: asyncio.Task[None]) -> None:
        """The caller gets it in place of the next result."""
        if not task.cancelled() and (error := task.exception()):
            self._failure = error
            self._changed.set()

    async def _run_reader(self, reader: QueueReader) -> None:
        try:
            await reader.run(self._relocate)
        except NotFound as error:
            if not self._discover or len(self.tenants) == 1:
                raise
            log.warning("the subscription goes on without tenant %s: %s", reader.queue.tenant, error)
            others = [each for each in self._readers if each.queue.tenant == reader.queue.tenant and each is not reader]
            del self._readers[reader]
            for other in others:
                self._readers.pop(other).cancel()
            await asyncio.gather(*(other.close() for other in others))

    async def _discover_tenants(self, discover: Discover) -> None:
        while True:
            await asyncio.sleep(DISCOVERY_PERIOD_S)
            with contextlib.suppress(DualplaneError):  # Results flow without the gateway, and a new queue keeps them.
                for feed in await discover(self.tenants):
                    for reader in self._readers_of(feed).values():
                        self._readers[reader] = self._start(self._run_reader(reader))


def subscriber_for(
    wanted: Subscribe,
    feeds: Sequence[Feed],
    reader: str | None,
    planes: DataPlanes,
    ask: Callable[[Subscribe], Awaitable[Sequence[Feed]]],
) -> Subscriber:
    """For the gateway's answer to `wanted`. `ask` asks it again, for a queue that is gone or a tenant that is new."""

    async def relocate(queue: Queue) -> Queue:
        pattern = f"{queue.tenant}/{name_of(wanted.pattern)}"
        return (await ask(Subscribe(pattern=pattern, durable=wanted.durable, create=False)))[0].queue

    async def discover(known_tenants: list[str]) -> Sequence[Feed]:
        return await ask(wanted.model_copy(update={"reader": reader, "known_tenants": known_tenants}))

    return Subscriber(wanted.pattern, feeds, planes, relocate, discover if reader else None)
