"""Adds cameras and zones. Each change starts from the stored record, so the page never holds a camera's password."""

from dualplane.gateway.auth.access import Caller
from dualplane.gateway.dashboard.views import CameraView, camera_view
from dualplane.gateway.state.models import ModelService
from dualplane.gateway.state.site_plan import Step, check_references, check_stream, with_zone, without_zone
from dualplane.gateway.state.streams import StreamService
from dualplane.gateway.state.writer import StateWriter
from dualplane.policy.tenancy.limits import check_limits
from dualplane.schemas.errors import InvalidInput, Refused
from dualplane.schemas.records.cluster import ModelRecord, StreamRecord
from dualplane.schemas.site.spec import Site, StreamSpec, ZoneSpec


class CameraService:
    """What the dashboard may do to cameras and their zones."""

    def __init__(self, writer: StateWriter, models: ModelService, streams: StreamService) -> None:
        self._writer = writer
        self._models = models
        self._records = writer.records
        self._streams = streams

    def describe(self, stream: str, caller: Caller) -> CameraView:
        return camera_view(self._streams.find(stream), caller)

    async def add(self, stream: str, spec: StreamSpec) -> None:
        if not spec.source:
            raise InvalidInput("a camera needs a source; write one such as rtsp://HOST/PATH")
        record = StreamRecord(name=stream, spec=spec, drawn_zones=tuple(spec.zones))
        await self._writer.refresh()
        self._check(record)  # Before any wait for a model's download.
        for model in spec.models:
            await self._models.require(model, may_add=True)
        async with self._writer.editing():
            self._check(record)
            check_stream(stream, spec, self._records.of(ModelRecord))
            await self._writer.perform(Step(None, record))

    async def draw_zone(self, stream: str, name: str, zone: ZoneSpec) -> None:
        async with self._writer.editing():
            old = self._streams.find(stream)
            await self._writer.perform(Step(old, with_zone(old, name, zone, self._records.of(ModelRecord))))

    async def erase_zone(self, stream: str, name: str) -> None:
        async with self._writer.editing():
            old = self._streams.find(stream)
            await self._writer.perform(Step(old, without_zone(old, name)))

    def _check(self, new: StreamRecord) -> None:
        if new.name in self._records.of(StreamRecord):
            raise Refused(f"there is a stream {new.name} already; choose another name")
        check_references(Site(streams={new.name: new.spec}), self._records)
        check_limits(self._records, [new])
