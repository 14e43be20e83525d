"""YAML as a tree of text, each node with its line. What a scalar means is left to the reader."""

import re
from collections import abc
from dataclasses import dataclass
from typing import Any

import yaml

from dualplane.schemas.errors import LineError
from dualplane.schemas.limits import MAX_SITE_BYTES
from dualplane.schemas.text_files import read_lines

_MAX_DEPTH = 32
# A value weighs its characters and a fixed amount, and an alias as much as all that it stands for.
_VALUE_WEIGHT = 16
_MAX_WEIGHT = 4 * MAX_SITE_BYTES
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TAGS = (None, "!", *(f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "map", "seq")))
_QUOTED_OR_NO_BREAK_SPACE = re.compile(r"""("[^"]*"|'[^']*')|\xa0""")
_TIGHT_COMMENT = re.compile(r" #[^\s#]")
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


@dataclass(frozen=True, slots=True)
class Node:
    line: int
    value: "str | list[Node] | tuple[tuple[Node, Node], ...]"
    """A scalar, a list, or the pairs of a map."""
    is_plain: bool = False
    """Whether it is a scalar without quotes."""
    is_cut: bool = False
    """Whether it is followed by ` #x`, which YAML takes for a comment and its writer may not."""


def compose(data: bytes) -> Node:
    # Editors and web pages add these spaces unseen.
    lines = [_QUOTED_OR_NO_BREAK_SPACE.sub(lambda match: match[1] or " ", line).rstrip() for line in read_lines(data)]
    events = iter(yaml.parse("\n".join(lines) + "\n", _LOADER))
    composer = _Composer(events, lines)
    try:
        starts = (event for event in events if isinstance(event, yaml.NodeEvent))
        documents = (root for event in starts if (root := composer.node(event, 0)).value != "")
        first, second = next(documents, None), next(documents, None)
    except yaml.MarkedYAMLError as error:
        raise _syntax_mistake(error, lines) from None
    if first is None:
        raise LineError(1, "the file is empty; start it with 'version: 1'")
    if second is not None:
        raise LineError(second.line, "a second document starts here; remove the '---' and join the two")
    return first


class _Composer:
    """Builds nodes from the parser's events, and stops at a limit before it has read the rest."""

    def __init__(self, events: abc.Iterator[Any], lines: list[str]) -> None:
        self._lines = lines
        self._events = events
        self._anchors: dict[str, tuple[Node, int]] = {}
        self._weight = 0

    def node(self, event: Any, depth: int) -> Node:
        line, weight_before = event.start_mark.line + 1, self._weight
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise LineError(line, "no such anchor above; define it, or quote text that starts with '*'")
            node, weight = self._anchors[event.anchor]
            self._weigh(weight, line, depth)
            return Node(line, node.value, node.is_plain, node.is_cut)
        if event.tag not in _TAGS:
            raise LineError(line, "tags are not supported; quote text that starts with '!'")
        self._weigh(_VALUE_WEIGHT + len(getattr(event, "value", "")), line, depth)
        if isinstance(event, yaml.ScalarEvent):
            is_plain = not event.style and event.tag is None
            node = Node(line, event.value, is_plain, is_plain and self._is_cut(event.end_mark))
        else:
            items = []
            while not isinstance(inner := next(self._events), yaml.CollectionEndEvent):
                items.append(self.node(inner, depth + 1))
            is_list = isinstance(event, yaml.SequenceStartEvent)
            node = Node(line, items if is_list else tuple(zip(items[::2], items[1::2], strict=True)))
        if event.anchor is not None:
            self._anchors[event.anchor] = (node, self._weight - weight_before)
        return node

    def _is_cut(self, end: Any) -> bool:
        return end.line < len(self._lines) and bool(_TIGHT_COMMENT.match(self._lines[end.line], end.column))

    def _weigh(self, weight: int, line: int, depth: int) -> None:
        self._weight += weight
        check_depth(depth, line)
        if self._weight > _MAX_WEIGHT:
            raise LineError(line, "too many values, with aliases expanded; use fewer or split the file")


def check_depth(depth: int, line: int) -> None:
    if depth > _MAX_DEPTH:
        raise LineError(line, _SYNTAX_ADVICE["nesting depth"])


def _syntax_mistake(error: yaml.MarkedYAMLError, lines: list[str]) -> LineError:
    report = f"{error.context} {error.problem}"
    phrase = next(phrase for phrase in _SYNTAX_ADVICE if phrase in report)
    # The parser notices that something was left open only further down.
    mark = error.context_mark if phrase in ("quoted scalar", "flow", "simple key") else error.problem_mark
    line = min(mark.line + 1 if mark else 1, len(lines))
    if lines[line - 1].lstrip(" ").startswith("\t"):
        return LineError(line, "this line is indented with a tab; use spaces")
    return LineError(line, _SYNTAX_ADVICE[phrase])
