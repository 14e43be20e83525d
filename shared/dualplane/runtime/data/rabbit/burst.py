"""Times a short burst through a lane, to the broker and back, in queues that end with the test."""

import asyncio
import os
from collections.abc import Sequence

from aiormq.abc import AbstractChannel, DeliveredMessage

from dualplane.runtime.data.rabbit.properties import properties
from dualplane.runtime.service.timing import now_s
from dualplane.schemas.limits import KIB, MIB

_MESSAGE_BYTES = 256 * KIB
_MOST_BYTES = 32 * MIB
_SENDING_S = 0.7
_UNCONFIRMED = 2


async def time_burst(channels: Sequence[AbstractChannel]) -> tuple[float, float]:
    """Bytes a second, sent and received. Each channel is on a connection of its own, which the caller then closes."""
    queues = {channel: (await channel.queue_declare(exclusive=True)).queue or "" for channel in channels}
    body, sent = os.urandom(_MESSAGE_BYTES), 0

    async def send(channel: AbstractChannel) -> None:
        nonlocal sent
        while now_s() < started_s + _SENDING_S and sent * _MESSAGE_BYTES < _MOST_BYTES:
            sent += 1
            await channel.basic_publish(body, routing_key=queues[channel], properties=properties(persistent=False))

    started_s = now_s()
    await asyncio.gather(*(send(channel) for channel in channels for _ in range(_UNCONFIRMED)))
    sent_s = now_s()
    arrivals = asyncio.Semaphore(0)

    async def receive(_: DeliveredMessage) -> None:
        arrivals.release()

    await asyncio.gather(*(channel.basic_consume(queue, receive, no_ack=True) for channel, queue in queues.items()))
    for _ in range(sent):
        await arrivals.acquire()
    return sent * _MESSAGE_BYTES / (sent_s - started_s), sent * _MESSAGE_BYTES / (now_s() - sent_s)
