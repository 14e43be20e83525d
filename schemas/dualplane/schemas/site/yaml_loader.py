"""Loads YAML as PyYAML's nodes, within limits. What a scalar means is left to the reader."""

import re
from typing import Any

import yaml

from dualplane.schemas.errors import KeyPath, LineError
from dualplane.schemas.limits import MAX_SITE_BYTES
from dualplane.schemas.site.error_messages import repeated_key

PLAIN = "plain"
"""The tag of a scalar that has neither quotes nor a tag of its own."""

_TAGS = (None, "!", *(f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "map", "seq")))
_PARSER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_MAX_DEPTH = 32
# A value weighs its characters and a fixed amount, and an alias as much as all that it stands for.
_VALUE_WEIGHT = 16
_MAX_WEIGHT = 4 * MAX_SITE_BYTES
_QUOTED_OR_NO_BREAK_SPACE = re.compile(r"""("[^"]*"|'[^']*')|\xa0""")
# By a phrase of PyYAML's report, which is not shown because it may quote a secret.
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


def line_of(node: Any) -> int:
    return int(node.start_mark.line) + 1


def tidy(line: str) -> str:
    """Without the spaces that editors and web pages add unseen."""
    return _QUOTED_OR_NO_BREAK_SPACE.sub(lambda match: match[1] or " ", line).rstrip()


def load(lines: list[str]) -> yaml.Node:
    """The file's one document, with its aliases resolved."""
    try:
        nodes = yaml.compose_all("\n".join(lines) + "\n", _Loader)  # type: ignore[arg-type]
        documents = (node for node in nodes if node.value != "")
        first, second = next(documents, None), next(documents, None)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, lines) from None
    if first is None:
        raise LineError(1, "the file is empty; start it with 'version: 1'")
    if second is not None:
        raise LineError(line_of(second), "a second document starts here; remove the '---' and join the two")
    return first


class _Loader(yaml.composer.Composer, yaml.resolver.BaseResolver):
    """PyYAML's composer, which here stops at a limit before it has read the rest."""

    def __init__(self, text: str) -> None:
        yaml.composer.Composer.__init__(self)
        yaml.resolver.BaseResolver.__init__(self)
        parser = _PARSER(text)
        self.check_event, self.peek_event = parser.check_event, parser.peek_event
        self.get_event, self.dispose = parser.get_event, parser.dispose
        self._depth = self._weight = 0
        self._weights: dict[str, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, weight_before = self.peek_event(), self._weight
        self._check(event)
        if isinstance(event, yaml.AliasEvent):
            return super().compose_node(parent, index)
        self.anchors.pop(event.anchor, None)  # YAML lets an anchor be defined again, and PyYAML would not.
        self._weights.pop(event.anchor, None)
        self._depth += 1
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        self._weights[event.anchor] = self._weight - weight_before
        if isinstance(event, yaml.ScalarEvent) and not event.style and not event.tag:
            node.tag = PLAIN
        return node

    def _check(self, event: Any) -> None:
        is_alias = isinstance(event, yaml.AliasEvent)
        if is_alias and event.anchor not in self._weights:
            raise LineError(line_of(event), "no such anchor above; define it, or quote text that starts with '*'")
        if not is_alias and event.tag not in _TAGS:
            raise LineError(line_of(event), "tags are not supported; quote text that starts with '!'")
        if self._depth > _MAX_DEPTH:
            raise LineError(line_of(event), _SYNTAX_ADVICE["nesting depth"])
        self._weight += self._weights[event.anchor] if is_alias else _VALUE_WEIGHT + len(getattr(event, "value", ""))
        if self._weight > _MAX_WEIGHT:
            raise LineError(line_of(event), "too many values, with aliases expanded; use fewer or split the file")


def pairs(node: yaml.Node, path: KeyPath, depth: int = 0) -> dict[str, tuple[int, yaml.Node]]:
    """A map's keys with their lines and values, and what `<<` merges into it. PyYAML would let a key repeat."""
    if depth > _MAX_DEPTH:
        raise LineError(line_of(node), _SYNTAX_ADVICE["nesting depth"])
    if not isinstance(node, yaml.MappingNode):
        raise LineError(line_of(node), "'<<' merges only maps; write '<<: *name'", path)
    own: dict[str, tuple[int, yaml.Node]] = {}
    merged: dict[str, tuple[int, yaml.Node]] = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise LineError(line_of(key), "a key must be text; quote text that has brackets", path)
        if (key.tag, key.value) == (PLAIN, "<<"):
            for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                for name, entry in pairs(source, path, depth + 1).items():
                    merged.setdefault(name, entry)
        elif key.value in own:
            raise repeated_key(key.value, own[key.value][0], line_of(key), path)
        else:
            own[key.value] = (line_of(key), value)
    return merged | own


def _syntax_error(error: yaml.MarkedYAMLError, lines: list[str]) -> LineError:
    report = f"{error.context} {error.problem}"
    phrase = next(phrase for phrase in _SYNTAX_ADVICE if phrase in report)
    # The parser notices that something was left open only further down.
    mark = error.context_mark if phrase in ("quoted scalar", "flow", "simple key") else error.problem_mark
    line = min(mark.line + 1 if mark else 1, len(lines))
    if lines[line - 1].lstrip(" ").startswith("\t"):
        return LineError(line, "this line is indented with a tab; use spaces")
    return LineError(line, _SYNTAX_ADVICE[phrase])
