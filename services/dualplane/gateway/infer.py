"""Answers single images. Each is a run of one frame on an internal stream that all gateways share."""

import asyncio
import contextlib
import secrets
import time
from collections import defaultdict

from dualplane.gateway.queues.manager import QueueManager
from dualplane.gateway.state.streams import StreamService
from dualplane.runtime.data.brokers import DataPlanes, on_first
from dualplane.runtime.data.plane import Consumer, DataPlane, Delivered
from dualplane.runtime.delivery.producer import new_run_id
from dualplane.runtime.service.base import Spawn
from dualplane.schemas.api.bodies import StreamOptions
from dualplane.schemas.codec import Malformed, decode, encode
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.names import INTERNAL_PREFIX
from dualplane.schemas.wire.frames import Frame
from dualplane.schemas.wire.queues import temporary_queue
from dualplane.schemas.wire.results import Result, ResultBatch

_DEADLINE_S = 30.0
_AT_ONCE = 4  # For each stream. Even of the largest frames, its queue then sheds none.


class InferService:
    def __init__(self, queues: QueueManager, streams: StreamService, data: DataPlanes, spawn: Spawn) -> None:
        self._queues = queues
        self._streams = streams
        self._data = data
        self._spawn = spawn
        self._listeners: dict[tuple[DataPlane, str], Consumer] = {}
        self._listening = asyncio.Lock()
        self._room: defaultdict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_AT_ONCE))
        self._open: dict[str, asyncio.Future[Result]] = {}

    async def ask(self, tenant: str, model: str, image: bytes, *, may_add_model: bool) -> Result:
        stream = f"{tenant}/{INTERNAL_PREFIX}{model}"
        options = StreamOptions(model=model, deadline=_DEADLINE_S)
        queue = await self._streams.open(stream, options, may_add_model=may_add_model)
        plane = await on_first(self._data.values(), lambda each: self._listen(each, tenant))
        run = new_run_id()
        self._open[run] = asyncio.get_running_loop().create_future()
        try:
            async with asyncio.timeout(_DEADLINE_S), self._room[stream]:
                sender = await plane.produce(queue, exclusive=False)
                try:
                    now = time.time()
                    await sender.send(encode(Frame(run=run, seq=0, sent_at=now, captured_at=now, image=image)))
                finally:
                    await sender.close()
                return await self._open[run]
        except TimeoutError:
            raise Unavailable(f"no worker answered within {_DEADLINE_S:g} s; see `dualplane status`") from None
        finally:
            del self._open[run]

    async def _listen(self, plane: DataPlane, tenant: str) -> DataPlane:
        key = (plane, tenant)
        async with self._listening:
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
                answer = self._open.get(outcome.run)
                if isinstance(outcome, Result) and answer and not answer.done():
                    answer.set_result(outcome)
        if listener := self._listeners.get(key):
            self._spawn(listener.ack(delivered.tag))
