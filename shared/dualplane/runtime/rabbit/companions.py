"""The small queues beside a stream's own: its two locks, and the note that an owner leaves."""

from collections.abc import Callable

from aiormq.abc import AbstractChannel, DeliveredMessage

from dualplane.runtime.rabbit import layout
from dualplane.runtime.rabbit.properties import properties
from dualplane.schemas.queues import Queue


async def lock_consumer(channel: AbstractChannel, queue: Queue) -> None:
    await _lock(channel, layout.consumer_lock(queue), lambda _: None)


async def lock_producer(channel: AbstractChannel, queue: Queue, receive: Callable[[bytes], None]) -> None:
    """`receive` gets what the stream's owner tells the producer."""
    await _lock(channel, layout.producer_lock(queue), receive)


async def tell_producer(channel: AbstractChannel, queue: Queue, body: bytes) -> None:
    await channel.basic_publish(body, routing_key=layout.producer_lock(queue), properties=properties(persistent=False))


async def take_note(channel: AbstractChannel, queue: Queue) -> bytes | None:
    return (await channel.basic_get(layout.notes(queue), no_ack=True)).body or None


async def leave_note(channel: AbstractChannel, queue: Queue, note: bytes) -> None:
    await channel.basic_publish(note, routing_key=layout.notes(queue), properties=properties(persistent=True))


async def _lock(channel: AbstractChannel, name: str, receive: Callable[[bytes], None]) -> None:
    async def on_message(message: DeliveredMessage) -> None:
        receive(message.body)

    await channel.basic_consume(name, on_message, exclusive=True, no_ack=True)
