"""A stream that is open for sending."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from typing import Any

from pydantic import ValidationError

from dualplane.client.gateway import GatewayClient, route
from dualplane.client.images import Channels, Image, encoded, needs_encoding
from dualplane.runtime.delivery.producer import BLOCKED_AFTER_S, Producer
from dualplane.runtime.service.timing import cancel_all, until_next_tick_s
from dualplane.schemas.api.bodies import OpenedRun, RunEnd, StreamLocation
from dualplane.schemas.errors import DualplaneError, InvalidInput, Unavailable, first_mistake
from dualplane.schemas.wire.frames import Origin
from dualplane.schemas.wire.queues import Queue


class Stream:
    """A stream that is open for sending, as `Cluster.publish` yields it."""

    def __init__(self, producer: Producer, delivery: str) -> None:
        self.name = producer.stream
        self.run = producer.run
        """New each time the stream is opened. A frame is named `(name, run, seq)`."""
        self.delivery = delivery
        self._producer = producer
        self._encoding = asyncio.Lock()

    async def send(
        self,
        image: Image,
        meta: Mapping[str, Any] | None = None,
        *,
        captured_at: float | None = None,
        channels: Channels = "bgr",
        timeout_s: float | None = None,
        last: bool = False,
    ) -> int:
        """Sends a frame, and returns its `seq` once the broker has accepted it.

        `image` is an encoded file's bytes, or a `uint8` array whose colours are in the order `channels`.
        `meta` and `captured_at` (Unix time, by default now) come back with the result.

        It waits while a lossless queue is full, and for up to a minute while the broker is out of
        reach. A frame whose send was cancelled, or raised `Unavailable`, may still be delivered.
        `last` says that a recording ends with this frame, and so does every visit to a zone.
        """
        async with self._encoding:  # Concurrent calls keep the order in which they were made.
            data = (
                await asyncio.to_thread(encoded, image, channels) if needs_encoding(image) else encoded(image, channels)
            )
        try:
            async with contextlib.nullcontext() if timeout_s is None else asyncio.timeout(timeout_s):
                return await self._producer.send(data, meta, captured_at, Origin(last=True) if last else None)
        except ValidationError as error:
            raise first_mistake(error) from None
        except TimeoutError:
            raise Unavailable(f"the queue of {self.name} was full or out of reach for {timeout_s} s") from None

    def skip_to(self, seq: int) -> None:
        """Leaves frames out, for a producer that cannot wait. The next frame that it sends gets this `seq`.

        Subscribers get those in between as `dropped`, even if the stream is closed before another is sent.
        """
        if not isinstance(seq, int) or not 0 <= seq < 2**53:
            raise InvalidInput(f"a frame's seq cannot be {seq!r}; give a whole number, counted from 0")
        self._producer.skip_to(seq)


class GatewayRunManager:
    """Has the gateway open and close a stream's runs, which a producer's token may not do on the broker."""

    def __init__(self, stream: str, gateway: GatewayClient) -> None:
        self._stream = stream
        self._gateway = gateway

    async def locate(self) -> Queue:
        return (await self._gateway.ask(StreamLocation, "GET", route("streams", self._stream))).queue

    async def open_run(self) -> OpenedRun:
        return await self._gateway.ask(OpenedRun, "POST", route("streams", self._stream, "runs"))

    async def close_run(self, run: str, count: int) -> None:
        await self._gateway.call("POST", route("streams", self._stream, "runs", run, "end"), RunEnd(count=count))


@contextlib.asynccontextmanager
async def reporting_blockage(producer: Producer, gateway: GatewayClient) -> AsyncIterator[None]:
    """Tells the gateway while the broker takes no frames. It would otherwise call the stream idle."""

    async def report() -> None:
        while True:
            await asyncio.sleep(until_next_tick_s(BLOCKED_AFTER_S))
            if producer.is_blocked:
                with contextlib.suppress(DualplaneError):
                    await gateway.call("POST", route("streams", producer.stream, "blocked"), timeout_s=BLOCKED_AFTER_S)

    task = asyncio.create_task(report())
    try:
        yield
    finally:
        await cancel_all([task])
