"""Reads what workers publish for the history, from a queue of the test's own."""

import contextlib
import secrets

from dualplane.schemas.codec import decode
from dualplane.schemas.wire.queues import temporary_queue


@contextlib.asynccontextmanager
async def overheard(topology, plane, tenant, key, kind):
    """A list that grows with each message."""
    messages = []
    queue = temporary_queue(f"{tenant}/*", secrets.token_hex(4)).model_copy(update={"binding": key})
    await topology.declare(queue)
    consumer = await plane.consume(queue, lambda each: messages.append(decode(each.body, kind)), prefetch=1000)
    try:
        yield messages
    finally:
        await consumer.close()
