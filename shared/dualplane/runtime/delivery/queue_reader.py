"""Keeps a consumer on one results queue of one broker, through outages and changes of its prefetch."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from dualplane.runtime.data.plane import PREFETCH, Consumer, DataPlane, Delivered, Locked, Missing
from dualplane.runtime.delivery.redelivery import Returned, Window
from dualplane.runtime.service.timing import backoff, now_s, wait_for_any
from dualplane.schemas.errors import DualplaneError, Refused, Unauthorized, Unavailable
from dualplane.schemas.wire.queues import Queue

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
