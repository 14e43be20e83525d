"""Reads a site file. A mistake is one line that names its place, its cause and its fix.

YAML gives only the structure. The field decides what a scalar means, so `no` and `007` stay text.
"""

import re
from collections import abc
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import yaml
from pydantic import TypeAdapter, ValidationError

from dualplane.schemas.errors import DualplaneError, InvalidInput, KeyPath, LineError, TooLarge
from dualplane.schemas.limits import MAX_SITE_BYTES, MIB
from dualplane.schemas.site.camera_list import CameraList
from dualplane.schemas.site.error_messages import (
    advice_for,
    is_secret,
    repeated_key,
    subject,
    validate,
    without_secrets,
)
from dualplane.schemas.site.field_types import FieldType
from dualplane.schemas.site.spec import Site
from dualplane.schemas.site.yaml_loader import PLAIN, line_of, load, pairs, tidy
from dualplane.schemas.text_files import read_lines

E = TypeVar("E", bound=DualplaneError)

_VERSION = 1
_NULLS = ("", "~", "null", "Null", "NULL")
_TIGHT_COMMENT = re.compile(r" #[^\s#]")


@dataclass(frozen=True)
class SiteFile:
    """A site, with the line of each key, so that an error found later can name its place too."""

    site: Site
    filename: str
    lines: abc.Mapping[KeyPath, int]
    listed: abc.Mapping[str, str] = field(default_factory=dict)
    """`FILE:LINE` of each stream that came from the camera list."""

    def locate(self, error: E) -> E:
        """The same error, led by the line of its path. One without a path is not about this file."""
        if not error.path:
            return error
        return type(error)(f"{self._place(error.path)}: {error}", error.path)

    def with_cameras(self, cameras: CameraList) -> "SiteFile":
        for name, place in cameras.places.items():
            if name in self.site.streams:
                other = self._place(("streams", name))
                raise InvalidInput(f"{place}: {name} is also at {other}; remove or rename one", ("streams", name))
        site = self.site.model_copy(update={"streams": self.site.streams | cameras.streams, "cameras": None})
        return replace(self, site=site, listed=cameras.places)

    def _place(self, path: KeyPath) -> str:
        if len(path) > 1 and path[0] == "streams" and path[1] in self.listed:
            return self.listed[path[1]]
        return f"{self.filename}:{_nearest_line(path, self.lines)}"


def parse_site(data: bytes, filename: str) -> SiteFile:
    if len(data) > MAX_SITE_BYTES:
        raise TooLarge(f"{filename}:1: the file has over {MAX_SITE_BYTES // MIB} MiB; split it into several")
    reader = _SiteReader()
    try:
        return SiteFile(reader.read(data), filename, reader.lines)
    except InvalidInput as error:
        line = error.line if isinstance(error, LineError) else _nearest_line(error.path, reader.lines)
        raise InvalidInput(f"{filename}:{line}: {without_secrets(error)}", error.path) from None


class _SiteReader:
    """Turns YAML's nodes into plain data for pydantic, and notes the line of each key."""

    def __init__(self) -> None:
        self.lines: dict[KeyPath, int] = {}
        self._text: list[str] = []

    def read(self, data: bytes) -> Site:
        self._text = [tidy(line) for line in read_lines(data)]
        root = load(self._text)
        _refuse_newer_version(root)
        self.lines[()] = line_of(root)
        fields = self._value(root, FieldType(Site), ())
        try:
            site = validate(Site, fields)
        except InvalidInput as error:  # A rule over the whole site is placed at the section that it mentions.
            sections = ((name,) for name in Site.model_fields if name in str(error))
            raise InvalidInput(str(error), error.path or next(sections, ())) from None
        if "version" not in site.model_fields_set:
            raise InvalidInput(f"version is missing; start the file with 'version: {_VERSION}'")
        return site

    def _value(self, node: Any, wanted: FieldType | None, path: KeyPath) -> object:
        if wanted is None:  # What is under an unknown key stays unread: the key itself is the mistake to report.
            return None
        if isinstance(node, yaml.MappingNode) and wanted.takes_keys:
            return self._map(node, wanted, path)
        if isinstance(node, yaml.SequenceNode) and wanted.takes_list:
            items = {(*path, str(index)): item for index, item in enumerate(node.value)}
            self.lines |= {place: line_of(item) for place, item in items.items()}
            return [self._value(item, wanted.under(place[-1]), place) for place, item in items.items()]
        if isinstance(node, yaml.ScalarNode) and is_secret(path) and (node.tag, node.value) != (PLAIN, "null"):
            end = node.end_mark
            if node.tag == PLAIN and (not node.value or _TIGHT_COMMENT.match(self._text[end.line], end.column)):
                raise InvalidInput("a '#' starts a comment", path)
            return node.value
        return _scalar(node, wanted, path)

    def _map(self, node: yaml.Node, wanted: FieldType, path: KeyPath) -> dict[str, object]:
        names = wanted.key_type and TypeAdapter(wanted.key_type)
        fields: dict[str, object] = {}
        for written, (line, value) in pairs(node, path).items():
            try:
                key = names.validate_python(written) if names else written  # `cam` is `default/cam`.
            except ValidationError as error:
                raise LineError(line, advice_for(error.errors()[0]), path) from None
            if key in fields:
                raise repeated_key(key, self.lines[*path, key], line, path)
            self.lines[*path, key] = line
            fields[key] = self._value(value, wanted.under(key), (*path, key))
        return fields


def _scalar(node: yaml.Node, wanted: FieldType, path: KeyPath) -> object:
    if node.tag == PLAIN and node.value in _NULLS:
        if wanted.takes_none:
            return None
        if not wanted.scalars:
            return [] if wanted.takes_list else {}
        if node.value == "":
            raise InvalidInput(f"{subject(path)} has no value; give one or remove it", path)
    if not wanted.scalars:
        shape = "a list; write [a, b]" if wanted.takes_list else "keys; write 'key: value' lines, without '-'"
        raise InvalidInput(f"{subject(path)} takes {shape}", path)
    if not isinstance(node, yaml.ScalarNode):
        raise InvalidInput(f"{subject(path)} takes one value; quote text that has ': ' or brackets", path)
    return wanted.read(node.value)


def _refuse_newer_version(root: yaml.Node) -> None:
    """Comes first, since a newer file is likely to have keys that are unknown here."""
    for key, node in root.value if isinstance(root, yaml.MappingNode) else ():
        number = key.value == "version" and isinstance(node.value, str) and re.fullmatch(r"\d{1,9}(\.\d+)?", node.value)
        if number and float(number[0]) > _VERSION:
            raise LineError(line_of(key), f"version {number[0]} is newer than {_VERSION}; upgrade dualplane")


def _nearest_line(path: KeyPath, lines: abc.Mapping[KeyPath, int]) -> int:
    """Of that key, or else of the nearest one above it that the file has."""
    return next((lines[path[:end]] for end in range(len(path), -1, -1) if path[:end] in lines), 1)
