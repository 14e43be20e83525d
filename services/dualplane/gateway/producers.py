"""Sends frames for callers that speak only HTTP: those of a stream, and single images."""

import asyncio
import contextlib
import secrets
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dualplane.gateway.queues.manager import QueueManager
from dualplane.gateway.state.streams import StreamService
from dualplane.runtime.data.brokers import DataPlanes, on_first
from dualplane.runtime.data.plane import Consumer, DataPlane, Delivered
from dualplane.runtime.delivery.producer import BLOCKED_AFTER_S, DirectRunManager, Producer, new_run_id
from dualplane.runtime.service.base import Spawn
from dualplane.runtime.service.timing import now_s
from dualplane.schemas.api.bodies import Accepted, StreamOptions
from dualplane.schemas.codec import Malformed, decode, encode
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.names import INTERNAL_PREFIX
from dualplane.schemas.wire.frames import Frame
from dualplane.schemas.wire.queues import Queue, temporary_queue
from dualplane.schemas.wire.results import Result, ResultBatch

IDLE_S = 30.0
"""After so long without a frame the run ends, and the stream is free for another producer."""

_SEND_TIMEOUT_S = 30.0
_BLOCKED_FOR_S = 2.5 * BLOCKED_AFTER_S
_INFER_DEADLINE_S = 30.0
_INFERS_AT_ONCE = 4  # For each stream. Even of the largest frames, its queue then sheds none.


@dataclass
class _Session:
    """The producer of one stream, kept open between requests."""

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
    """Does for a producer what it cannot do on the broker: sends its frames, and starts and ends its runs."""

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


class InferService:
    """Answers single images. Each is a run of one frame on an internal stream that all gateways share."""

    def __init__(self, queues: QueueManager, streams: StreamService, data: DataPlanes, spawn: Spawn) -> None:
        self._queues = queues
        self._streams = streams
        self._data = data
        self._spawn = spawn
        self._listeners: dict[tuple[DataPlane, str], Consumer] = {}
        self._listen_lock = asyncio.Lock()
        self._slots: defaultdict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_INFERS_AT_ONCE))
        self._pending: dict[str, asyncio.Future[Result]] = {}

    async def infer(self, tenant: str, model: str, image: bytes, *, may_add_model: bool) -> Result:
        stream = f"{tenant}/{INTERNAL_PREFIX}{model}"
        options = StreamOptions(model=model, deadline=_INFER_DEADLINE_S)
        queue = await self._streams.open(stream, options, may_add_model=may_add_model)
        plane = await on_first(self._data.values(), lambda each: self._listen(each, tenant))
        run = new_run_id()
        self._pending[run] = asyncio.get_running_loop().create_future()
        try:
            async with asyncio.timeout(_INFER_DEADLINE_S), self._slots[stream]:
                sender = await plane.produce(queue, exclusive=False)
                try:
                    now = time.time()
                    await sender.send(encode(Frame(run=run, seq=0, sent_at=now, captured_at=now, image=image)))
                finally:
                    await sender.close()
                return await self._pending[run]
        except TimeoutError:
            raise Unavailable(f"no worker answered within {_INFER_DEADLINE_S:g} s; see `dualplane status`") from None
        finally:
            del self._pending[run]

    async def _listen(self, plane: DataPlane, tenant: str) -> DataPlane:
        key = (plane, tenant)
        async with self._listen_lock:
            if listener := self._listeners.get(key):
                if not listener.lost.is_set():
                    return plane
                await self._listeners.pop(key).close()
            await plane.ping()
            queue = temporary_queue(f"{tenant}/{INTERNAL_PREFIX}*", secrets.token_hex(16))
            await self._queues.declare_temporary(queue)
            self._listeners[key] = await plane.consume(queue, lambda each: self._receive(key, each))
            return plane

    def _receive(self, key: tuple[DataPlane, str], delivered: Delivered) -> None:
        with contextlib.suppress(Malformed):
            for outcome in decode(delivered.body, ResultBatch).outcomes:
                answer = self._pending.get(outcome.run)
                if isinstance(outcome, Result) and answer and not answer.done():
                    answer.set_result(outcome)
        if listener := self._listeners.get(key):
            self._spawn(listener.ack(delivered.tag))
