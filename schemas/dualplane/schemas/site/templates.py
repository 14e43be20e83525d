"""Templates: named settings in a site file, which streams and a camera list's rows share.

They are filled in when the file is read, so the cluster only ever has whole streams.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import ConfigDict, create_model

from dualplane.schemas.codec import Value
from dualplane.schemas.errors import InvalidInput, KeyPath, suggest
from dualplane.schemas.names import PlainName, ScopedName
from dualplane.schemas.refusals import shorten
from dualplane.schemas.site.cameras import SourceOptions
from dualplane.schemas.site.error_messages import validate
from dualplane.schemas.site.field_types import FieldType
from dualplane.schemas.site.spec import Site, StreamSpec

Fields = dict[str, Any]
"""Settings as they are written, before they are checked."""

_NAMED_ENTRIES = ("zones", "lines", "masks")

# Without the checks that span several keys, since the stream may give the others.
_TEMPLATE_FIELDS: dict[str, Any] = {key: (each.annotation, each) for key, each in StreamSpec.model_fields.items()}
_TEMPLATE_FIELDS["model"] = (PlainName, None)  # It may be left out, but not be null.
StreamTemplate = create_model(
    "StreamTemplate",
    __base__=Value,
    __doc__="Any of a stream's settings, for the streams that name this as their `template`.",
    **_TEMPLATE_FIELDS,
)


def _allow_overrides(schema: Fields) -> None:
    """For editors: a stream with a template needs no model, and may give just a part of a zone or the like."""
    whole = {key: schema.pop(key) for key in ("properties", "required")}
    single = [key for key, each in StreamSpec.model_fields.items() if not FieldType(each.annotation).takes_keys]
    overriding = {"properties": {key: whole["properties"][key] for key in single}, "required": ["template"]}
    schema["anyOf"] = [whole, overriding]


class StreamEntry(StreamSpec):
    """A stream, as a site file has it."""

    model_config = ConfigDict(json_schema_extra=_allow_overrides)

    template: PlainName | tuple[PlainName, ...] | None = None
    """Keys of `templates`. A later one overrides an earlier one, and the stream's own settings override all."""

    def spec(self) -> StreamSpec:
        fields = {key: value for key, value in self if key != "template"}
        return StreamSpec.model_construct(self.model_fields_set - {"template"}, **fields)


class SiteDocument(Site):
    """All that a site file declares."""

    streams: dict[ScopedName, StreamEntry] = {}  # type: ignore[assignment]
    templates: dict[PlainName, StreamTemplate] = {}
    """Settings that streams and the rows of the camera list share."""

    def site(self) -> Site:
        fields = {key: value for key, value in self if key != "templates"}
        fields["streams"] = {name: entry.spec() for name, entry in self.streams.items()}
        return Site.model_construct(self.model_fields_set - {"templates"}, **fields)


@dataclass(frozen=True)
class Templates:
    """A site file's templates, by name."""

    written: Mapping[str, Fields] = field(default_factory=dict, repr=False)

    def fill_in(self, own: Fields, path: KeyPath = ()) -> Fields:
        """A stream's own settings, on top of those of the templates that it names."""
        shared: Fields = {}
        for name in _names(own):
            if name not in self.written:
                fix = suggest(name, self.written) if self.written else "add it under templates in the site file"
                raise InvalidInput(f"there is no template {shorten(name)!r}; {fix}", (*path, "template"))
            shared = _overridden(shared, self.written[name])
        return _overridden(shared, own) if shared else own

    def origin(self, own: Fields, path: KeyPath) -> str | None:
        """The template that gave a stream the setting at this path, unless that is the stream's own."""
        layers = [*((name, self.written.get(name)) for name in _names(own)), (None, own)]
        return max(reversed(layers), key=lambda layer: _depth(layer[1], path))[0]


def _names(own: Fields) -> list[str]:
    names = own.get("template") or []
    return [names] if isinstance(names, str) else names


def _depth(fields: object, path: KeyPath) -> int:
    """How many of the path's keys it has."""
    return 1 + _depth(fields[path[0]], path[1:]) if path and isinstance(fields, dict) and path[0] in fields else 0


def _overridden(shared: Fields, own: Fields) -> Fields:
    login = _login_in_source(own)
    fields = _merged({key: value for key, value in shared.items() if key not in login}, own)
    for key in _NAMED_ENTRIES:
        if removed := {name for name, entry in own.get(key, {}).items() if not entry and name in shared.get(key, {})}:
            fields[key] = {name: entry for name, entry in fields[key].items() if name not in removed}
    for key, value in own.items():
        if isinstance(shared.get(key), dict) and _is_switched_on(key, value):
            fields[key] = shared[key]
    return fields


def _merged(shared: Fields, own: Fields) -> Fields:
    """Maps are merged key by key. Anything else, and an empty map, takes the place of what was there."""
    maps = (key for key in own if isinstance(own[key], dict) and isinstance(shared.get(key), dict))
    return shared | own | {key: _merged(shared[key], own[key]) for key in maps if own[key]}


def _login_in_source(own: Fields) -> set[str]:
    """Which of `username` and `password` its URL has. They override a template's, as the keys themselves do."""
    with contextlib.suppress(InvalidInput):  # It is reported with the rest of the stream.
        return validate(SourceOptions, {"source": own.get("source")}).model_fields_set - {"source"}
    return set()


def _is_switched_on(key: str, value: object) -> bool:
    """As by `motion: true`, which keeps the options that a template gives it."""
    with contextlib.suppress(InvalidInput):
        return getattr(validate(StreamTemplate, {key: value}), key) is True
    return False
