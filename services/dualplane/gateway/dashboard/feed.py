"""Reads one tenant's previews from one broker, through any outage, until it is cancelled."""

import asyncio
import contextlib
from collections.abc import Callable

from dualplane.runtime.data.plane import DataPlane, Delivered, Topology
from dualplane.runtime.service.timing import wait_for_any
from dualplane.schemas.codec import Malformed, decode
from dualplane.schemas.errors import DualplaneError
from dualplane.schemas.names import tenant_of
from dualplane.schemas.wire.previews import Preview
from dualplane.schemas.wire.queues import Queue

_RETRY_S = 1.0


async def read_previews(queue: Queue, topology: Topology, plane: DataPlane, show: Callable[[Preview], None]) -> None:
    while True:
        with contextlib.suppress(DualplaneError):  # The status reports a broker that is down.
            await topology.declare(queue)
            await _read_until_lost(queue, plane, show)
        await asyncio.sleep(_RETRY_S)


async def _read_until_lost(queue: Queue, plane: DataPlane, show: Callable[[Preview], None]) -> None:
    arrived, last_tag = asyncio.Event(), 0

    def receive(delivered: Delivered) -> None:
        nonlocal last_tag
        last_tag = delivered.tag
        arrived.set()
        with contextlib.suppress(Malformed):
            preview = decode(delivered.body, Preview)
            if tenant_of(preview.stream) == queue.tenant:
                show(preview)

    consumer = await plane.consume(queue, receive)
    try:
        while not consumer.lost.is_set():
            await wait_for_any(arrived, consumer.lost)
            if arrived.is_set():
                arrived.clear()
                await consumer.ack(last_tag)
    finally:
        await consumer.close()
