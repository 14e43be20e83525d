"""Does for producers what they cannot do on the broker: sends frames that came over HTTP, and starts and ends runs."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dualplane.gateway.state.streams import StreamService
from dualplane.runtime.data.brokers import DataPlanes
from dualplane.runtime.delivery.producer import BLOCKED_AFTER_S, DirectRunManager, Producer
from dualplane.runtime.service.timing import now_s
from dualplane.schemas.api.bodies import Accepted, StreamOptions
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.wire.queues import Queue

IDLE_S = 30.0
"""After so long without a frame the run ends, and the stream is free for another producer."""

_SEND_TIMEOUT_S = 30.0
_BLOCKED_FOR_S = 2.5 * BLOCKED_AFTER_S


@dataclass
class _Session:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    producer: Producer | None = None
    queue: Queue | None = None
    used_s: float = 0.0
    callers: int = 0

    async def close(self) -> None:
        producer, self.producer = self.producer, None
        if producer:
            await producer.aclose()


class ProducerService:
    def __init__(self, streams: StreamService, data: DataPlanes) -> None:
        self._streams = streams
        self._data = data
        self._sessions: dict[str, _Session] = {}
        self._blocked_s: dict[str, float] = {}

    async def send(
        self,
        stream: str,
        options: StreamOptions,
        image: bytes,
        meta: Mapping[str, Any],
        captured_at: float | None,
        *,
        may_add_model: bool,
    ) -> Accepted:
        session = self._sessions.setdefault(stream, _Session())
        session.callers += 1
        try:
            async with session.lock:
                if session.producer is None or not self._streams.is_open(stream, options, session.queue):
                    await session.close()
                    session.queue = await self._streams.open(stream, options, may_add_model=may_add_model)
                    session.producer = await self._open_producer(stream, session.queue)
                producer = session.producer
            async with asyncio.timeout(_SEND_TIMEOUT_S):
                seq = await producer.send(image, meta, captured_at)
        except TimeoutError:
            raise Unavailable(
                f"the queue of {stream} is full or out of reach; slow down, for this frame may yet get in"
            ) from None
        finally:
            session.callers -= 1
            session.used_s = now_s()
        return Accepted(stream=stream, run=producer.run, seq=seq)

    def runs(self, stream: str) -> DirectRunManager:
        return DirectRunManager(stream, self._streams.queue(stream), self._data)

    def note_blocked(self, stream: str) -> None:
        """Its own producer says that the broker does not take its frame."""
        self._blocked_s[self._streams.find(stream).name] = now_s()

    def blocked(self) -> set[str]:
        """The streams whose last frame the broker has not taken, from us or from their own producer."""
        self._blocked_s = {name: at_s for name, at_s in self._blocked_s.items() if now_s() - at_s < _BLOCKED_FOR_S}
        ours = (name for name, session in self._sessions.items() if session.producer and session.producer.is_blocked)
        return {*ours, *self._blocked_s}

    async def close_idle(self, idle_s: float = IDLE_S) -> None:
        idle = [
            name
            for name, session in self._sessions.items()
            if not session.callers and now_s() - session.used_s >= idle_s
        ]
        await asyncio.gather(*[self._sessions.pop(name).close() for name in idle])

    async def _open_producer(self, stream: str, queue: Queue) -> Producer:
        producer = Producer(stream, queue, self._data, DirectRunManager(stream, queue, self._data))
        await producer.open()
        return producer
