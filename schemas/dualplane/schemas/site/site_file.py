"""Reads a site file. A mistake is one line that names its place, its cause and its fix.

YAML gives only the structure. The field decides what a scalar means, so `no` and `007` stay text.
"""

import re
from collections import abc
from dataclasses import dataclass, field, replace
from types import NoneType
from typing import Any, TypeVar, get_args

from pydantic import TypeAdapter, ValidationError

from dualplane.schemas.errors import DualplaneError, InvalidInput, KeyPath, LineError, TooLarge
from dualplane.schemas.limits import MAX_SITE_BYTES, MIB
from dualplane.schemas.site.camera_list import CameraList
from dualplane.schemas.site.error_messages import advice_for, echo, explain, is_secret, subject, without_secrets
from dualplane.schemas.site.shapes import (
    choose,
    find_unknown_key,
    is_model,
    item_type_of,
    map_shape,
    options_of,
    takes_text,
    value_type_of,
)
from dualplane.schemas.site.spec import Site
from dualplane.schemas.site.yaml_nodes import Node, check_depth, compose

E = TypeVar("E", bound=DualplaneError)

_VERSION = 1
_NULLS = ("", "~", "null", "Null", "NULL")


@dataclass(frozen=True)
class SiteFile:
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
        return f"{self.filename}:{_line_of(path, self.lines)}"


def parse_site(data: bytes, filename: str) -> SiteFile:
    if len(data) > MAX_SITE_BYTES:
        raise TooLarge(f"{filename}:1: the file has over {MAX_SITE_BYTES // MIB} MiB; split it into several")
    lines: dict[KeyPath, int] = {}
    try:
        root = compose(data)
        _refuse_newer_version(root)
        lines[()] = root.line
        fields = _convert(root, Site, (), lines)
        if unknown := find_unknown_key(Site, fields):
            raise unknown
        if ("version",) not in lines:
            raise InvalidInput(f"version is missing; start the file with 'version: {_VERSION}'")
        return SiteFile(_validate(fields, lines), filename, lines)
    except InvalidInput as error:
        line = error.line if isinstance(error, LineError) else _line_of(error.path, lines)
        raise InvalidInput(f"{filename}:{line}: {without_secrets(error)}", error.path) from None


def _refuse_newer_version(root: Node) -> None:
    """Comes first, since a newer file is likely to have keys that are unknown here."""
    for key, node in root.value if isinstance(root.value, tuple) else ():
        number = re.fullmatch(r"(\d{1,9})(\.\d+)?", node.value) if isinstance(node.value, str) else None
        if key.value == "version" and number and float(number[0]) > _VERSION:
            raise LineError(key.line, f"version {number[0]} is newer than {_VERSION}; upgrade dualplane")


def _convert(node: Node, annotation: Any, path: KeyPath, lines: dict[KeyPath, int]) -> object:
    """Plain data for a field of that type. Notes each key's line in `lines`."""
    check_depth(len(path), node.line)
    options = options_of(annotation)
    if isinstance(node.value, tuple) and (shape := map_shape(options, _pairs(node, path))):
        return _convert_map(node, shape, path, lines)
    if isinstance(node.value, list) and (item_type := item_type_of(options)):
        lines.update({(*path, str(index)): item.line for index, item in enumerate(node.value)})
        return [_convert(item, item_type, (*path, str(i)), lines) for i, item in enumerate(node.value)]
    if is_secret(path) and isinstance(node.value, str) and not (node.is_plain and node.value == "null"):
        if node.is_cut or (node.is_plain and not node.value):
            raise InvalidInput("a '#' starts a comment", path)
        return node.value
    return _convert_scalar(node, annotation, path)


def _convert_scalar(node: Node, annotation: Any, path: KeyPath) -> object:
    options = options_of(annotation)
    is_scalar = takes_text(options)
    if node.is_plain and node.value in _NULLS:
        if NoneType in options or annotation is Any:
            return None
        if not is_scalar:
            return [] if item_type_of(options) else {}
        if node.value == "":
            raise InvalidInput(f"{subject(path)} has no value; give one or remove it", path)
    if isinstance(node.value, str) and is_scalar:
        return choose(node.value, options, path)
    if is_scalar:
        raise InvalidInput(f"{subject(path)} takes one value; quote text that has ': ' or brackets", path)
    wanted = "a list; write [a, b]" if item_type_of(options) else "keys; write 'key: value' lines, without '-'"
    raise InvalidInput(f"{subject(path)} takes {wanted}", path)


def _convert_map(node: Node, shape: Any, path: KeyPath, lines: dict[KeyPath, int]) -> dict[str, object]:
    key_type = None if is_model(shape) else TypeAdapter(get_args(shape)[0])
    fields: dict[str, object] = {}
    for written, (line, value) in _pairs(node, path).items():
        try:
            key = written if key_type is None else str(key_type.validate_python(written))
        except ValidationError as error:
            raise LineError(line, advice_for(error.errors()[0]), path) from None
        if key in fields:
            raise _repeated(key, lines[*path, key], line, path)
        lines[*path, key] = line
        # What is under an unknown key stays unread: the key itself is the mistake to report.
        annotation = value_type_of(shape, key)
        fields[key] = None if annotation is None else _convert(value, annotation, (*path, key), lines)
    return fields


def _pairs(node: Node, path: KeyPath, depth: int = 0) -> dict[str, tuple[int, Node]]:
    """A map's keys with their lines and values, and with what `<<` merges into it."""
    check_depth(depth, node.line)
    if not isinstance(node.value, tuple):
        raise LineError(node.line, "'<<' merges only maps; write '<<: *name'", path)
    own: dict[str, tuple[int, Node]] = {}
    merged: dict[str, tuple[int, Node]] = {}
    for key, value in node.value:
        if not isinstance(key.value, str):
            raise LineError(key.line, "a key must be text; quote text that has brackets", path)
        if key.is_plain and key.value == "<<":
            for source in value.value if isinstance(value.value, list) else [value]:
                for name, entry in _pairs(source, path, depth + 1).items():
                    merged.setdefault(name, entry)
        elif key.value in own:
            raise _repeated(key.value, own[key.value][0], key.line, path)
        else:
            own[key.value] = (key.line, value)
    return merged | own


def _repeated(key: str, first_line: int, line: int, path: KeyPath) -> LineError:
    return LineError(line, f"{echo(key)!r} is already on line {first_line}; remove or rename one", path)


def _validate(fields: object, lines: abc.Mapping[KeyPath, int]) -> Site:
    try:
        return Site.model_validate(fields)
    except ValidationError as error:
        mistake = explain(error, lines)
    # A rule over the whole site is placed at the section that it mentions.
    sections = [(name,) for name in Site.model_fields if name in str(mistake)]
    raise InvalidInput(str(mistake), mistake.path or (sections[0] if sections else ()))


def _line_of(path: KeyPath, lines: abc.Mapping[KeyPath, int]) -> int:
    """Of that key, or else of the nearest one above it that the file has."""
    return next((lines[path[:end]] for end in range(len(path), -1, -1) if path[:end] in lines), 1)
