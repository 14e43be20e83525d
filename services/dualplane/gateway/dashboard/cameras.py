"""Shows and edits cameras and zones. A change starts from the stored record, so the page never holds a password."""

import re

import yaml

from dualplane.gateway.auth.access import Caller
from dualplane.gateway.state.models import ModelService
from dualplane.gateway.state.site_plan import Step, check_references, check_stream, with_zone, without_zone
from dualplane.gateway.state.streams import StreamService
from dualplane.gateway.state.writer import StateWriter
from dualplane.policy.tenancy.limits import check_limits
from dualplane.schemas.codec import Value
from dualplane.schemas.errors import InvalidInput, Refused
from dualplane.schemas.records.cluster import ModelRecord, StreamRecord
from dualplane.schemas.site.cameras import redact_source
from dualplane.schemas.site.spec import Site, StreamSpec, ZoneSpec


class CameraView(Value):
    """A camera's settings, as the page shows them."""

    zones: list[str]
    drawn_zones: list[str]
    from_site: bool
    has_source: bool
    source: str | None
    site_text: str | None
    """YAML for the settings that the site file lacks."""


class CameraService:
    """What the dashboard may do to cameras and their zones."""

    def __init__(self, writer: StateWriter, models: ModelService, streams: StreamService) -> None:
        self._writer = writer
        self._models = models
        self._records = writer.records
        self._streams = streams

    def describe(self, stream: str, caller: Caller) -> CameraView:
        record = self._streams.find(stream)
        source = record.spec.source
        return CameraView(
            zones=list(record.spec.zones),
            drawn_zones=list(record.drawn_zones),
            from_site=record.from_site,
            has_source=source is not None,
            source=redact_source(source) if source and caller.is_cluster_admin else None,
            site_text=_site_text(record) if caller.is_cluster_admin else None,
        )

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


def _site_text(record: StreamRecord) -> str | None:
    """YAML to paste into the site file, or None if nothing of the stream was made in the dashboard."""
    spec = record.spec
    if not record.drawn_zones and (record.from_site or spec.source is None):
        return None
    fields = spec.model_dump(mode="json", exclude_defaults=True, exclude={"password"})
    note = ""
    if record.from_site:
        fields = {"zones": {name: fields["zones"][name] for name in record.drawn_zones}}
    elif spec.source:
        fields["source"] = redact_source(spec.source)
        if fields["source"] != spec.source:
            note = "# The end of the source may hold a secret, and is left out: write it in.\n"
        if spec.password is not None:
            fields["password"] = {"env": re.sub(r"[^A-Z0-9]+", "_", f"CAMERA_{record.name}_PASSWORD".upper())}
    document = {"streams": {record.name: fields}}
    return note + yaml.dump(document, Dumper=_SiteDumper, sort_keys=False, allow_unicode=True, width=1000)


class _SiteDumper(yaml.SafeDumper):
    """Writes a list on one line, as people write points."""


_SiteDumper.add_representer(list, lambda dumper, items: dumper.represent_sequence("tag:yaml.org,2002:seq", items, True))
