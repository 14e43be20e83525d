"""Retires and deletes outputs' queues, without losing what is in them uncounted."""

import asyncio
import contextlib
import logging

from dualplane.gateway.outputs.accounts import Accounts
from dualplane.gateway.outputs.backlog import OutputBacklog
from dualplane.gateway.outputs.selections import with_new_queue
from dualplane.runtime.data.brokers import BROKER_FAILURES, DataPlanes, on_each
from dualplane.runtime.data.plane import PREFETCH, DataPlane, Locked, Missing, Topology
from dualplane.runtime.service.timing import now_s
from dualplane.schemas.errors import DualplaneError, Unavailable
from dualplane.schemas.records.cluster import OutputRecord
from dualplane.schemas.wire.queues import Queue, selection_queue

log = logging.getLogger(__name__)

_COUNTING_S = 120.0
_OTHER_GATEWAY_S = 10.0
"""For another gateway to hear of a deletion, and let go."""
_RETRY_S = 0.1


class OutputQueues:
    def __init__(self, topology: Topology, data: DataPlanes, accounts: Accounts) -> None:
        self._topology = topology
        self._data = data
        self._accounts = accounts

    async def retire_earlier(self, output: OutputRecord) -> None:
        with contextlib.suppress(*BROKER_FAILURES):  # `tidied` does it again.
            for selection in output.earlier:
                await self._unbind(selection_queue(output.name, selection))

    async def tidied(self, output: OutputRecord) -> OutputRecord:
        """Deletes the earlier queues that have been sent. Returns the output as it is then to be stored."""
        if output.queue_number is None:  # The broker sheds from such a queue at a restart, and for a tenant's cap.
            return with_new_queue(output, output)
        left = []
        for selection in output.earlier:
            queue = selection_queue(output.name, selection)
            await self._unbind(queue)
            if all([await _is_empty(queue, plane) for plane in self._data.values()]):
                await self._topology.delete(queue)
            else:
                left.append(selection)
        return output.model_copy(update={"earlier": tuple(left)})

    async def count_if_lost(self, output: OutputRecord) -> None:
        """Call before its queue is declared again."""
        queue = selection_queue(output.name, output.selection)
        try:
            await on_each(self._data, lambda plane: plane.backlog(queue), (Unavailable,))
        except Missing:
            self._accounts.of(output.name).count_gap("queue_lost")
            await self._accounts.save()

    async def discard(self, output: OutputRecord) -> None:
        """Counts what waits, and deletes the queues."""
        account = self._accounts.of(output.name)
        for selection in output.selections:
            queue = selection_queue(output.name, selection)
            try:
                await self._unbind(queue)
                async with asyncio.timeout(_COUNTING_S):
                    for plane in self._data.values():
                        await self._count(OutputBacklog(account, selection, plane, asyncio.Event()))
            except (DualplaneError, TimeoutError) as error:
                log.warning("cannot count the backlog of the deleted output %s: %r", output.name, error)
                account.count_gap("deleted_unread")
            await self._accounts.save()
            await self._topology.delete(queue)

    async def _unbind(self, queue: Queue) -> None:
        with contextlib.suppress(Missing):
            brokers = await self._topology.bindings(queue.tenant)
            if bound := {each for bindings in brokers for each in bindings if each.queue == queue.name}:
                await self._topology.rebind(queue.tenant, add=(), remove=sorted(bound))

    async def _count(self, backlog: OutputBacklog) -> None:
        deadline_s = now_s() + _OTHER_GATEWAY_S
        try:
            while True:
                try:
                    await backlog.open_if_filled()
                    break
                except Locked:
                    if now_s() >= deadline_s:
                        raise
                    await asyncio.sleep(_RETRY_S)
            while backlog.is_open:
                if count := backlog.count_oldest_as_lost(PREFETCH, "deleted"):
                    await backlog.finish(count)  # With no wait for the disk, since every other edit waits for us.
                await backlog.close_if_empty()
        finally:
            await backlog.close()


async def _is_empty(queue: Queue, plane: DataPlane) -> bool:
    try:
        backlog = await plane.backlog(queue)
    except Missing:
        return True
    return not backlog.waiting and not backlog.has_consumer
