"""What the page is told beyond the status. No password is among it. Pure."""

import json
import re
import struct

import yaml

from dualplane.gateway.auth.access import Caller
from dualplane.schemas.codec import Value
from dualplane.schemas.records.cluster import StreamRecord
from dualplane.schemas.site.cameras import redact_source
from dualplane.schemas.wire.previews import Preview


class DashboardSession(Value):
    """What the page's token may do."""

    role: str
    tenant: str | None
    may_watch: bool
    may_edit: bool
    catalog: list[str]


class CameraView(Value):
    """A camera's settings, as the page shows them."""

    zones: list[str]
    drawn_zones: list[str]
    from_site: bool
    has_source: bool
    source: str | None
    site_text: str | None
    """What the site file lacks of it."""


def camera_view(record: StreamRecord, caller: Caller) -> CameraView:
    source = record.spec.source
    return CameraView(
        zones=list(record.spec.zones),
        drawn_zones=list(record.drawn_zones),
        from_site=record.from_site,
        has_source=source is not None,
        source=redact_source(source) if source and caller.is_cluster_admin else None,
        site_text=site_text(record) if caller.is_cluster_admin else None,
    )


def site_text(record: StreamRecord) -> str | None:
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


def preview_message(preview: Preview, record: StreamRecord) -> bytes:
    """The length of a JSON header, the header, and the JPEG: one message, so boxes never meet another frame."""
    header = preview.model_dump(exclude={"image"}) | record.spec.model_dump(include={"zones", "lines"})
    text = json.dumps(header).encode()
    return struct.pack("!I", len(text)) + text + preview.image


class _SiteDumper(yaml.SafeDumper):
    """Writes a list on one line, as people write points."""


_SiteDumper.add_representer(list, lambda dumper, items: dumper.represent_sequence("tag:yaml.org,2002:seq", items, True))
