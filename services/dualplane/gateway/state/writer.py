"""Every change to the desired state, one at a time, with the broker's queues kept in step."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from dualplane.gateway.fixes import delete_command
from dualplane.gateway.queues.bindings import queue_of
from dualplane.gateway.queues.manager import QueueManager, retires_frame_queue
from dualplane.gateway.queues.retirement import would_lose_leave_events
from dualplane.gateway.state.site_plan import Step, check_schedules, tenants
from dualplane.policy.cluster.membership import HEARTBEAT_PERIOD_S, Membership, steady_period_s
from dualplane.policy.cluster.secret_fields import without_camera_secrets
from dualplane.runtime.control.plane import Conflict
from dualplane.runtime.control.store import Store
from dualplane.runtime.data.brokers import DataPlanes
from dualplane.runtime.data.plane import DataPlane, Missing
from dualplane.runtime.service.timing import wall_s
from dualplane.schemas.errors import Refused
from dualplane.schemas.names import DEFAULT_TENANT, matches
from dualplane.schemas.records.base import DesiredRecord
from dualplane.schemas.records.bookmarks import BookmarkRecord
from dualplane.schemas.records.cluster import (
    CursorRecord,
    RetiredQueue,
    StreamRecord,
    SubscriptionRecord,
    TenantRecord,
    TokenRecord,
)
from dualplane.schemas.wire.queues import Queue
from dualplane.schemas.wire.reasons import LOSES_RESULTS

log = logging.getLogger(__name__)

_RETIRED_AT_ONCE = 64
_BOOKMARK_ATTEMPTS = 10


def _retires_frame_queue(step: Step) -> bool:
    return retires_frame_queue(step.old, step.new)


class StateWriter:
    """Writes records, with their queues and with the records that depend on them."""

    def __init__(self, store: Store, membership: Membership, data: DataPlanes, queues: QueueManager) -> None:
        self.records = store.records
        self.lock = asyncio.Lock()
        self._store = store
        self._membership = membership
        self._data = data
        self._queues = queues
        self.on_new_tenant: list[Callable[[str], Awaitable[None]]] = []
        """Each is awaited before the tenant gets its first stream."""

    @contextlib.asynccontextmanager
    async def editing(self) -> AsyncIterator[Store]:
        """Inside, `records` are fresh and nobody else in this gateway writes. A record with a queue needs `perform`."""
        async with self.lock:
            await self._store.refresh()
            try:
                yield self._store
            finally:
                await self._store.announce()

    async def refresh(self) -> None:
        await self._store.refresh()

    async def delete(self, record: DesiredRecord, *, force: bool) -> None:
        if not force:
            await self.check_nothing_is_lost([Step(record, None)])
        await self.perform(Step(record, None))

    async def check_nothing_is_lost(self, steps: Sequence[Step]) -> None:
        """Refuses steps that would delete a lossless queue with something in it."""
        await self._check_losses_are_reported(steps)
        deleted = [
            (step.old, queue)
            for step in steps
            if step.old and (queue := queue_of(step.old)) and queue.lossless and queue != queue_of(step.new)
        ]
        if deleted:  # Only a fresh heartbeat tells what a worker holds.
            await asyncio.sleep(steady_period_s("worker") + HEARTBEAT_PERIOD_S)
        for record, queue in deleted:
            if any([await self._may_hold_any(record.name, queue, plane) for plane in self._data.values()]):
                what = "frames waiting" if queue.carries == "frames" else "results waiting, or a reader"
                discard = delete_command(record.kind, record.name, force=True)
                raise Refused(f"{record.kind} {record.name} has {what}; let it finish, or discard it with {discard}")

    async def _check_losses_are_reported(self, steps: Sequence[Step]) -> None:
        """Until a full subscription has room, what it is owed of a stream is kept beside the stream's queue."""
        removed = [step.old.pattern for step in steps if isinstance(step.old, SubscriptionRecord) and not step.new]
        for step in filter(_retires_frame_queue, steps):
            name, queue = step.change.name, queue_of(step.old)
            if queue is None or any(matches(pattern, name) for pattern in removed):
                continue
            reasons = [worker.streams[name].reason for worker in self._membership.alive("worker") if worker.runs(name)]
            if LOSES_RESULTS in reasons:
                owed = f"which results of {name} it lost"
            elif step.new is None and await would_lose_leave_events(self._data, name, queue):
                owed = f"that the visits of {name} have ended"
            else:
                continue
            raise Refused(
                f"a full subscription has yet to be told {owed}; first read or delete the one that "
                f"`dualplane subscription list` shows, or run {delete_command('stream', name, force=True)}"
            )

    async def _may_hold_any(self, name: str, queue: Queue, plane: DataPlane) -> bool:
        try:
            backlog = await plane.backlog(queue)
        except Missing:
            return False
        held = [worker.streams[name].held for worker in self._membership.alive("worker") if worker.runs(name)]
        known_idle = queue.carries == "frames" and held and not any(held)
        return bool(backlog.waiting or (backlog.has_consumer and not known_idle))

    async def perform(self, *steps: Step) -> None:
        """Caps are set once for all steps, since each change of one touches all its queues."""
        check_schedules(steps, self.records)  # Here, since every way of changing a stream comes through.
        known = tenants(self.records)
        for retires, group in itertools.groupby(steps, _retires_frame_queue):
            if retires:
                await self._retire(list(group))
            else:
                for step in group:
                    await self._perform(step)
                    if isinstance(step.new, TenantRecord) and step.new.name not in known:
                        await asyncio.gather(*(notify(step.new.name) for notify in self.on_new_tenant))
        edited = [step.change.name for step in steps if isinstance(step.old or step.new, TenantRecord)]
        if edited or any(queue_of(step.old or step.new) for step in steps):
            await self._queues.caps.cap_permanent()
        for tenant in edited:
            await self._queues.caps.cap_temporary(tenant)

    async def _retire(self, steps: list[Step]) -> None:
        """Many at once, since each queue is deleted only when its worker has heard of the change and let go."""
        for start in range(0, len(steps), _RETIRED_AT_ONCE):
            retired: list[RetiredQueue] = []
            for step in steps[start : start + _RETIRED_AT_ONCE]:
                assert isinstance(step.old, StreamRecord)
                retired.append(RetiredQueue(name=step.old.name, delivery=step.old.spec.delivery, at=wall_s()))
                await self._store.put(retired[-1])  # First: if we fail or die below, a repair finishes the work.
                await self._perform(step)
            await self._store.announce()
            errors = await asyncio.gather(*map(self._queues.delete_retired, retired), return_exceptions=True)
            for error in filter(None, errors):
                raise error

    async def _perform(self, step: Step) -> None:
        old, new = step.old, step.new
        await self._queues.before_write(old, new)
        if isinstance(new, StreamRecord):  # In case a gateway died between the next two writes.
            await self._drop_stale_bookmark(new.name)
        if new:
            await self._store.put(new)
        elif old:
            await self._store.delete(type(old), old.name)
        if isinstance(old, StreamRecord):
            await self._drop_stale_bookmark(old.name)
        if isinstance(old, TenantRecord) and not new and old.name != DEFAULT_TENANT:
            # Or its tokens would work again for a later tenant of the same name.
            for token in [token for token in self.records.of(TokenRecord).values() if token.tenant == old.name]:
                await self._store.delete(TokenRecord, token.name)
        await self._queues.after_write(old, new)
        if isinstance(old, SubscriptionRecord) and not new:
            await self._store.delete(CursorRecord, old.name)
        log.info("%s %s %s", step.change.action, step.change.kind, step.change.name)

    async def _drop_stale_bookmark(self, stream: str) -> None:
        """A bookmark goes with its stream or its source, so that either plays from the start when it is back."""
        for attempts_left in reversed(range(_BOOKMARK_ATTEMPTS)):
            bookmark, record = self.records.of(BookmarkRecord).get(stream), self.records.of(StreamRecord).get(stream)
            if bookmark is None or (record and without_camera_secrets(record.spec).source == bookmark.source):
                return
            try:
                await self._store.delete(BookmarkRecord, stream)
                return
            except Conflict:  # An ingest service has written it meanwhile.
                if not attempts_left:
                    raise
                await self._store.refresh()
