"""Reads many of a bucket's writes at once. With a long history of jobs, asking for each would slow every start."""

import asyncio
import contextlib
from typing import NamedTuple, Self

import nats.errors
from nats.aio.msg import Msg
from nats.js import JetStreamContext
from nats.js.api import AckPolicy, ConsumerConfig, DeliverPolicy, RawStreamMsg

_BATCH = 500
_DEADLINE_S = 2.0
_ABANDONED_AFTER_S = 10.0


class Write(NamedTuple):
    sequence: int
    subject: str
    value: bytes | None
    """None for a deletion."""

    @classmethod
    def of(cls, message: Msg | RawStreamMsg, sequence: int) -> Self:
        deleted = "KV-Operation" in (message.headers or {})
        return cls(sequence, message.subject or "", None if deleted else message.data or b"")


async def read_backlog(js: JetStreamContext, stream: str, sequence: int) -> list[Write]:
    """The writes from `sequence` on, without a hole. At any trouble it stops early, and the caller reads on."""
    writes: list[Write] = []
    config = ConsumerConfig(
        deliver_policy=DeliverPolicy.BY_START_SEQUENCE,
        opt_start_seq=sequence,
        ack_policy=AckPolicy.NONE,
        inactive_threshold=_ABANDONED_AFTER_S,
        mem_storage=True,
        num_replicas=1,
    )
    with contextlib.suppress(TimeoutError, nats.errors.Error):
        async with asyncio.timeout(_DEADLINE_S), contextlib.AsyncExitStack() as stack:
            consumer = await js.add_consumer(stream, config)
            reader = await js.pull_subscribe_bind(consumer.name, stream)
            stack.push_async_callback(reader.unsubscribe)
            pending = consumer.num_pending
            while pending:
                for message in await reader.fetch(min(pending, _BATCH)):
                    place, pending = message.metadata.sequence, message.metadata.num_pending
                    if place.consumer != len(writes) + 1:
                        return writes
                    writes.append(Write.of(message, place.stream))
    return writes
