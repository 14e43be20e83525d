"""Reads a subscription's queues through any reconnection, and yields each frame's outcome once, in order."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from functools import partial
from typing import NamedTuple, Self, cast

from dualplane.runtime.data.brokers import DataPlanes, on_each
from dualplane.runtime.data.plane import PREFETCH, Consumer, DataPlane, Delivered, Locked, Missing
from dualplane.runtime.delivery.redelivery import Returned, Window, in_order, next_step
from dualplane.runtime.delivery.sequencer import Arrival, ResultSequencer
from dualplane.runtime.service.timing import backoff, now_s, wait_for_any
from dualplane.schemas.api.bodies import Feed, Subscribe
from dualplane.schemas.codec import Malformed, decode
from dualplane.schemas.errors import DualplaneError, NotFound, Refused, Unauthorized, Unavailable
from dualplane.schemas.names import name_of
from dualplane.schemas.wire.queues import Queue
from dualplane.schemas.wire.results import Result, ResultBatch, RunNotice

log = logging.getLogger(__name__)


Relocate = Callable[[Queue], Awaitable[Queue]]
"""Replaces a queue that the broker no longer has, or raises."""

_PREDECESSOR_WAIT_S = 1.0  # A reader that has just died may hold the lease for a moment longer.


class QueueReader:
    def __init__(
        self,
        queue: Queue,
        plane: DataPlane,
        receive: Callable[["QueueReader", Delivered], None],
        discard: Callable[["QueueReader"], None],
        news: asyncio.Event,
    ) -> None:
        """`discard` is called when what it has received is void, because the broker will send it again."""
        self.queue = queue
        self.consumer: Consumer | None = None
        self.prefetch = PREFETCH
        self.gathered: list[Returned] = []
        """Returned messages that wait for the rest, to be sorted."""
        self._gathered_bytes = 0
        self._gathered_s = 0.0
        self._received = 0
        self._plane = plane
        self._receive = receive
        self._discard = discard
        self._news = news
        self._resized = asyncio.Event()

    @property
    def window(self) -> Window | None:
        """None between two consumers."""
        if self.consumer is None or self.consumer.lost.is_set() or self._resized.is_set():
            return None
        to_come = self.consumer.backlog - self._received
        return Window(self.prefetch, len(self.gathered), self._gathered_bytes, to_come, now_s() - self._gathered_s)

    def gather(self, returned: Returned, size_bytes: int) -> None:
        self.gathered.append(returned)
        self._gathered_bytes += size_bytes
        self._gathered_s = now_s()

    def take_gathered(self) -> list[Returned]:
        gathered, self.gathered, self._gathered_bytes = self.gathered, [], 0
        return gathered

    def resize(self, prefetch: int) -> None:
        """A consumer's prefetch is fixed, so this takes the queue again."""
        self.prefetch = prefetch
        self._forget()
        self._resized.set()

    async def open(self) -> None:
        give_up_s = now_s() + _PREDECESSOR_WAIT_S
        for pause_s in backoff():
            with contextlib.suppress(Locked):
                await self._consume()
                return
            if now_s() > give_up_s:
                raise Refused("the durable subscription has another reader; stop that one, or use another name")
            await asyncio.sleep(pause_s)

    async def keep(self, relocate: Relocate) -> None:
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
            self._news.set()

    def _on_delivery(self, delivered: Delivered) -> None:
        if not self._resized.is_set():
            self._received += 1
            self._receive(self, delivered)
            self._news.set()

    def _forget(self) -> None:
        self.take_gathered()
        self._discard(self)


Discover = Callable[[list[str]], Awaitable[Sequence[Feed]]]
"""Gives the feeds of the tenants other than these."""

DISCOVERY_PERIOD_S = 1.0

_MESSAGES_A_TURN = 256  # Gathering thousands must not keep the loop from answering the broker's heartbeats.


class _Turn(NamedTuple):
    """Results to hand out, and what to acknowledge once they are handled."""

    reader: QueueReader
    results: Iterator[Result]
    ack: Callable[[], Awaitable[None]] | None = None


class Subscriber:
    """A message is acknowledged only once the caller has come back for more, or has closed in good order."""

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
        self._keepers: dict[QueueReader, asyncio.Task[None]] = {}
        self._finder: asyncio.Task[None] | None = None
        self._failure: BaseException | None = None
        # The broker's prefetch bounds both.
        self._inbox: deque[tuple[QueueReader, Delivered]] = deque()
        self._turns: deque[_Turn] = deque()
        self._current: _Turn | None = None
        self._news = asyncio.Event()
        self._closed = False

    @property
    def tenants(self) -> list[str]:
        return sorted({reader.queue.tenant for reader in self._keepers})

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
            self._keepers[reader] = self._start(self._keep(reader))
        if self._discover:
            self._finder = self._start(self._find_tenants(self._discover))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result:
        """Safe to cancel: nothing is awaited between taking a result and returning it."""
        while not self._closed:
            if self._current and (result := next(self._current.results, None)):
                return result
            await self._finish_turn()
            if self._failure and not self._closed:
                raise self._failure
            if self._turns:
                self._current = self._turns.popleft()
            elif self._inbox and self._inbox[0][0].consumer:
                reader, delivered = self._inbox.popleft()
                self._accept(reader, delivered)
                if reader.gathered and len(reader.gathered) % _MESSAGES_A_TURN == 0:
                    await asyncio.sleep(0)
            else:
                await self._wait()
        raise StopAsyncIteration

    async def close(self, *, all_handled: bool = False) -> None:
        """With `all_handled`, the caller has dealt with every result that it took. The sequencer is then spent."""
        if all_handled and self._current and next(self._current.results, None) is None:
            await self._finish_turn()
        self._closed = True
        self._news.set()
        readers, tasks = [*self._keepers], [task for task in (*self._keepers.values(), self._finder) if task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(reader.close() for reader in readers))

    def _accept(self, reader: QueueReader, delivered: Delivered) -> None:
        assert reader.consumer is not None
        message = self._decode(delivered.body)
        if delivered.returns and (reader.gathered or not self.sequencer.follows_on(message)):
            reader.gather(Returned(delivered.tag, message), len(delivered.body))
            return
        if reader.gathered:  # Returned messages come first, so these are all.
            self._sort(reader, "sorted")
        results = self.sequencer.read(message, "unsorted" if delivered.returns else "first", reader)
        self._turns.append(_Turn(reader, results, partial(reader.consumer.ack, delivered.tag)))

    def _decode(self, body: bytes) -> ResultBatch | RunNotice:
        try:
            return cast(ResultBatch | RunNotice, decode(body, ResultBatch, RunNotice))
        except Malformed as error:
            self.malformed += 1
            log.warning("dropped a malformed message from the results queue: %s", error)
            return ResultBatch(outcomes=[])

    def _sort(self, reader: QueueReader, arrival: Arrival) -> None:
        assert reader.consumer is not None
        for message, tag in in_order(reader.take_gathered(), self.sequencer):
            ack = None if tag is None else partial(reader.consumer.ack_one, tag)
            self._turns.append(_Turn(reader, self.sequencer.read(message, arrival, reader), ack))
        if arrival == "sorted":
            self._turns.append(_Turn(reader, self.sequencer.catch_up(reader)))

    async def _wait(self) -> None:
        """For news, unless a reader that has nothing more at hand can go on without."""
        self._news.clear()
        waits_s = [] if self._inbox else [wait_s for each in self._keepers if (wait_s := self._go_on(each))]
        if not self._turns:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(waits_s, default=None)):
                    await self._news.wait()

    def _go_on(self, reader: QueueReader) -> float | None:
        """Returns how soon to look again."""
        if (window := reader.window) is None:
            return None
        if reader.gathered:
            step = next_step(window)
            if isinstance(step, float):
                return step
            if step == "widen":
                reader.resize(window.wider)
            else:
                self._sort(reader, "sorted" if step == "sort_all" else "unsorted")
        elif window.prefetch > PREFETCH and window.to_come <= 0:
            reader.resize(PREFETCH)
        return None

    async def _finish_turn(self) -> None:
        turn, self._current = self._current, None
        if turn and turn.ack:
            await turn.ack()

    def _readers_of(self, feed: Feed) -> dict[str, QueueReader]:
        self.sequencer.resume(feed.cursor)
        return {
            name: QueueReader(feed.queue, plane, self._receive, self._discard, self._news)
            for name, plane in self._planes.items()
        }

    def _receive(self, reader: QueueReader, delivered: Delivered) -> None:
        self._inbox.append((reader, delivered))

    def _discard(self, reader: QueueReader) -> None:
        self._inbox = deque(item for item in self._inbox if item[0] is not reader)
        self._turns = deque(turn for turn in self._turns if turn.reader is not reader)

    def _start(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        task.add_done_callback(self._note_failure)
        return task

    def _note_failure(self, task: asyncio.Task[None]) -> None:
        """The caller gets it in place of the next result."""
        if not task.cancelled() and (error := task.exception()):
            self._failure = error
            self._news.set()

    async def _keep(self, reader: QueueReader) -> None:
        try:
            await reader.keep(self._relocate)
        except NotFound as error:
            if not self._discover or len(self.tenants) == 1:
                raise
            log.warning("the subscription goes on without tenant %s: %s", reader.queue.tenant, error)
            others = [each for each in self._keepers if each.queue.tenant == reader.queue.tenant and each is not reader]
            del self._keepers[reader]
            for other in others:
                self._keepers.pop(other).cancel()
            await asyncio.gather(*(other.close() for other in others))

    async def _find_tenants(self, discover: Discover) -> None:
        while True:
            await asyncio.sleep(DISCOVERY_PERIOD_S)
            with contextlib.suppress(DualplaneError):  # Results flow without the gateway, and a new queue keeps them.
                for feed in await discover(self.tenants):
                    for reader in self._readers_of(feed).values():
                        self._keepers[reader] = self._start(self._keep(reader))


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
