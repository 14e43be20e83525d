"""Produces on behalf of callers that speak only HTTP."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dualplane.gateway.state.streams import StreamService
from dualplane.runtime.data.brokers import DataPlanes
from dualplane.runtime.delivery.producer import DirectRunManager, Producer
from dualplane.runtime.service.timing import now_s
from dualplane.schemas.api.bodies import Accepted, StreamOptions
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.wire.queues import Queue

IDLE_S = 30.0
"""After so long without a frame the run ends, and the stream is free for another producer."""

_SEND_TIMEOUT_S = 30.0


@dataclass
class _Line:
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    producer: Producer | None = None
    queue: Queue | None = None
    used_s: float = 0.0
    callers: int = 0

    async def hang_up(self) -> None:
        producer, self.producer = self.producer, None
        if producer:
            await producer.aclose()


class ProducerService:
    def __init__(self, streams: StreamService, data: DataPlanes) -> None:
        self._streams = streams
        self._data = data
        self._lines: dict[str, _Line] = {}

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
        line = self._lines.setdefault(stream, _Line())
        line.callers += 1
        try:
            async with line.turn:
                if line.producer is None or not self._streams.is_open(stream, options, line.queue):
                    await line.hang_up()
                    line.queue = await self._streams.open(stream, options, may_add_model=may_add_model)
                    line.producer = await self._open_producer(stream, line.queue)
                producer = line.producer
            async with asyncio.timeout(_SEND_TIMEOUT_S):
                seq = await producer.send(image, meta, captured_at)
        except TimeoutError:
            raise Unavailable(
                f"the queue of {stream} is full or out of reach; slow down, for this frame may yet get in"
            ) from None
        finally:
            line.callers -= 1
            line.used_s = now_s()
        return Accepted(stream=stream, run=producer.run, seq=seq)

    def blocked(self) -> list[str]:
        """The streams whose last frame the broker has not taken."""
        return [name for name, line in self._lines.items() if line.producer and line.producer.is_blocked]

    async def hang_up_idle(self, idle_s: float = IDLE_S) -> None:
        idle = [name for name, line in self._lines.items() if not line.callers and now_s() - line.used_s >= idle_s]
        await asyncio.gather(*[self._lines.pop(name).hang_up() for name in idle])

    async def _open_producer(self, stream: str, queue: Queue) -> Producer:
        producer = Producer(stream, queue, self._data, DirectRunManager(stream, queue, self._data))
        await producer.open()
        return producer
