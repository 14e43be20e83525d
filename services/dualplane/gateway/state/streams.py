"""The streams that producers push frames to, which need no site file."""

import contextlib

from dualplane.gateway.state.models import ModelService
from dualplane.gateway.state.replacements import ReplacementService
from dualplane.gateway.state.site_plan import Step, check_tenant, tenants
from dualplane.gateway.state.writer import StateWriter
from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.placement.loads import is_draining
from dualplane.policy.tenancy.limits import check_limits, check_not_overtaken
from dualplane.runtime.data.brokers import DataPlanes, on_each
from dualplane.runtime.data.plane import DataPlane, Locked, Missing
from dualplane.runtime.service.timing import wait_until
from dualplane.schemas.api.bodies import StreamOptions
from dualplane.schemas.errors import InvalidInput, NotFound, Refused, suggest
from dualplane.schemas.names import is_internal, tenant_of
from dualplane.schemas.records.cluster import StreamRecord
from dualplane.schemas.site.spec import StreamSpec
from dualplane.schemas.wire.queues import Queue, frame_queue

_START_TIMEOUT_S = 60.0


def find_stream(records: Records, stream: str) -> StreamRecord:
    known = records.of(StreamRecord)
    if stream not in known:
        siblings = [name for name in known if tenant_of(name) == tenant_of(stream) and not is_internal(name)]
        fix = suggest(stream, siblings) if siblings else "write TENANT/NAME, as `dualplane status` lists them"
        raise NotFound(f"there is no stream {stream!r}; {fix}")
    return known[stream]


class StreamService:
    """Finds, opens and deletes streams for their producers."""

    def __init__(
        self,
        writer: StateWriter,
        models: ModelService,
        replacements: ReplacementService,
        membership: Membership,
        data: DataPlanes,
    ) -> None:
        self._writer = writer
        self._models = models
        self._replacements = replacements
        self._records = writer.records
        self._membership = membership
        self._data = data

    def find(self, stream: str) -> StreamRecord:
        return find_stream(self._records, stream)

    def queue(self, stream: str) -> Queue:
        return frame_queue(stream, self.find(stream).spec.delivery)

    def is_open(self, stream: str, options: StreamOptions, queue: Queue | None) -> bool:
        """Whether opening it again would change nothing, and lead to the same queue."""
        record = self._records.of(StreamRecord).get(stream)
        return record is not None and _with_options(record, options) == record and self.queue(stream) == queue

    async def open(self, stream: str, options: StreamOptions, *, may_add_model: bool) -> Queue:
        """Creates or changes the stream as need be, and waits until a worker is ready for its frames."""
        old = self._records.of(StreamRecord).get(stream)
        # A stream that is there as it is wanted opens without the control plane.
        changed = old is None or _with_options(old, options) != old
        if changed:
            if old is None and options.model:  # Before any wait for a model's download, or for the lock.
                await self._writer.refresh()
                check_limits(self._records, [_new_stream(stream, options)])
            if options.model:
                await self._models.require(options.model, may_add=may_add_model)
            if old is not None:
                await self._replacements.admit([Step(old, _with_options(old, options))])
            old = await self._write(stream, options)
        await wait_until(lambda: self._is_settled(stream), _START_TIMEOUT_S)
        assignment = self._records.assignment(stream)
        if assignment.refused and (changed or not assignment.admitted):
            if changed:
                async with self._writer.editing():
                    await self._writer.perform(Step(self.find(stream), old))
            raise Refused(f"{stream} was not admitted: {assignment.reason}")
        return self.queue(stream)

    async def delete(self, stream: str, *, force: bool) -> None:
        async with self._writer.editing():
            await self._writer.delete(self.find(stream), force=force)

    async def _write(self, stream: str, options: StreamOptions) -> StreamRecord | None:
        async with self._writer.editing():
            check_tenant(tenant_of(stream), tenants(self._records))
            old = self._records.of(StreamRecord).get(stream)
            if old is None:
                await self._add(_new_stream(stream, options))
            elif (step := Step(old, _with_options(old, options))).new != old:
                await self._check_no_producer(stream)
                await self._writer.check_nothing_is_lost([step])
                await self._replacements.admit([step])
                await self._writer.perform(step)
            return old

    async def _add(self, new: StreamRecord) -> None:
        check_limits(self._records, [new])
        await self._writer.perform(Step(None, new))
        await self._writer.refresh()
        try:
            check_not_overtaken(self._records, new.name)
        except Refused:
            await self._writer.perform(Step(new, None))
            raise

    async def _check_no_producer(self, stream: str) -> None:
        async def try_lease(plane: DataPlane) -> None:
            await (await plane.produce(self.queue(stream))).close()

        try:
            with contextlib.suppress(Missing):
                await on_each(self._data, try_lease)
        except Locked:
            raise Refused(f"{stream} has another producer; stop that one, or publish under another name") from None

    def _is_settled(self, stream: str) -> bool:
        if stream not in self._records.of(StreamRecord):
            return True
        workers = [worker for worker in self._membership.alive("worker") if not is_draining(worker, self._records)]
        if not workers or not self._membership.alive("scheduler") or self._membership.is_cut_off:
            return True  # Nothing will happen soon, and the broker keeps the frames meanwhile.
        assignment = self._records.assignment(stream)
        if assignment.refused:
            return not self._records.is_edited_since_assigned(stream)
        if assignment.admitted_fps != (self.find(stream).spec.declared_fps or 0.0):
            return False
        worker = self._membership.find("worker", assignment.worker)
        return (
            worker is not None and worker.runs(stream) and worker.streams[stream].epoch >= self._records.epoch(stream)
        )


def _new_stream(stream: str, options: StreamOptions) -> StreamRecord:
    if options.model is None:
        raise InvalidInput(f"there is no stream {stream!r} yet; name a model for it, or add it to the site file")
    return StreamRecord(name=stream, spec=StreamSpec(**options.model_dump(exclude_none=True)))


def _with_options(record: StreamRecord, options: StreamOptions) -> StreamRecord:
    if record.spec.source is not None:
        raise Refused(f"{record.name} is fed from its source in the site file; publish under another name")
    asked = options.model_dump(exclude_none=True)
    for option, value in asked.items():
        if record.from_site and value != getattr(record.spec, option):
            raise Refused(
                f"the site file gives {record.name} the {option} {getattr(record.spec, option) or 'none'}, "
                f"not {value}; leave the option out, or change the file"
            )
    return record.model_copy(update={"spec": record.spec.model_copy(update=asked)})
