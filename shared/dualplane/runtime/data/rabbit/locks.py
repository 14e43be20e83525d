"""The locks that give a queue one consumer and one producer: exclusive consumers on empty classic queues."""

import asyncio
from collections.abc import Callable
from functools import partial

from aiormq.abc import AbstractChannel, DeliveredMessage

from dualplane.runtime.data.plane import Missing
from dualplane.runtime.data.rabbit import layout
from dualplane.runtime.data.rabbit.errors import broker_call
from dualplane.runtime.data.rabbit.pool import ConnectionPool
from dualplane.runtime.service.timing import cancel_all, now_s

_PROBE_TIMEOUT_S = 75.0
"""Longer than the broker blocks: a blocked channel cannot be closed without its connection."""
_STRAGGLER_WAIT_S = 0.2
_SAME_OUTAGE_S = 5.0
_ELECTION_S = 1.0
"""RabbitMQ closes the whole connection of whoever asks a queue without a leader for its checkpoint."""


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

    def survives(self, cancelled_tag: str | None) -> bool:
        """Whether the broker has ended only a consumer that the lock can do without."""
        if cancelled_tag not in self._held:
            return False
        self._held.remove(cancelled_tag)
        return len(self._held) >= layout.LOCK_MAJORITY


class ReplicaProbe:
    """Finds the copies of a lock whose nodes are up.

    RabbitMQ 4.2 blocks a channel for a minute when it names a classic queue whose node is down, and the channel
    keeps its locks meanwhile. So each copy is first tried on a channel that holds nothing.
    """

    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        self._probes: dict[tuple[str, str], asyncio.Task[bool]] = {}
        self._degraded_until_s = 0.0
        self._elected_s = 0.0

    async def reachable(self, tenant: str, copies: list[str]) -> list[str]:
        """In their order. When a node may just have gone, it returns once the queues should have new leaders."""
        found = await self._answering(tenant, copies)
        if layout.LOCK_MAJORITY <= len(found) < len(copies):
            if now_s() > self._degraded_until_s:
                self._elected_s = now_s() + _ELECTION_S
            self._degraded_until_s = now_s() + _SAME_OUTAGE_S
            await asyncio.sleep(max(self._elected_s - now_s(), 0))
        return found

    async def _answering(self, tenant: str, copies: list[str]) -> list[str]:
        """Once a majority has answered, it waits only a moment for the rest."""
        probes = {copy: self._probe_of(tenant, copy) for copy in copies}

        def found() -> list[str]:
            return [copy for copy, probe in probes.items() if probe.done() and probe.result()]

        async with self._pool.call():
            while pending := [probe for probe in probes.values() if not probe.done()]:
                if len(found()) >= layout.LOCK_MAJORITY:
                    await asyncio.wait(pending, timeout=_STRAGGLER_WAIT_S)
                    break
                if len(found()) + len(pending) < layout.LOCK_MAJORITY:
                    break
                await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            return found()

    async def close(self) -> None:
        await cancel_all(self._probes.values())

    def _probe_of(self, tenant: str, copy: str) -> asyncio.Task[bool]:
        """One at a time for each copy, which bounds the blocked channels."""
        key = (tenant, copy)

        def forget(probe: asyncio.Task[bool]) -> None:
            del self._probes[key]
            if not probe.cancelled():
                probe.exception()  # Of no interest once nobody waits for it.

        if key not in self._probes:
            self._probes[key] = asyncio.create_task(self._probe(tenant, copy))
            self._probes[key].add_done_callback(forget)
        return self._probes[key]

    async def _probe(self, tenant: str, copy: str) -> bool:
        async with self._pool.call():
            channel = await self._pool.channel(tenant, "consume")
        try:
            async with broker_call(f"the node of {copy}", _PROBE_TIMEOUT_S):
                await channel.basic_get(copy)  # Needs only the right to read, and closing puts a message back.
        except Missing:
            return False
        await self._pool.close_channel(channel)
        return True
