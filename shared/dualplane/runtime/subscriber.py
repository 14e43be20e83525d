"""Reads a subscription's queues through any reconnection, and yields each frame's outcome once."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self, cast

from dualplane.runtime.brokers import DataPlanes, on_each
from dualplane.runtime.data import Consumer, DataPlane, Delivered, Locked, Missing
from dualplane.runtime.ledger import Ledger
from dualplane.runtime.timing import backoff, now_s
from dualplane.schemas.api import Feed
from dualplane.schemas.codec import Malformed, decode
from dualplane.schemas.errors import DualplaneError, Refused, Unauthorized, Unavailable
from dualplane.schemas.queues import Queue
from dualplane.schemas.results import Result, ResultBatch, RunNotice

log = logging.getLogger(__name__)

_PREDECESSOR_WAIT_S = 1.0  # A reader that has just died may hold the lease for a moment longer.


@dataclass
class _Reader:
    queue: Queue
    plane: DataPlane
    consumer: Consumer | None = None


class Subscriber:
    """A message is acknowledged only once the caller has come back for more, or has closed in good order."""

    def __init__(
        self,
        pattern: str,
        feeds: Sequence[Feed],
        planes: DataPlanes,
        relocate: Callable[[Queue], Awaitable[Queue]],
    ) -> None:
        """`relocate` replaces a queue that the broker no longer has, or raises."""
        self.ledger = Ledger(pattern, (position for feed in feeds for position in feed.cursor))
        self.malformed = 0
        self._relocate = relocate
        self._feeds = [{name: _Reader(feed.queue, plane) for name, plane in planes.items()} for feed in feeds]
        self._readers = [reader for feed in self._feeds for reader in feed.values()]
        self._keepers: list[asyncio.Task[None]] = []
        self._inbox: deque[tuple[_Reader, Delivered]] = deque()  # The broker's prefetch bounds it.
        self._news = asyncio.Event()
        self._unread: Iterator[Result] = iter(())
        self._unacked: tuple[Consumer, int] | None = None
        self._closed = False

    async def open(self) -> None:
        try:
            for feed in self._feeds:
                await on_each(feed, self._take)
            for reader in self._readers:
                keeper = asyncio.create_task(self._keep(reader))
                keeper.add_done_callback(lambda _: self._news.set())
                self._keepers.append(keeper)
        except BaseException:
            await self.close()
            raise

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result:
        """Safe to cancel: nothing is awaited between taking a result and returning it."""
        while not self._closed:
            if result := next(self._unread, None):
                return result
            await self._ack()
            for keeper in self._keepers:
                if keeper.done() and not self._closed:
                    keeper.result()
            if self._inbox and self._inbox[0][0].consumer:
                self._read(*self._inbox.popleft())
            else:
                self._news.clear()
                await self._news.wait()
        raise StopAsyncIteration

    async def close(self, *, all_handled: bool = False) -> None:
        """With `all_handled`, the caller has dealt with every result that it took. The ledger is then spent."""
        if all_handled and next(self._unread, None) is None:
            await self._ack()
        self._closed = True
        self._news.set()
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)
        await asyncio.gather(*(reader.consumer.close() for reader in self._readers if reader.consumer))

    def _read(self, reader: _Reader, delivered: Delivered) -> None:
        assert reader.consumer is not None
        self._unacked = (reader.consumer, delivered.tag)
        try:
            message = cast(ResultBatch | RunNotice, decode(delivered.body, ResultBatch, RunNotice))
        except Malformed as error:
            self.malformed += 1
            log.warning("dropped a malformed message from the results queue: %s", error)
        else:
            self._unread = self.ledger.read(message)

    async def _ack(self) -> None:
        if self._unacked:
            (consumer, tag), self._unacked = self._unacked, None
            await consumer.ack(tag)

    async def _take(self, reader: _Reader) -> None:
        give_up_s = now_s() + _PREDECESSOR_WAIT_S
        for pause_s in backoff():
            with contextlib.suppress(Locked):
                await self._consume(reader)
                return
            if now_s() > give_up_s:
                raise Refused("the durable subscription has another reader; stop that one, or use another name")
            await asyncio.sleep(pause_s)

    async def _consume(self, reader: _Reader) -> None:
        def receive(delivered: Delivered) -> None:
            self._inbox.append((reader, delivered))
            self._news.set()

        # Tags mean nothing on a new channel, and the broker sends these messages again.
        reader.consumer = None
        try:
            self._discard(reader)
            reader.consumer = await reader.plane.consume(reader.queue, receive)
        except DualplaneError:
            self._discard(reader)
            raise
        finally:
            self._news.set()

    def _discard(self, reader: _Reader) -> None:
        self._inbox = deque(item for item in self._inbox if item[0] is not reader)

    async def _keep(self, reader: _Reader) -> None:
        while True:
            if reader.consumer:
                await reader.consumer.lost.wait()
                await reader.consumer.close()
                log.warning("the subscription lost its broker, and reconnects")
            for pause_s in backoff():
                with contextlib.suppress(Unavailable, Locked):
                    try:
                        await self._consume(reader)
                        break
                    except (Missing, Unauthorized):  # A broker that was down knows nothing of what was made meanwhile.
                        reader.queue = await self._relocate(reader.queue)
                await asyncio.sleep(pause_s)
