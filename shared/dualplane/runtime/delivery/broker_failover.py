"""Where a producer's frames go: its lease on each broker, and the one that it sends through."""

import asyncio
import logging

from dualplane.runtime.data.brokers import BROKER_FAILURES, DataPlanes, brokers_for, on_each
from dualplane.runtime.data.plane import Sender
from dualplane.schemas.errors import DualplaneError
from dualplane.schemas.wire.queues import Queue

log = logging.getLogger(__name__)


class BrokerFailover:
    def __init__(self, stream: str, queue: Queue, planes: DataPlanes, *, exclusive: bool = True) -> None:
        self.queue = queue
        self._stream = stream
        self._planes = planes
        self._exclusive = exclusive
        self._order = brokers_for(stream, planes)
        self._senders: dict[str, Sender] = {}

    @property
    def broker(self) -> str:
        return self._order[0]

    @property
    def has_choice(self) -> bool:
        return len(self._order) > 1

    def prefer(self, broker: str) -> None:
        self._order = sorted(self._order, key=lambda name: name != broker)

    async def open(self) -> None:
        """On every broker that is up, or a rival could take another one. Raises `Locked` if there is a rival."""
        try:
            await on_each({name: name for name in self._order}, self._take)
        except BaseException:
            await self.close()
            raise

    async def sender(self) -> Sender:
        """On the same broker as before, unless that one fails and another does not."""
        held = self._senders.get(self.broker)
        if held and not held.lost.is_set() and not held.misplaced.is_set():
            return held
        await self.drop(by_failure=held is not None and held.lost.is_set())
        failures: list[DualplaneError] = []
        for name in self._order:
            try:
                sender = await self._take(name)
            except BROKER_FAILURES as error:
                failures.append(error)
                continue
            if failures:
                log.warning("%s goes on through broker %s: %s", self._stream, name, failures[0])
                self.prefer(name)
            return sender
        raise failures[0]

    async def drop(self, *, by_failure: bool) -> None:
        if sender := self._senders.pop(self.broker, None):
            if by_failure:
                log.warning("%s lost its broker, and reconnects", self._stream)
            await sender.close()

    async def close(self) -> None:
        senders, self._senders = self._senders, {}
        await asyncio.gather(*(sender.close() for sender in senders.values()))

    async def _take(self, name: str) -> Sender:
        if name in self._senders and self._senders[name].lost.is_set():
            await self._senders.pop(name).close()
        if name not in self._senders:
            self._senders[name] = await self._planes[name].produce(self.queue, exclusive=self._exclusive)
        return self._senders[name]
