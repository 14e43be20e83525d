"""Shows and edits cameras and their regions. A change starts from the stored record, so the page needs no password."""

from collections.abc import Awaitable, Callable

from dualplane.gateway.auth.access import Caller
from dualplane.gateway.dashboard.camera_view import CameraView, camera_view
from dualplane.gateway.state.models import ModelService
from dualplane.gateway.state.replacements import ReplacementService
from dualplane.gateway.state.site_plan import Step, check_references, check_stream
from dualplane.gateway.state.stream_edits import with_spec
from dualplane.gateway.state.streams import find_stream
from dualplane.gateway.state.writer import StateWriter
from dualplane.policy.tenancy.limits import check_limits
from dualplane.schemas.errors import InvalidInput, Refused
from dualplane.schemas.records.cluster import ModelRecord, StreamRecord
from dualplane.schemas.site.spec import Site, StreamSpec

Edit = Callable[[StreamRecord], StreamSpec]


class CameraService:
    """What the dashboard may do to cameras."""

    def __init__(self, writer: StateWriter, models: ModelService, replacements: ReplacementService) -> None:
        self._writer = writer
        self._models = models
        self._records = writer.records
        self._replacements = replacements

    def describe(self, stream: str, caller: Caller) -> CameraView:
        return camera_view(find_stream(self._records, stream), self._records, for_admin=caller.is_cluster_admin)

    async def prepare(self, stream: str, spec: StreamSpec) -> None:
        """The slow part of adding a camera. It makes none, so whoever waits for it can still give up."""
        await self._writer.refresh()
        self._check_new(StreamRecord(name=stream, spec=spec))  # Before any wait for a model's download.
        for model in spec.models:
            await self._models.require(model, may_add=True)

    async def add(self, stream: str, spec: StreamSpec) -> None:
        await self.prepare(stream, spec)
        record = StreamRecord(name=stream, spec=spec)
        async with self._writer.editing():
            self._check_new(record)
            self._check_can_run(record)
            await self._writer.perform(Step(None, record))

    async def edit(self, stream: str, edit: Edit, is_cancelled: Callable[[], Awaitable[bool]]) -> None:
        """The stream keeps its queue and its worker, and so its tracks and open visits."""
        await self._writer.refresh()
        for model in edit(self._find_editable(stream)).models:
            await self._models.require(model, may_add=True)
        await self._replacements.admit(self._steps(stream, edit))  # Before we take the lock: it can take minutes.
        async with self._writer.editing():
            steps = self._steps(stream, edit)
            await self._replacements.admit(steps)
            if not await is_cancelled():  # Last, after every wait.
                await self._writer.perform(*steps)

    def _steps(self, stream: str, edit: Edit) -> list[Step]:
        old = self._find_editable(stream)
        new = with_spec(old, edit(old))
        check_references(Site(streams={stream: new.spec}), self._records)
        self._check_can_run(new)
        return [] if new == old else [Step(old, new)]

    def _find_editable(self, stream: str) -> StreamRecord:
        record = find_stream(self._records, stream)
        if record.sealed is not None:
            raise Refused(f"this gateway cannot decrypt the address of {stream}; give it the cameras' key first")
        return record

    def _check_can_run(self, record: StreamRecord) -> None:
        models = self._records.of(ModelRecord)
        if gone := [model for model in record.spec.models if model not in models]:
            raise Refused(f"model {gone[0]} was removed meanwhile; try again")
        check_stream(record.name, record.spec, models)

    def _check_new(self, new: StreamRecord) -> None:
        if not new.spec.source:
            raise InvalidInput("a camera needs a source; write one such as rtsp://HOST/PATH")
        if new.name in self._records.of(StreamRecord):
            raise Refused(f"there is a stream {new.name} already; choose another name")
        check_references(Site(streams={new.name: new.spec}), self._records)
        check_limits(self._records, [new])
