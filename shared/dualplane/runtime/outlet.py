"""Where a producer's frames go: its lease on each broker, and the one that it sends through."""

import asyncio
import contextlib
import logging
import math
import zlib

from dualplane.runtime.brokers import OUT_OF_ORDER, DataPlanes, on_each
from dualplane.runtime.data import Locked, Sender
from dualplane.runtime.timing import now_s
from dualplane.schemas.errors import DualplaneError
from dualplane.schemas.queues import Queue

log = logging.getLogger(__name__)

_OWN_GHOST_S = 45.0
"""For so long a broker may keep the lease of a connection whose link has failed."""
_RETAKE_S = 5.0


class Outlet:
    """Its name picks a stream's broker, so that one run follows another through the same queue."""

    def __init__(self, stream: str, queue: Queue, planes: DataPlanes) -> None:
        self.queue = queue
        self._stream = stream
        self._planes = planes
        names = sorted(planes)
        first = zlib.crc32(stream.encode()) % len(names)
        self._order = names[first:] + names[:first]
        self._senders: dict[str, Sender] = {}
        self._lost_s = -math.inf
        self._retake_s = math.inf

    @property
    def broker(self) -> str:
        return self._order[0]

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
        if held and not held.lost.is_set() and not held.misplaced.is_set() and now_s() < self._retake_s:
            return held
        await self.drop(by_failure=held is not None and held.lost.is_set())
        failures: list[DualplaneError] = []
        for name in self._order:
            try:
                sender = await self._take(name)
            except OUT_OF_ORDER as error:
                failures.append(error)
                continue
            if failures:
                log.warning("%s goes on through broker %s: %s", self._stream, name, failures[0])
                self._order = [name, *(other for other in self._order if other != name)]
            return sender
        raise failures[0]

    async def drop(self, *, by_failure: bool) -> None:
        if sender := self._senders.pop(self.broker, None):
            if by_failure:
                log.warning("%s lost its broker, and reconnects", self._stream)
                self._lost_s = now_s()
            await sender.close()

    async def close(self) -> None:
        senders, self._senders = self._senders, {}
        await asyncio.gather(*(sender.close() for sender in senders.values()))

    async def _take(self, name: str) -> Sender:
        plane, self._retake_s = self._planes[name], math.inf
        if held := self._senders.get(name):
            if not held.lost.is_set():
                return held
            await self._senders.pop(name).close()
        is_haunted = now_s() - self._lost_s < _OWN_GHOST_S and len(plane.lanes()) > 1
        with contextlib.suppress(*([Locked] if is_haunted else [])):
            self._senders[name] = await plane.produce(self.queue)
        if name not in self._senders:  # Rather than stand still until the broker notices.
            self._senders[name], self._retake_s = await plane.produce(self.queue, exclusive=False), now_s() + _RETAKE_S
        return self._senders[name]
