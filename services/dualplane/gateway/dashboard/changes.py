"""A stream's settings after one change in the dashboard. Pure. What a change does not name stays as it is."""

import re
from typing import Any

from pydantic import Field, ValidationError

from dualplane.gateway.state.stream_edits import (
    REGION_KINDS,
    RegionKind,
    declared_spec,
    edited_keys,
    with_keys_of,
)
from dualplane.schemas.codec import Value
from dualplane.schemas.errors import InvalidInput, KeyPath, NotFound, Refused, suggest
from dualplane.schemas.names import PlainName
from dualplane.schemas.records.cluster import StreamRecord
from dualplane.schemas.site.cameras import SourceOptions, redact_source
from dualplane.schemas.site.error_messages import validate
from dualplane.schemas.site.spec import OTHER_LABELS, Deadline, Fps, StreamSpec
from dualplane.schemas.units import Fraction

Fields = dict[str, Any]

_MOST_REGIONS = 32
_FOR_PUSHED_STREAMS = {"threshold", "pictures"}
"""A producer sets the others each time that it connects, or they concern only a source."""


class SettingsChange(Value):
    """New values for some of a camera's settings. Null clears one, where it may be left out."""

    source: str = Field("", repr=False)
    username: str | None = None
    password: str | None = Field(None, repr=False)
    model: PlainName = ""
    fps: Fps | None = None
    deadline: Deadline = 1.0
    threshold: Fraction | None = None
    """For the labels that have none of their own."""
    motion: bool = False
    sensitivity: Fraction = 0.5
    """Of the motion gate."""
    pictures: bool = True


def with_settings(record: StreamRecord, change: SettingsChange) -> StreamSpec:
    spec, given = record.spec, change.model_dump(exclude_unset=True)
    if spec.source is None and (key := next((key for key in given if key not in _FOR_PUSHED_STREAMS), None)):
        raise Refused(f"a producer pushes the frames of {record.name}, so its {key} cannot be set here")
    fields = spec.model_dump() | {key: given[key] for key in ("model", "fps", "deadline", "pictures") if key in given}
    if "threshold" in given:
        by_label = {label: score for label, score in spec.thresholds.items() if label != OTHER_LABELS}
        fields["thresholds"] = by_label | ({} if change.threshold is None else {OTHER_LABELS: change.threshold})
    if not given.get("motion", bool(spec.motion)):
        fields["motion"] = False
    elif "sensitivity" in given:
        options = spec.motion_options.model_dump() if spec.motion_options else {}
        fields["motion"] = options | {"sensitivity": change.sensitivity}
    else:
        fields["motion"] = fields["motion"] or True
    return validate(StreamSpec, fields | (_source_and_login(spec, given) if spec.source else {}))


def _source_and_login(spec: StreamSpec, given: Fields) -> Fields:
    """The stored password goes only to the host that it was typed for, since the page's user may not know it."""
    old = spec.source or ""
    source = given.get("source", old).strip()
    if source == redact_source(old):
        source = old
    if not source:
        raise InvalidInput("a camera needs a source; write one such as rtsp://HOST/PATH")
    if source != old and "://" in source and "..." in source:
        raise InvalidInput("the dots stand for a part of the address that may hold a secret; type the whole address")
    in_url = _parse(source)
    host = _host_of(in_url.get("source", source))
    typed = {key: given[key] for key in ("username", "password") if key in given}
    stored = {key: getattr(spec, key) for key in ("username", "password") if key not in typed | in_url and host}
    if stored.get("password") is not None and host != _host_of(old):
        raise InvalidInput("the stored password is not sent to another host; type the password again, or remove it")
    return {"source": source, "username": None, "password": None} | stored | typed


def _parse(source: str) -> Fields:
    """The source without its login, and what it has of one. A mistake is reported later, with the whole stream."""
    try:
        return SourceOptions(source=source).model_dump(include={"source", "username", "password"}, exclude_none=True)
    except ValidationError:
        return {}


def _host_of(source: str) -> str | None:
    """With the scheme and the port, since another of either is another server, or one without TLS."""
    found = re.match(r"[^/?]*://[^/?]*", source)
    return found[0].lower() if found else None


def with_new_region(record: StreamRecord, kind: RegionKind, name: str, fields: Fields) -> StreamSpec:
    regions = getattr(record.spec, kind)
    if name in regions:
        raise Refused(f"{record.name} has a {_noun(kind)} {name} already; choose another name")
    if len(regions) >= _MOST_REGIONS:
        raise Refused(f"a stream may have {_MOST_REGIONS} {kind}; remove one")
    return _with_region(record.spec, kind, name, fields)


def with_changed_region(record: StreamRecord, kind: RegionKind, name: str, fields: Fields) -> StreamSpec:
    """A key that is None gets its default."""
    _check_has(record, kind, name)
    return _with_region(record.spec, kind, name, getattr(record.spec, kind)[name].model_dump() | fields)


def without_region(record: StreamRecord, kind: RegionKind, name: str) -> StreamSpec:
    _check_has(record, kind, name)
    if name in getattr(declared_spec(record), kind):
        raise Refused(f"the {_noun(kind)} {name} comes from the site file; remove it there, and apply the file")
    others = {other: region for other, region in getattr(record.spec, kind).items() if other != name}
    return record.spec.model_copy(update={kind: others})


def reverted(record: StreamRecord, region: KeyPath) -> StreamSpec:
    """With the site file's values for one of its regions, such as `("zones", "door")`, or with `()` its settings."""
    edits = edited_keys(record)
    if region:
        keys = [key for key in edits if key[:-1] == region]
    else:
        keys = [key for key in edits if key[0] not in REGION_KINDS]
    return with_keys_of(record.spec, declared_spec(record), keys)


def _with_region(spec: StreamSpec, kind: RegionKind, name: str, region: Fields) -> StreamSpec:
    fields = spec.model_dump()
    fields[kind][name] = {key: value for key, value in region.items() if value is not None}
    try:
        return validate(StreamSpec, fields)
    except InvalidInput as error:  # The form shows which region it is about.
        raise InvalidInput(re.sub(rf"^{kind}\.{re.escape(name)}(\.|: )", "", str(error)), error.path) from None


def _check_has(record: StreamRecord, kind: RegionKind, name: str) -> None:
    if name not in (regions := getattr(record.spec, kind)):
        raise NotFound(f"{record.name} has no {_noun(kind)} {name!r}; {suggest(name, regions)}")


def _noun(kind: RegionKind) -> str:
    return kind.removesuffix("s")
