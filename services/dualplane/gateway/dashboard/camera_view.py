"""A camera's settings as the page is sent them, which is never with a password. Pure."""

import re
from typing import Any, Literal

import yaml

from dualplane.gateway.state.stream_edits import REGION_KINDS, RegionKind, declared_spec, edited_keys
from dualplane.policy.cluster.records import Records
from dualplane.schemas.codec import Value
from dualplane.schemas.names import tenant_of
from dualplane.schemas.records.cluster import ModelRecord, StreamRecord, TenantRecord
from dualplane.schemas.site.cameras import MotionOptions, redact_source
from dualplane.schemas.site.spec import OTHER_LABELS, LineSpec, MaskSpec, ZoneSpec

Origin = Literal["file", "edited", "drawn"]
"""A region is as in the site file, is in the file and was edited in the dashboard, or is not in the file."""

_DURATIONS = ("deadline", "dwell", "cooldown", "recheck")
_BY_LABEL = ("thresholds", "min_area", "max_area")


class CameraSettings(Value):
    """What the form that edits a camera starts from."""

    username: str | None
    has_password: bool
    model: str
    models: list[str]
    """Those that the cluster has."""
    fps: float | None
    deadline: float
    threshold: float | None
    model_threshold: float | None
    """None if the model finds no objects."""
    label_thresholds: dict[str, float]
    motion: bool
    sensitivity: float
    pictures: bool
    tenant_has_pictures: bool
    edited: list[str]
    """The keys that differ from the site file."""


class CameraView(Value):
    """A camera's settings and regions. Only the cluster's admin gets `source`, `settings` and `site_text`."""

    zones: dict[str, ZoneSpec]
    lines: dict[str, LineSpec]
    masks: dict[str, MaskSpec]
    origins: dict[RegionKind, dict[str, Origin]]
    timezone: str | None
    from_site: bool
    has_source: bool
    source: str | None = None
    settings: CameraSettings | None = None
    site_text: str | None = None
    """YAML for the settings that the site file lacks."""


def camera_view(record: StreamRecord, records: Records, *, for_admin: bool) -> CameraView:
    spec = record.spec
    view = CameraView(
        zones=spec.zones,
        lines=spec.lines,
        masks=spec.masks,
        origins={kind: _origins(record, kind) for kind in REGION_KINDS},
        timezone=records.timezone,
        from_site=record.from_site,
        has_source=spec.source is not None,
    )
    if not for_admin:
        return view
    source = redact_source(spec.source) if spec.source else None
    return view.model_copy(
        update={"source": source, "settings": _settings(record, records), "site_text": _site_text(record)}
    )


def _origins(record: StreamRecord, kind: RegionKind) -> dict[str, Origin]:
    declared = getattr(declared_spec(record), kind)
    return {
        name: "drawn" if name not in declared else "file" if declared[name] == region else "edited"
        for name, region in getattr(record.spec, kind).items()
    }


def _settings(record: StreamRecord, records: Records) -> CameraSettings:
    spec, models = record.spec, records.of(ModelRecord)
    model, tenant = models.get(spec.model), records.of(TenantRecord).get(tenant_of(record.name))
    return CameraSettings(
        username=spec.username,
        has_password=spec.password is not None,
        model=spec.model,
        models=sorted(models),
        fps=spec.fps,
        deadline=spec.deadline,
        threshold=spec.thresholds.get(OTHER_LABELS),
        model_threshold=model.options.threshold if model and model.finds != () else None,
        label_thresholds={label: score for label, score in spec.thresholds.items() if label != OTHER_LABELS},
        motion=bool(spec.motion),
        sensitivity=(spec.motion_options or MotionOptions()).sensitivity,
        pictures=spec.pictures,
        tenant_has_pictures=tenant is None or tenant.spec.pictures,
        edited=list(dict.fromkeys(key[0] for key in edited_keys(record) if key[0] not in REGION_KINDS)),
    )


def _site_text(record: StreamRecord) -> str | None:
    """YAML to paste into the site file, or None if nothing of the stream was made in the dashboard."""
    spec, edits = record.spec, edited_keys(record)
    if not edits and (record.from_site or spec.source is None):
        return None
    fields = spec.model_dump(mode="json", exclude_defaults=True, exclude={"password"})
    if spec.source:
        fields["source"] = redact_source(spec.source)
    if spec.password is not None:
        fields["password"] = {"env": re.sub(r"[^A-Z0-9]+", "_", f"CAMERA_{record.name}_PASSWORD".upper())}
    if record.from_site:
        fields = _only_edited(fields, record)
    is_cut = fields.get("source", spec.source) != spec.source
    note = "# The end of the source may hold a secret, and is left out: write it in.\n" if is_cut else ""
    document = {"streams": {record.name: _with_units(fields)}}
    return note + yaml.dump(document, Dumper=_SiteDumper, sort_keys=False, allow_unicode=True, width=1000)


def _only_edited(fields: dict[str, Any], record: StreamRecord) -> dict[str, Any]:
    """A region is written whole. A setting that was put back to its default is written too, to replace the file's."""
    edited: dict[str, Any] = {}
    for key, *below in edited_keys(record):
        if key in REGION_KINDS:
            edited.setdefault(key, {})[below[0]] = fields[key][below[0]]
        elif key == "source":
            edited |= {each: fields[each] for each in ("source", "username", "password") if each in fields}
        else:
            edited[key] = fields.get(key, getattr(record.spec, key))
    return edited


def _with_units(fields: dict[str, Any]) -> dict[str, Any]:
    """A site file takes no duration without its unit."""

    def written(key: str, value: Any) -> Any:
        if isinstance(value, dict) and key not in _BY_LABEL:
            return _with_units(value)
        return f"{value:.15g}s" if key in _DURATIONS and isinstance(value, float) else value

    return {key: written(key, value) for key, value in fields.items()}


class _SiteDumper(yaml.SafeDumper):
    """Writes a list on one line, as people write points."""


_SiteDumper.add_representer(list, lambda dumper, items: dumper.represent_sequence("tag:yaml.org,2002:seq", items, True))
