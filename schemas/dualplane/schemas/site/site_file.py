"""Reads a site file. A mistake is one line that names its place, its cause and its fix.

YAML gives only the structure. The field decides what a scalar means, so `no` and `007` stay text.
"""

import itertools
import re
from collections import abc
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import yaml
from pydantic import TypeAdapter, ValidationError

from dualplane.schemas.errors import DualplaneError, InvalidInput, KeyPath, LineError, TooLarge
from dualplane.schemas.limits import MAX_SITE_BYTES, MIB
from dualplane.schemas.refusals import advice_for, shorten
from dualplane.schemas.site.camera_list import CameraList
from dualplane.schemas.site.error_messages import is_secret, subject, validate, without_secrets
from dualplane.schemas.site.field_types import FieldType
from dualplane.schemas.site.schedules import is_split_by_commas
from dualplane.schemas.site.spec import Site
from dualplane.schemas.site.templates import Fields, SiteDocument, Templates
from dualplane.schemas.text_files import read_lines

E = TypeVar("E", bound=DualplaneError)

_VERSION = 1
_PARSER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_PLAIN = "plain"
"""The tag of a scalar that has neither quotes nor a tag of its own."""
_TAGS = (None, "!", *(f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "map", "seq")))
_NULLS = ("", "~", "null", "Null", "NULL")
_MAX_DEPTH = 32
_MAX_EXPANDED_BYTES = 4 * MAX_SITE_BYTES
_BYTES_PER_VALUE = 16  # Beside its text.
_TIGHT_COMMENT = re.compile(r" #[^\s#]")
_QUOTED_OR_NO_BREAK_SPACE = re.compile(r"""("[^"]*"|'[^']*')|\xa0""")
# By a phrase of PyYAML's report, which is not shown because it may quote a secret.
_SYNTAX_ADVICE = {
    "nesting depth": f"nested more than {_MAX_DEPTH} deep; flatten it",
    "undefined alias": "no such anchor above; define it, or quote text that starts with '*'",
    "escape": "a backslash in double quotes starts an escape; use single quotes",
    "quoted scalar": "a quote is not closed; close it",
    "flow": "a [list] or {map} is broken; check its brackets and commas",
    "simple key": "this is not 'key: value'; add the colon, with a space after it",
    "mapping values": "unexpected ':'; line the key up with the others, or quote a value that has ': '",
    "while parsing a block": "this line does not fit here; check its indentation and its quotes",
    "": "not valid YAML; quote text that starts with a symbol, and remove any ``` line",
}


@dataclass(frozen=True)
class SiteFile:
    """A site, with the line of each key, so that an error found later can name its place too."""

    site: Site
    filename: str
    lines: abc.Mapping[KeyPath, int]
    listed: abc.Mapping[str, str] = field(default_factory=dict)
    """`FILE:LINE` of each stream that came from the camera list."""
    templates: Templates = field(default_factory=Templates)
    written: abc.Mapping[str, Fields] = field(default_factory=dict, repr=False)
    """What each stream sets itself, without its templates."""

    def locate(self, error: E) -> E:
        """The same error, led by the line of its path. One without a path is not about this file."""
        if not error.path:
            return error
        place = self._place(error.path)
        if template := self.template_of(error.path):
            line = _nearest_line(("templates", template, *error.path[2:]), self.lines)
            place += f": in its template {template}, at {self.filename}:{line}"
        return type(error)(f"{place}: {error}", error.path)

    def template_of(self, path: KeyPath) -> str | None:
        """The template from which a stream has the setting at this path, if from any."""
        is_setting = len(path) > 2 and path[0] == "streams"
        return self.templates.origin(self.written.get(path[1], {}), path[2:]) if is_setting else None

    def with_cameras(self, cameras: CameraList) -> "SiteFile":
        for name, place in cameras.places.items():
            if name in self.site.streams:
                other = self._place(("streams", name))
                raise InvalidInput(f"{place}: {name} is also at {other}; remove or rename one", ("streams", name))
        site = self.site.model_copy(update={"streams": self.site.streams | cameras.streams, "cameras": None})
        return replace(self, site=site, listed=cameras.places, written={**self.written, **cameras.written})

    def _place(self, path: KeyPath) -> str:
        if len(path) > 1 and path[0] == "streams" and path[1] in self.listed:
            return self.listed[path[1]]
        return f"{self.filename}:{_nearest_line(path, self.lines)}"


def parse_site(data: bytes, filename: str) -> SiteFile:
    if len(data) > MAX_SITE_BYTES:
        raise TooLarge(f"{filename}:1: the file has over {MAX_SITE_BYTES // MIB} MiB; split it into several")
    reader = _SiteReader()
    try:
        return SiteFile(reader.read(data), filename, reader.lines, templates=reader.templates, written=reader.streams)
    except InvalidInput as error:
        line = error.line if isinstance(error, LineError) else _nearest_line(error.path, reader.lines)
        raise InvalidInput(f"{filename}:{line}: {without_secrets(error)}", error.path) from None


def _nearest_line(path: KeyPath, lines: abc.Mapping[KeyPath, int]) -> int:
    """Of that key, or else of the nearest one above it that the file has."""
    return next((lines[path[:end]] for end in range(len(path), -1, -1) if path[:end] in lines), 1)


class _SiteReader:
    """Turns YAML's nodes into plain data for pydantic, and notes the line of each key."""

    def __init__(self) -> None:
        self.lines: dict[KeyPath, int] = {}
        self.templates = Templates()
        self.streams: dict[str, Fields] = {}
        """As they are written."""
        self._text: list[str] = []
        self._expanded_bytes = 0

    def read(self, data: bytes) -> Site:
        # Editors and web pages add spaces that nobody sees.
        self._text = [_QUOTED_OR_NO_BREAK_SPACE.sub(lambda m: m[1] or " ", line).rstrip() for line in read_lines(data)]
        root = _only_document(self._text)
        self.lines[()] = _line_of(root)
        fields = self._value(root, FieldType(SiteDocument), ())
        assert isinstance(fields, dict)
        # First, so that a template's mistake is reported on its own line, and not on that of a stream.
        validate(SiteDocument, {key: value for key, value in fields.items() if key != "streams"})
        self.templates, self.streams = Templates(fields.pop("templates", {})), fields.get("streams", {})
        streams = {name: self.templates.fill_in(own, ("streams", name)) for name, own in self.streams.items()}
        site = validate(SiteDocument, fields | {"streams": streams}).site()
        if "version" not in site.model_fields_set:
            raise InvalidInput(f"version is missing; start the file with 'version: {_VERSION}'")
        return site

    def _value(self, node: Any, wanted: FieldType | None, path: KeyPath) -> object:
        self._count(node)
        if wanted is None:  # What is under an unknown key stays unread: the key itself is the mistake to report.
            return None
        if isinstance(node, yaml.MappingNode) and wanted.takes_keys:
            return self._map(node, wanted, path)
        if isinstance(node, yaml.SequenceNode) and wanted.takes_list:
            _check_commas(node, path)
            items = {(*path, str(index)): item for index, item in enumerate(node.value)}
            self.lines |= {place: _line_of(item) for place, item in items.items()}
            return [self._value(item, wanted.under(place[-1]), place) for place, item in items.items()]
        if isinstance(node, yaml.ScalarNode) and is_secret(path) and (node.tag, node.value) != (_PLAIN, "null"):
            end = node.end_mark
            if node.tag == _PLAIN and (not node.value or _TIGHT_COMMENT.match(self._text[end.line], end.column)):
                raise InvalidInput("a '#' starts a comment", path)
            return node.value
        return _scalar(node, wanted, path)

    def _map(self, node: yaml.Node, wanted: FieldType, path: KeyPath) -> dict[str, object]:
        names = TypeAdapter(wanted.key_type) if wanted.key_type else None
        fields: dict[str, object] = {}
        for written, line, value in self._entries(node, path):
            try:
                key = names.validate_python(written) if names else written  # `cam` is `default/cam`.
            except ValidationError as error:
                raise LineError(line, advice_for(error.errors()[0]), path) from None
            if key in fields:
                first = self.lines[*path, key]
                raise LineError(line, f"{shorten(key)!r} is already on line {first}; remove or rename one", path)
            self.lines[*path, key] = line
            fields[key] = self._value(value, wanted.under(key), (*path, key))
        return fields

    def _entries(self, node: yaml.Node, path: KeyPath, depth: int = 0) -> list[tuple[str, int, yaml.Node]]:
        """A map's keys with their lines and values. `<<` adds the keys that it lacks."""
        if depth > _MAX_DEPTH:
            raise LineError(_line_of(node), _SYNTAX_ADVICE["nesting depth"])
        if not isinstance(node, yaml.MappingNode):
            raise LineError(_line_of(node), "'<<' merges only maps; write '<<: *name'", path)
        own: list[tuple[str, int, yaml.Node]] = []
        sources: list[yaml.Node] = []
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise LineError(_line_of(key), "a key must be text; quote text that has brackets", path)
            if (key.tag, key.value) == (_PLAIN, "<<"):
                sources += value.value if isinstance(value, yaml.SequenceNode) else [value]
            else:
                own.append((key.value, _line_of(key), value))
        for source in sources:
            self._count(source)
            taken = {name for name, _, _ in own}
            own += [entry for entry in self._entries(source, path, depth + 1) if entry[0] not in taken]
        return own

    def _count(self, node: yaml.Node) -> None:
        """A few aliases can stand for billions of values."""
        self._expanded_bytes += _BYTES_PER_VALUE + len(node.value)
        if self._expanded_bytes > _MAX_EXPANDED_BYTES:
            raise LineError(_line_of(node), "too many values, with aliases expanded; use fewer or split the file")


def _check_commas(node: yaml.SequenceNode, path: KeyPath) -> None:
    """YAML ends an unquoted item at each comma, and a schedule has commas of its own."""
    if path[-1] != "schedule" or not node.flow_style:
        return
    for is_plain, items in itertools.groupby(node.value, lambda item: item.tag == _PLAIN):
        if is_plain and is_split_by_commas([item.value for item in items]):
            fix = 'put each period in quotes, as in ["sat,sun 08:00-12:00", "mon-fri"]'
            raise InvalidInput(f"{subject(path)}: it is unclear which commas end a period; {fix}", path)


def _scalar(node: yaml.Node, wanted: FieldType, path: KeyPath) -> object:
    if node.tag == _PLAIN and node.value in _NULLS:
        if wanted.takes_none:
            return None
        if not wanted.scalars:
            return [] if wanted.takes_list else {}
        if node.value == "":
            raise InvalidInput(f"{subject(path)} has no value; give one or remove it", path)
    if not wanted.scalars:
        raise InvalidInput(f"{subject(path)} takes {_shape(wanted, path)}", path)
    if not isinstance(node, yaml.ScalarNode):
        raise InvalidInput(f"{subject(path)} takes one value; quote text that has ': ' or brackets", path)
    if path == ("version",) and re.fullmatch(r"\d{1,9}(\.\d+)?", node.value) and float(node.value) > _VERSION:
        # Before pydantic's checks, since a newer file is likely to have keys that are unknown here.
        raise InvalidInput(f"version {node.value} is newer than {_VERSION}; upgrade dualplane", path)
    return wanted.read(node.value)


def _shape(wanted: FieldType, path: KeyPath) -> str:
    if wanted.takes_list:
        return "a list; write [a, b]"
    if path[-1:] == ("thresholds",):
        return 'a score for each label; write {person: 0.7, "*": 0.5}, where "*" is all the others'
    if path[-1:] == ("history",):
        return "a time for each kind, or a size; write {pictures: 30d, events: 90d, max_size: 20GB}"
    example = f", such as {wanted.required[0]}" if wanted.required else ""
    return f"keys{example}; write 'key: value' lines, without '-'"


def _only_document(lines: list[str]) -> yaml.Node:
    try:
        nodes = yaml.compose_all("\n".join(lines) + "\n", _Loader)  # type: ignore[arg-type]
        documents = (node for node in nodes if node.value != "")
        first, second = next(documents, None), next(documents, None)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, lines) from None
    if first is None:
        raise LineError(1, f"the file is empty; start it with 'version: {_VERSION}'")
    if second is not None:
        raise LineError(_line_of(second), "a second document starts here; remove the '---' and join the two")
    return first


class _Loader(yaml.composer.Composer, yaml.resolver.BaseResolver):
    """PyYAML's composer, with a limit on depth and without custom tags."""

    def __init__(self, text: str) -> None:
        super().__init__()
        parser = _PARSER(text)
        self.check_event, self.peek_event = parser.check_event, parser.peek_event
        self.get_event, self.dispose = parser.get_event, parser.dispose
        self._depth = 0

    def resolve(self, kind: type, value: object, implicit: Any) -> str:
        return _PLAIN if kind is yaml.ScalarNode and implicit[0] else ""

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if getattr(event, "tag", None) not in _TAGS:
            raise LineError(_line_of(event), "tags are not supported; quote text that starts with '!'")
        if self._depth > _MAX_DEPTH:
            raise LineError(_line_of(event), _SYNTAX_ADVICE["nesting depth"])
        if not isinstance(event, yaml.AliasEvent):
            self.anchors.pop(event.anchor, None)  # YAML lets an anchor be defined again, and PyYAML would not.
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


def _syntax_error(error: yaml.MarkedYAMLError, lines: list[str]) -> LineError:
    phrase = next(phrase for phrase in _SYNTAX_ADVICE if phrase in f"{error.context} {error.problem}")
    # The parser notices that something was left open only further down.
    mark = error.context_mark if phrase in ("quoted scalar", "flow", "simple key") else error.problem_mark
    line = min(mark.line + 1 if mark else 1, len(lines))
    if lines[line - 1].lstrip(" ").startswith("\t"):
        return LineError(line, "this line is indented with a tab; use spaces")
    return LineError(line, _SYNTAX_ADVICE[phrase])


def _line_of(node: Any) -> int:
    return int(node.start_mark.line) + 1
