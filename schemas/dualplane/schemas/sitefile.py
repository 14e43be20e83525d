"""Reads a site file. A mistake is one line that names its place, its cause and its fix.

YAML gives only the structure. The field decides what a scalar means, so `no` and `007` stay text.
"""

import codecs
import re
from collections import abc
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import yaml
from pydantic import BaseModel, TypeAdapter, ValidationError

from dualplane.schemas.errors import DualplaneError, InvalidInput, KeyPath, TooLarge, suggest
from dualplane.schemas.limits import MAX_SITE_BYTES, MIB
from dualplane.schemas.site import Site

E = TypeVar("E", bound=DualplaneError)

_VERSION = 1
_MAX_DEPTH = 32
# A value weighs its characters and a fixed amount, and an alias as much as all that it stands for.
_VALUE_WEIGHT = 16
_MAX_WEIGHT = 4 * MAX_SITE_BYTES
_MAX_ECHO_CHARACTERS = 240
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULLS = ("", "~", "null", "Null", "NULL")
_TAGS = (None, "!", *(f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "map", "seq")))
_QUOTED_OR_NO_BREAK_SPACE = re.compile(r"""("[^"]*"|'[^']*')|\xa0""")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff]")
# Without its space, `password: x` becomes part of another key or value.
_GLUED_PASSWORD = re.compile(r"(password ?[:=])\S[^;]*", re.IGNORECASE)
_HIDDEN = "this password is not valid; check its form, and put it in quotes if it has punctuation"
# By a phrase of the parser's report, which itself may quote the file.
_SYNTAX_ADVICE = {
    "nesting depth": f"nested more than {_MAX_DEPTH} deep; flatten it",
    "escape": "a backslash in double quotes starts an escape; use single quotes",
    "quoted scalar": "a quote is not closed; close it",
    "flow": "a [list] or {map} is broken; check its brackets and commas",
    "simple key": "this is not 'key: value'; add the colon, with a space after it",
    "mapping values": "unexpected ':'; line the key up with the others, or quote a value that has ': '",
    "while parsing a block": "this line does not fit here; check its indentation and its quotes",
    "": "not valid YAML; quote text that starts with a symbol, and remove any ``` line",
}
# By the type of pydantic's error.
_VALUE_ADVICE = {
    "float_parsing": "not a number; write one such as 5 or 0.5",
    "finite_number": "not a number; write one such as 5 or 0.5",
    "int_parsing": "not a whole number; write one such as 5",
    "bool_parsing": "neither true nor false; write one of the two",
    "greater_than": "too small; use more than {gt:g}",
    "greater_than_equal": "too small; use {ge:g} or more",
    "less_than": "too large; use less than {lt:g}",
    "less_than_equal": "too large; use {le:g} or less",
    "missing": "missing; add that key",
}


@dataclass(frozen=True)
class SiteFile:
    site: Site
    filename: str
    lines: abc.Mapping[KeyPath, int]

    def locate(self, error: E) -> E:
        """The same error, led by the line of its path. One without a path is not about this file."""
        if not error.path:
            return error
        return type(error)(f"{self.filename}:{_line_of(error.path, self.lines)}: {error}", error.path)


def parse_site(data: bytes, filename: str) -> SiteFile:
    if len(data) > MAX_SITE_BYTES:
        raise TooLarge(f"{filename}:1: the file has over {MAX_SITE_BYTES // MIB} MiB; split it into several")
    lines: dict[KeyPath, int] = {}
    try:
        root = _compose(_decode(data))
        _refuse_newer_version(root)
        lines[()] = root.line
        fields = _convert(root, Site, (), lines)
        if unknown := find_unknown_key(Site, fields):
            raise unknown
        if ("version",) not in lines:
            raise InvalidInput(f"version is missing; start the file with 'version: {_VERSION}'")
        return SiteFile(_validate(fields, lines), filename, lines)
    except InvalidInput as error:
        line = error.line if isinstance(error, _MistakeAt) else _line_of(error.path, lines)
        message = _HIDDEN if _is_secret(error.path) else _GLUED_PASSWORD.sub(r"\1...", str(error))
        raise InvalidInput(f"{filename}:{line}: {message}", error.path) from None


def find_unknown_key(model: type[BaseModel], data: object) -> InvalidInput | None:
    """The first key that no field takes. The models ignore those, which suits the wire but not people."""
    return next(_unknown_keys(model, data, ()), None)


class _MistakeAt(InvalidInput):
    def __init__(self, line: int, message: str, path: KeyPath = ()) -> None:
        super().__init__(message, path)
        self.line = line


@dataclass(frozen=True, slots=True)
class _Node:
    line: int
    value: "str | list[_Node] | tuple[tuple[_Node, _Node], ...]"
    """A scalar, a list, or the pairs of a map."""
    is_plain: bool = False
    """Whether it is a scalar without quotes."""


def _decode(data: bytes) -> list[str]:
    """The lines, without what editors and web pages add unseen."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in data[:2]:
        bits = 32 if b"\0\0" in (data[:2], data[2:4]) else 16
        try:
            data = data.decode(f"utf-{bits}-{'be' if data[0] in (0, 0xFE) else 'le'}").encode()
        except UnicodeError:
            raise _MistakeAt(1, "the file is not text; save it as UTF-8") from None
    lines = []
    for number, raw in enumerate(data.rstrip(b"\x1a").splitlines(), start=1):
        try:
            line = raw.decode("utf-8-sig")
        except UnicodeError:
            line = raw.decode("cp1252", errors="replace").replace("\ufffd", "\0")
        if _CONTROL_CHARACTER.search(line):
            raise _MistakeAt(number, "this line has a control character; remove it and save as UTF-8")
        lines.append(_QUOTED_OR_NO_BREAK_SPACE.sub(lambda match: match[1] or " ", line).rstrip())
    return lines


def _compose(lines: list[str]) -> _Node:
    events = iter(yaml.parse("\n".join(lines) + "\n", _LOADER))
    composer = _Composer(events)
    try:
        starts = (event for event in events if isinstance(event, yaml.NodeEvent))
        documents = (root for event in starts if (root := composer.node(event, 0)).value != "")
        first, second = next(documents, None), next(documents, None)
    except yaml.MarkedYAMLError as error:
        raise _syntax_mistake(error, lines) from None
    if first is None:
        raise _MistakeAt(1, f"the file is empty; start it with 'version: {_VERSION}'")
    if second is not None:
        raise _MistakeAt(second.line, "a second document starts here; remove the '---' and join the two")
    return first


class _Composer:
    """Builds nodes from the parser's events, and stops at a limit before it has read the rest."""

    def __init__(self, events: abc.Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, tuple[_Node, int]] = {}
        self._weight = 0

    def node(self, event: Any, depth: int) -> _Node:
        line, weight_before = event.start_mark.line + 1, self._weight
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _MistakeAt(line, "no such anchor above; define it, or quote text that starts with '*'")
            node, weight = self._anchors[event.anchor]
            self._weigh(weight, line, depth)
            return _Node(line, node.value, node.is_plain)
        if event.tag not in _TAGS:
            raise _MistakeAt(line, "tags are not supported; quote text that starts with '!'")
        self._weigh(_VALUE_WEIGHT + len(getattr(event, "value", "")), line, depth)
        if isinstance(event, yaml.ScalarEvent):
            node = _Node(line, event.value, is_plain=not event.style and event.tag is None)
        else:
            items = []
            while not isinstance(inner := next(self._events), yaml.CollectionEndEvent):
                items.append(self.node(inner, depth + 1))
            is_list = isinstance(event, yaml.SequenceStartEvent)
            node = _Node(line, items if is_list else tuple(zip(items[::2], items[1::2], strict=True)))
        if event.anchor is not None:
            self._anchors[event.anchor] = (node, self._weight - weight_before)
        return node

    def _weigh(self, weight: int, line: int, depth: int) -> None:
        self._weight += weight
        _check_depth(depth, line)
        if self._weight > _MAX_WEIGHT:
            raise _MistakeAt(line, "too many values, with aliases expanded; use fewer or split the file")


def _check_depth(depth: int, line: int) -> None:
    if depth > _MAX_DEPTH:
        raise _MistakeAt(line, _SYNTAX_ADVICE["nesting depth"])


def _syntax_mistake(error: yaml.MarkedYAMLError, lines: list[str]) -> _MistakeAt:
    report = f"{error.context} {error.problem}"
    phrase = next(phrase for phrase in _SYNTAX_ADVICE if phrase in report)
    # The parser notices that something was left open only further down.
    mark = error.context_mark if phrase in ("quoted scalar", "flow", "simple key") else error.problem_mark
    line = min(mark.line + 1 if mark else 1, len(lines))
    if lines[line - 1].lstrip(" ").startswith("\t"):
        return _MistakeAt(line, "this line is indented with a tab; use spaces")
    return _MistakeAt(line, _SYNTAX_ADVICE[phrase])


def _refuse_newer_version(root: _Node) -> None:
    """Comes first, since a newer file is likely to have keys that are unknown here."""
    for key, node in root.value if isinstance(root.value, tuple) else ():
        number = re.fullmatch(r"(\d{1,9})(\.\d+)?", node.value) if isinstance(node.value, str) else None
        if key.value == "version" and number and float(number[0]) > _VERSION:
            raise _MistakeAt(key.line, f"version {number[0]} is newer than {_VERSION}; upgrade dualplane")


def _convert(node: _Node, annotation: Any, path: KeyPath, lines: dict[KeyPath, int]) -> object:
    """Plain data for a field of that type. Notes each key's line in `lines`."""
    _check_depth(len(path), node.line)
    options = _options(annotation)
    if isinstance(node.value, tuple) and (shape := _map_shape(options, _pairs(node, path))):
        return _convert_map(node, shape, path, lines)
    if isinstance(node.value, list) and (item_type := _item_type(options)):
        lines.update({(*path, str(index)): item.line for index, item in enumerate(node.value)})
        return [_convert(item, item_type, (*path, str(i)), lines) for i, item in enumerate(node.value)]
    takes_text = not all(_is_collection(option) or option is NoneType for option in options)
    if node.is_plain and node.value in _NULLS:
        if NoneType in options or annotation is Any:
            return None
        if not takes_text:
            return [] if _item_type(options) else {}
        if node.value == "":
            raise InvalidInput(f"{_subject(path)} has no value; give one or remove it", path)
    if isinstance(node.value, str) and takes_text:
        return _choice(node.value, options, path)
    if takes_text:
        raise InvalidInput(f"{_subject(path)} takes one value; quote text that has ': ' or brackets", path)
    wanted = "a list; write [a, b]" if _item_type(options) else "keys; write 'key: value' lines, without '-'"
    raise InvalidInput(f"{_subject(path)} takes {wanted}", path)


def _convert_map(node: _Node, shape: Any, path: KeyPath, lines: dict[KeyPath, int]) -> dict[str, object]:
    key_type = None if _is_model(shape) else TypeAdapter(get_args(shape)[0])
    fields: dict[str, object] = {}
    for written, (line, value) in _pairs(node, path).items():
        try:
            key = written if key_type is None else str(key_type.validate_python(written))
        except ValidationError as error:
            raise _MistakeAt(line, _advice(error.errors()[0]), path) from None
        if key in fields:
            raise _repeated(key, lines[*path, key], line, path)
        lines[*path, key] = line
        # What is under an unknown key stays unread: the key itself is the mistake to report.
        annotation = _value_type(shape, key)
        fields[key] = None if annotation is None else _convert(value, annotation, (*path, key), lines)
    return fields


def _pairs(node: _Node, path: KeyPath, depth: int = 0) -> dict[str, tuple[int, _Node]]:
    """A map's keys with their lines and values, and with what `<<` merges into it."""
    _check_depth(depth, node.line)
    if not isinstance(node.value, tuple):
        raise _MistakeAt(node.line, "'<<' merges only maps; write '<<: *name'", path)
    own: dict[str, tuple[int, _Node]] = {}
    merged: dict[str, tuple[int, _Node]] = {}
    for key, value in node.value:
        if not isinstance(key.value, str):
            raise _MistakeAt(key.line, "a key must be text; quote text that has brackets", path)
        if key.is_plain and key.value == "<<":
            for source in value.value if isinstance(value.value, list) else [value]:
                for name, entry in _pairs(source, path, depth + 1).items():
                    merged.setdefault(name, entry)
        elif key.value in own:
            raise _repeated(key.value, own[key.value][0], key.line, path)
        else:
            own[key.value] = (key.line, value)
    return merged | own


def _repeated(key: str, first_line: int, line: int, path: KeyPath) -> _MistakeAt:
    return _MistakeAt(line, f"{_echo(key)!r} is already on line {first_line}; remove or rename one", path)


def _choice(text: str, options: list[Any], path: KeyPath) -> object:
    literals = [option for option in options if get_origin(option) is Literal]
    choices = {str(choice).lower(): choice for literal in literals for choice in get_args(literal)}
    if (spelling := text.lower().removesuffix(".0")) in choices:
        return choices[spelling]
    if all(option in literals or option is NoneType for option in options):
        text = _echo(text)
        raise InvalidInput(f"{_subject(path)} cannot be {text!r}; {suggest(text, choices)}", path)
    return text


def _validate(fields: object, lines: abc.Mapping[KeyPath, int]) -> Site:
    try:
        return Site.model_validate(fields)
    except ValidationError as error:
        detail = error.errors(include_input=False)[0]
    path: KeyPath = ()
    for key in map(str, detail["loc"]):  # These include the names of a union's branches.
        path += (key,) if (*path, key) in lines else ()
    if detail["type"] == "missing":
        path += (str(detail["loc"][-1]),)
    if path:
        raise InvalidInput(f"{_subject(path)}: {_advice(detail)}", path)
    # A rule over the whole site is placed at the section that it mentions.
    sections = [(name,) for name in Site.model_fields if name in detail["msg"]]
    raise InvalidInput(_advice(detail), sections[0] if sections else ())


def _advice(detail: abc.Mapping[str, Any]) -> str:
    if detail["type"] == "less_than_equal" and detail["ctx"]["le"] == 1:
        return "too large; write a share such as 60% or 0.6"
    if detail["type"] in _VALUE_ADVICE:
        return _VALUE_ADVICE[detail["type"]].format_map(detail.get("ctx", {}))
    return _echo(detail["msg"].removeprefix("Value error, "))


def _unknown_keys(annotation: Any, data: object, path: KeyPath) -> abc.Iterator[InvalidInput]:
    options = _options(annotation)
    if annotation is Any:
        return
    if isinstance(data, list | tuple) and (item_type := _item_type(options)):
        for index, item in enumerate(data):
            yield from _unknown_keys(item_type, item, (*path, str(index)))
    elif isinstance(data, abc.Mapping) and (shape := _map_shape(options, data)):
        previous = ""
        for key, value in ((str(key), value) for key, value in data.items()):
            if (value_type := _value_type(shape, key)) is not None:
                yield from _unknown_keys(value_type, value, (*path, key))
            elif _is_secret(path):
                yield InvalidInput(_HIDDEN, path)
            else:
                # In `{password: a,b}`, the end of the password is a key.
                shown = "after the password" if _is_secret((previous,)) else repr(_echo(key))
                fix = suggest(_echo(key), _fields(shape))
                yield InvalidInput(f"unknown key {shown}; {fix}", (*path, key))
            previous = key if value_type is not None else ""


def _options(annotation: Any) -> list[Any]:
    """The types that an annotation allows, out of its unions and wrappers."""
    if get_origin(annotation) is Annotated:
        return _options(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [option for member in get_args(annotation) for option in _options(member)]
    return [annotation]


def _is_model(option: Any) -> bool:
    return isinstance(option, type) and issubclass(option, BaseModel)


def _is_collection(option: Any) -> bool:
    return option is not Any and bool(_map_shape([option], ()) or _item_type([option]))


def _fields(model: type[BaseModel]) -> dict[str, Any]:
    return {field.alias or name: field.annotation for name, field in model.model_fields.items()}


def _map_shape(options: list[Any], keys: abc.Collection[str]) -> Any:
    """The dict type among the options, or else the model that knows most of these keys, or else None."""
    if maps := [option for option in options if get_origin(option) in (dict, abc.Mapping) or option is Any]:
        return dict[str, Any] if maps[0] is Any else maps[0]
    return max(filter(_is_model, options), key=lambda model: len(_fields(model).keys() & keys), default=None)


def _value_type(shape: Any, key: str) -> Any:
    return _fields(shape).get(key) if _is_model(shape) else get_args(shape)[1]


def _item_type(options: list[Any]) -> Any:
    for option in options:
        if get_origin(option) in (list, tuple, set, frozenset, abc.Sequence):
            items = {item for item in get_args(option) if item is not ...}
            return items.pop() if len(items) == 1 else Any
    return Any if Any in options else None


def _line_of(path: KeyPath, lines: abc.Mapping[KeyPath, int]) -> int:
    """Of that key, or else of the nearest one above it that the file has."""
    return next((lines[path[:end]] for end in range(len(path), -1, -1) if path[:end] in lines), 1)


def _subject(path: KeyPath) -> str:
    return _echo(".".join(path)) or "the file"


def _is_secret(path: KeyPath) -> bool:
    return "password" in path


def _echo(text: str) -> str:
    """Short enough for one line. The end stays, since that is where a fix is."""
    half = _MAX_ECHO_CHARACTERS // 2
    return " ".join((text if len(text) <= 2 * half else f"{text[:half]}...{text[-half:]}").splitlines())
