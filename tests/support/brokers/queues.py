"""Fills and reads the queues of a data plane, real or in memory."""

import asyncio
import contextlib

import pytest

from dualplane.runtime.data.plane import Full, Locked
from dualplane.schemas.wire.queues import frame_queue
from tests.support.waiting import eventually


async def declared(data, queue, **changes):
    queue = queue.model_copy(update=changes)
    await data.topology.declare(queue)
    return queue


async def frames(data, delivery, count=0, **changes):
    """A frame queue that holds the numbers below `count`."""
    queue = await declared(data, frame_queue(f"{data.tenant}/dock 1.ü", delivery), **changes)
    sender = await data.client().produce(queue)
    for number in range(count):
        await sender.send(b"%d" % number)
    await sender.close()
    return queue


async def consume_soon(plane, queue):
    """The consumer and what it gets, as soon as the last one's lease is free."""
    got = []

    async def attempt():
        with contextlib.suppress(Locked):
            return await plane.consume(queue, got.append)

    return await eventually(attempt), got


async def read_all(plane, queue, count):
    consumer, got = await consume_soon(plane, queue)
    acked = 0
    while acked < count:
        await eventually(lambda acked=acked: len(got) > acked)
        acked = len(got)
        await consumer.ack(got[acked - 1].tag)
    await consumer.close()
    return [delivered.body for delivered in got]


def numbers(*limits):
    return [b"%d" % number for number in range(*limits)]


async def fill(send):
    """What was accepted before the first refusal. A quorum queue may take a little more than its limit."""
    accepted = []
    with pytest.raises(Full):  # noqa: PT012
        for number in range(200):
            await send(b"%100d" % number)
            accepted.append(b"%100d" % number)
            await asyncio.sleep(0.005)
    return accepted
