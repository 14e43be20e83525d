"""The small queues beside a stream's own: its two locks, and the checkpoint that an owner leaves."""

import contextlib
from collections.abc import Callable
from functools import partial

from aiormq import exceptions as amqp
from aiormq.abc import AbstractChannel, DeliveredMessage
from pamqp.common import FieldTable

from dualplane.runtime.data.rabbit import layout
from dualplane.runtime.data.rabbit.properties import properties
from dualplane.schemas.wire.queues import Queue


class Lock:
    """An exclusive consumer on one queue, or, on a cluster, on most of its copies."""

    def __init__(self, names: list[str]) -> None:
        self.has_copies = len(names) > 1
        self._held = [*names]

    async def take(self, channel: AbstractChannel, receive: Callable[[bytes], None]) -> None:
        """Always in the same order, so that of two rivals one wins. `receive` gets what is sent to the holder."""

        async def on_message(name: str, message: DeliveredMessage) -> None:
            if self._held[:1] == [name]:  # Every copy gets it.
                receive(message.body)

        for name in [*self._held]:
            await channel.basic_consume(name, partial(on_message, name), exclusive=True, no_ack=True, consumer_tag=name)

    def outlasts(self, cancelled_tag: str | None) -> bool:
        """Whether the broker has ended only a consumer that the lock can do without."""
        if cancelled_tag not in self._held:
            return False
        self._held.remove(cancelled_tag)
        return len(self._held) >= layout.LOCK_MAJORITY


async def tell_producer(channel: AbstractChannel, queue: Queue, body: bytes) -> None:
    lock = layout.producer_lock(queue)
    headers: FieldTable = {"BCC": [*layout.copies(lock)]}
    with contextlib.suppress(amqp.DeliveryError):  # From a copy whose node is down. The others have it.
        await channel.basic_publish(body, routing_key=lock, properties=properties(persistent=False, headers=headers))


async def read_checkpoint(channel: AbstractChannel, queue: Queue) -> bytes | None:
    """Puts it back, since its reader may die before it has left another."""
    message = await channel.basic_get(layout.notes(queue))
    if message.delivery_tag:
        await channel.basic_reject(message.delivery_tag, requeue=True)
    return message.body or None


async def save_checkpoint(channel: AbstractChannel, queue: Queue, checkpoint: bytes) -> None:
    await channel.basic_publish(checkpoint, routing_key=layout.notes(queue), properties=properties(persistent=True))
