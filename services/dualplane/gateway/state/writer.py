"""Every change to the desired state, one at a time, with the broker's queues kept in step."""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence

from dualplane.gateway.fixes import delete_command
from dualplane.gateway.outputs.dispatch import Dispatch
from dualplane.gateway.queues.bindings import Bindings, ReaderRecord, reader_records
from dualplane.gateway.queues.caps import QueueCaps
from dualplane.gateway.queues.retirement import close_out, copy_checkpoint, would_lose_a_leave
from dualplane.gateway.state.drawn_zones import keep_drawn_zones
from dualplane.gateway.state.dry_runs import DryRuns
from dualplane.gateway.state.model_files import ModelFiles
from dualplane.gateway.state.site_plan import (
    Step,
    check_guarantees,
    check_references,
    check_room,
    plan_site,
    tenants,
    unknown_model,
)
from dualplane.inference.sources import CATALOG
from dualplane.policy.cluster.membership import HEARTBEAT_PERIOD_S, Membership
from dualplane.policy.cluster.records import Records
from dualplane.runtime.control.plane import Conflict
from dualplane.runtime.control.store import Store
from dualplane.runtime.data.brokers import BROKER_FAILURES, DataPlanes, on_each
from dualplane.runtime.data.plane import DataPlane, Missing, Topology
from dualplane.runtime.service.timing import wall_s
from dualplane.schemas.api.bodies import Applied
from dualplane.schemas.errors import Refused, Unavailable
from dualplane.schemas.names import DEFAULT_TENANT, is_internal, matches, tenant_of
from dualplane.schemas.records.base import DesiredRecord
from dualplane.schemas.records.bookmarks import BookmarkRecord
from dualplane.schemas.records.cluster import (
    CursorRecord,
    ModelRecord,
    OutputRecord,
    RetiredQueue,
    StreamRecord,
    SubscriptionRecord,
    TenantRecord,
    TokenRecord,
)
from dualplane.schemas.site.models import ModelSpec
from dualplane.schemas.site.spec import Site
from dualplane.schemas.wire.queues import Queue, durable_queue, frame_queue, selection_queue
from dualplane.schemas.wire.reasons import LOSES_RESULTS

log = logging.getLogger(__name__)

_ATTEMPTS = 10


async def drop_stale_bookmark(store: Store, stream: str) -> None:
    """An ingest service may be writing it meanwhile."""
    for attempts_left in reversed(range(_ATTEMPTS)):
        bookmark, record = store.records.of(BookmarkRecord).get(stream), store.records.of(StreamRecord).get(stream)
        if bookmark is None or (record and record.spec.source == bookmark.source):
            return
        try:
            await store.delete(BookmarkRecord, stream)
            return
        except Conflict:
            if not attempts_left:
                raise
            await store.refresh()


_RETIRED_AT_ONCE = 64
_ABANDONED_S = 20.0
"""No gateway that lives takes so long to delete a retired queue."""


def queue_of(record: DesiredRecord | None) -> Queue | None:
    if isinstance(record, StreamRecord):
        return frame_queue(record.name, record.spec.delivery)
    if isinstance(record, SubscriptionRecord):
        return durable_queue(record.name, record.pattern)
    if isinstance(record, OutputRecord):
        return selection_queue(record.name, record.selection)
    return None


def _pattern(record: DesiredRecord | None) -> str | None:
    return record.pattern if isinstance(record, ReaderRecord) else None


def _retires_frame_queue(step: Step) -> bool:
    """That of a stream which someone may subscribe to."""
    old = step.old
    return isinstance(old, StreamRecord) and not is_internal(old.name) and queue_of(old) != queue_of(step.new)


class StateWriter:
    def __init__(
        self,
        store: Store,
        membership: Membership,
        topology: Topology,
        data: DataPlanes,
        files: ModelFiles,
        dry_runs: DryRuns,
        outputs: Dispatch,
    ) -> None:
        self._outputs = outputs
        self._dry_runs = dry_runs
        self._allotments = QueueCaps(store, membership, topology)
        self._bindings = Bindings(store, membership, topology, queue_of)
        self._store = store
        self._membership = membership
        self._topology = topology
        self._data = data
        self._files = files
        self._turn = asyncio.Lock()
        self.on_new_tenant: list[Callable[[str], Awaitable[None]]] = []
        """Each is awaited before the tenant gets its first stream."""

    @property
    def records(self) -> Records:
        return self._store.records

    @contextlib.asynccontextmanager
    async def editing(self) -> AsyncIterator[None]:
        """Inside, `records` are fresh and nobody else in this gateway writes."""
        async with self._turn:
            await self._store.refresh()
            try:
                yield
            finally:
                await self._store.announce()

    async def apply(self, site: Site, *, dry_run: bool, prune: bool) -> Applied:
        await self._store.refresh()
        check_references(site, self.records)
        check_room(site, self.records, prune=prune)
        models = await self._resolve_models(site)  # Before our turn: it can take minutes.
        async with self.editing():
            plan = plan_site(site, models, self.records, prune=prune)
            steps = keep_drawn_zones(plan.steps, {**self.records.of(ModelRecord), **models})
            plan = dataclasses.replace(plan, steps=list(steps))
            check_guarantees(plan.steps, self.records, self._membership)
            await self.check_nothing_is_lost(plan.steps)
            if not dry_run:
                await self.perform(*plan.steps)
        return Applied(
            dry_run=dry_run,
            changes=[step.change for step in plan.steps if not is_internal(step.change.name)],
            not_pruned=[f"{record.kind} {record.name}" for record in plan.not_pruned],
            fit=await self._dry_runs.judge(plan.steps) if dry_run else None,
        )

    async def refresh(self) -> None:
        await self._store.refresh()

    async def require_model(self, name: str, *, may_add: bool) -> None:
        """With `may_add`, a catalog name is as good as a model of the site file."""
        if name not in self.records.of(ModelRecord):
            await self._store.refresh()
        if name in self.records.of(ModelRecord):
            return
        if not may_add or name not in CATALOG:
            raise unknown_model(name, [*self.records.of(ModelRecord), *(CATALOG if may_add else ())])
        record = await self._files.resolve(name, ModelSpec(source=name), None, from_site=False)
        async with self.editing():
            if name not in self.records.of(ModelRecord):
                await self.perform(Step(None, record))

    async def check_nothing_is_lost(self, steps: Sequence[Step]) -> None:
        await self._check_losses_are_told(steps)
        doomed = [
            (step.old, queue)
            for step in steps
            if step.old and (queue := queue_of(step.old)) and queue.lossless and queue != queue_of(step.new)
        ]
        if doomed:
            await asyncio.sleep(2.5 * HEARTBEAT_PERIOD_S)  # The broker cannot say what a worker holds; this will.
        for record, queue in doomed:
            if any([await self._may_hold_any(record.name, queue, plane) for plane in self._data.values()]):
                what = "frames waiting" if queue.carries == "frames" else "results waiting, or a reader"
                discard = delete_command(record.kind, record.name, force=True)
                raise Refused(f"{record.kind} {record.name} has {what}; let it finish, or discard it with {discard}")

    async def _check_losses_are_told(self, steps: Sequence[Step]) -> None:
        """Until a full subscription has room, what it is owed of a stream is kept beside the stream's queue."""
        removed = [step.old.pattern for step in steps if isinstance(step.old, SubscriptionRecord) and not step.new]
        for step in filter(_retires_frame_queue, steps):
            name, queue = step.change.name, queue_of(step.old)
            if queue is None or any(matches(pattern, name) for pattern in removed):
                continue
            reasons = [worker.streams[name].reason for worker in self._membership.alive("worker") if worker.runs(name)]
            if LOSES_RESULTS in reasons:
                owed = f"which results of {name} it lost"
            elif step.new is None and await would_lose_a_leave(self._data, name, queue):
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
            await self._allotments.cap_standing()
        for tenant in edited:
            await self._allotments.cap_passing(tenant)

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
            errors = await asyncio.gather(*map(self._delete_retired, retired), return_exceptions=True)
            for error in filter(None, errors):
                raise error

    async def _delete_retired(self, retired: RetiredQueue) -> None:
        stream, queue = self.records.of(StreamRecord).get(retired.name), frame_queue(retired.name, retired.delivery)
        if queue != queue_of(stream):  # Otherwise the change was never stored, or has been undone.
            await close_out(self._data, retired.name, queue, is_deleted=stream is None)
            await self._topology.delete(queue)
        await self._store.delete(RetiredQueue, retired.name)

    async def _delete_abandoned(self) -> None:
        def abandoned() -> list[RetiredQueue]:
            return [each for each in self.records.of(RetiredQueue).values() if abs(wall_s() - each.at) > _ABANDONED_S]

        if abandoned():
            with contextlib.suppress(*BROKER_FAILURES, Conflict):
                await self._store.refresh()
                for retired in abandoned():
                    await self._delete_retired(retired)

    async def _perform(self, step: Step) -> None:
        """A queue is there before its record and after it, so that nobody is sent to one that is not."""
        old_queue, new_queue = queue_of(step.old), queue_of(step.new)
        if old_queue and old_queue.lossless and old_queue != new_queue:
            # A broker that is down would keep the queue for ever, and a full subscription holds back its streams.
            await on_each(self._data, lambda plane: plane.ping(), ())
        if isinstance(step.new, TenantRecord):
            await self._topology.add_tenant(step.new.name)
        reroutes = new_queue != old_queue or _pattern(step.new) != _pattern(step.old)
        if step.new and reroutes:
            await self._declare_for(step.new)
        if old_queue and new_queue and _retires_frame_queue(step):
            await copy_checkpoint(self._data, old_queue, new_queue)
        await self._write(step)
        if step.new and reroutes:
            await self._bindings.settle(step.old, step.new)
        await self._leave_old_queue(step)
        if isinstance(step.old, SubscriptionRecord) and not step.new:
            await self._store.delete(CursorRecord, step.old.name)
        if isinstance(step.old, TenantRecord) and not step.new and step.old.name != DEFAULT_TENANT:
            await self._remove_tenant(step.old.name)
        log.info("%s %s %s", step.change.action, step.change.kind, step.change.name)

    async def _write(self, step: Step) -> None:
        if isinstance(step.new, StreamRecord):  # In case a gateway died between the next two writes.
            await drop_stale_bookmark(self._store, step.new.name)
        if step.new:
            await self._store.put(step.new)
        elif step.old:
            await self._store.delete(type(step.old), step.old.name)
        if isinstance(step.old, StreamRecord):
            await drop_stale_bookmark(self._store, step.old.name)

    async def _leave_old_queue(self, step: Step) -> None:
        if isinstance(step.new, OutputRecord):
            await self._outputs.queues.retire_earlier(step.new)
        elif isinstance(step.old, OutputRecord):
            await self._outputs.discard(step.old)
        elif (queue := queue_of(step.old)) and queue != queue_of(step.new) and not _retires_frame_queue(step):
            await self._topology.delete(queue)

    async def declare(self, queue: Queue) -> None:
        try:
            await self._topology.declare(queue)
        except Missing:
            await self._topology.add_tenant(queue.tenant)
            await self._topology.declare(queue)

    async def _declare_for(self, record: DesiredRecord) -> None:
        queue = queue_of(record)
        assert queue is not None
        try:
            await self._topology.declare(queue, self._bindings.of(record))
        except Missing:  # The broker lacks the tenant, or a queue that the stream's results go to.
            await self._store.refresh()
            await self._topology.add_tenant(queue.tenant)
            await self._restore(queue.tenant, reader_records(self.records, queue.tenant))
            await self._topology.declare(queue, self._bindings.of(record))

    async def declare_passing(self, queue: Queue) -> None:
        async with self._allotments.room_for_reader(queue.tenant):
            await self.declare(queue)

    async def repair_queues(self) -> None:
        """Declares what the broker has lost. It deletes only retired queues: the store may be what is wrong."""
        async with self._turn:
            await self._delete_abandoned()
            streams = list(self.records.of(StreamRecord).values())
            for tenant in sorted({*tenants(self.records), *(tenant_of(stream.name) for stream in streams)}):
                # Frame queues last, so that no result comes before it has somewhere to go.
                own = [stream for stream in streams if tenant_of(stream.name) == tenant]
                await self._restore(tenant, [*reader_records(self.records, tenant), *own])
                with contextlib.suppress(Missing):  # Another gateway has just removed the tenant.
                    await self._bindings.repair(tenant)
        await self._allotments.repair()
        with contextlib.suppress(Missing):  # Another gateway has just removed a tenant.
            await self._topology.lift_ack_timeout(tenants(self.records))

    async def _restore(self, tenant: str, records: Iterable[DesiredRecord]) -> None:
        """In their order."""
        queues = {queue: record for record in records if (queue := queue_of(record))}
        try:
            absent = set(await self._topology.missing_queues(tenant, list(queues)))
        except Missing:
            await self._topology.add_tenant(tenant)
            absent = set(queues)
        if absent:  # Another gateway may have just deleted them, and nobody would know of one that came back.
            with contextlib.suppress(Unavailable):
                await self._store.refresh()
        for queue, record in queues.items():
            if queue in absent and queue == queue_of(stored := self.records.of(type(record)).get(record.name)):
                assert stored is not None
                log.warning("a broker lacked all or part of the queue %s of tenant %s", queue.name, tenant)
                if isinstance(stored, OutputRecord):
                    await self._outputs.queues.count_if_lost(stored)
                await self._topology.declare(queue, self._bindings.of(stored))

    async def _remove_tenant(self, tenant: str) -> None:
        # Its tokens too, or they would work again for a later tenant of the same name.
        for token in [token for token in self.records.of(TokenRecord).values() if token.tenant == tenant]:
            await self._store.delete(TokenRecord, token.name)
        await self._topology.remove_tenant(tenant)

    async def _resolve_models(self, site: Site) -> dict[str, ModelRecord]:
        known = self.records.of(ModelRecord)
        models = {
            name: await self._files.resolve(name, spec, known.get(name), from_site=True)
            for name, spec in site.models.items()
        }
        for name in dict.fromkeys(model for stream in site.streams.values() for model in stream.models):
            if name not in models and name not in known:
                models[name] = await self._files.resolve(name, ModelSpec(source=name), None, from_site=False)
        return models
