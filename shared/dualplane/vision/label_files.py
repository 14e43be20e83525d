"""The forms of a labels file: a name a line, lines that start with an id, YAML and JSON. Pure."""

import csv
import json
import re
from collections.abc import Sequence
from typing import Final, NamedTuple

import yaml

from dualplane.schemas.errors import InvalidInput, LineError

GAP: Final = ""
"""Stands at an id that has no name."""

_MAX_ID = 100_000
_STRUCTURED = (".json", ".yaml", ".yml")
_KEYS = ("names", "id2label", "labels", "classes", "categories")
"""Of Ultralytics' data.yaml, a config.json of transformers, and COCO's annotations."""
_NUMBERED = re.compile(
    r"""["'\[]?(?P<id>\d{1,9})["'\]]?(?:\s*(?P<mark>[\t:,;=|])\s*|[.)]\s+|\s+-\s+(?!\d)|\s+(?![-\u2013]\s))(?P<name>.*)"""
)
_SYNSET = re.compile(r"n\d{8}[\s:,]+(?P<name>[^,]+).*")
"""ImageNet's `n01440764 tench, Tinca tinca`. Of its synonyms the first is the label, as in the catalog."""
_DOCUMENT = re.compile(r"""\A\s*(\{|\[\s*["'{]|\[.*\]\Z)|^names\s*:""", re.MULTILINE)
"""How YAML or JSON shows under another suffix. A first label such as `[background]` does not match."""
_ID_HEADING = re.compile(r"((class|label|category)[ _]?)?(id|index|idx)", re.IGNORECASE)
_NAME_HEADING = re.compile(r"((class|label|category|display)[ _]?)?name|label|class|category", re.IGNORECASE)
_QUOTED = re.compile(r"""(["'])(.*)\1""")


class _NumberedLine(NamedTuple):
    """A line that starts with a number, which may be its id."""

    id: int
    name: str
    has_mark: bool
    """Whether more than spaces part the two."""


def parse_labels(lines: Sequence[str], suffix: str) -> tuple[str, ...]:
    """An error that is no `LineError` completes a sentence which begins with the file."""
    text = "\n".join(lines).rstrip()
    if not text:
        raise InvalidInput("is empty; write one label a line")
    names = _from_document(text, suffix) or _from_lines(_without_other_columns(text.splitlines()))
    return tuple(found["name"].strip() if (found := _SYNSET.fullmatch(name)) else name for name in names)


def _without_other_columns(lines: list[str]) -> list[str]:
    """Of a table whose header names the ids and the labels, only those two, in that order."""
    for delimiter in ",;\t":
        try:
            headings = [cell.strip() for cell in next(csv.reader(lines[:1], delimiter=delimiter), [])]
            ids, names = (
                [at for at, each in enumerate(headings) if kind.fullmatch(each)]
                for kind in (_ID_HEADING, _NAME_HEADING)
            )
            if ids and names:
                rows = (row + [""] * len(headings) for row in csv.reader(lines, delimiter=delimiter))
                return [f"{row[ids[0]].strip().removesuffix('.0')}\t{row[names[0]]}" for row in rows]
        except csv.Error:
            continue
    return lines


def _from_lines(lines: list[str]) -> list[str]:
    lines = [line.strip() for line in lines]
    written = {at: line for at, line in enumerate(lines, 1) if line.strip(",;") and not line.startswith("#")}
    numbered = {at: found for at, line in written.items() if (found := _numbered(line))}
    unnamed = sum(line.isdecimal() for line in written.values())
    if unnamed >= len(numbered) or not _are_ids(list(numbered.values()), len(written) - unnamed):
        if "" in lines:  # Skipping it would quietly shift every later label by one class.
            raise InvalidInput(f"has nothing on line {lines.index('') + 1}; name that class or remove the line")
        return lines
    names: dict[int, str] = {}
    first = min(numbered)  # Above it there may be a title or a header.
    for at, line in written.items():
        if found := numbered.get(at):
            if found.id in names:
                raise LineError(at, f"the id {found.id} is given twice; give each class its own")
            names[found.id] = found.name
        elif line.isdecimal():
            names.setdefault(int(line[:9]), GAP)
        elif at > first:
            raise LineError(at, "this line has no id, though the others start with one; add it, or remove the line")
    return _by_id(names)


def _numbered(line: str) -> _NumberedLine | None:
    if not (found := _NUMBERED.fullmatch(line)):
        return None
    name = found["name"].rstrip(",;\t ")
    if quoted := _QUOTED.fullmatch(name):
        name = quoted[2].strip()
    is_one_number = name[:1].isdigit() and line[found.start("name") - 1] in ",:"  # As in `0,5 l` or `16:9`.
    return _NumberedLine(int(found["id"]), name, has_mark=bool(found["mark"]) and not is_one_number)


def _are_ids(numbered: list[_NumberedLine], lines: int) -> bool:
    """Or else the numbers are part of the names, as in `50 km/h`, or `1 star` and `2 stars`."""
    if 2 * len(numbered) < lines:
        return False
    if all(each.has_mark for each in numbered):
        return True
    ids = {each.id for each in numbered}
    units = {each.name.lower().removesuffix("s") for each in numbered}
    if min(ids) > 1 or len(units) == 1 < lines:
        return False
    is_unbroken = len(numbered) == len(ids) == max(ids) - min(ids) + 1
    if len(numbered) < lines:
        return is_unbroken or len(units) > max(len(numbered) / 2, 3)
    return is_unbroken or len(units) > len(numbered) / 2


def _from_document(text: str, suffix: str) -> list[str] | None:
    """None if it is neither YAML nor JSON."""
    if suffix not in _STRUCTURED and not _DOCUMENT.search(text):
        return None
    try:
        document = _load(text)
    except (yaml.YAMLError, RecursionError) as error:
        line = error.problem_mark.line + 1 if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark else 1
        raise LineError(line, "this is not valid YAML or JSON; check its quotes, brackets and indentation") from None
    if isinstance(document, dict):
        document = next((document[key] for key in _KEYS if isinstance(document.get(key), list | dict)), document)
    if not (names := _names_in(document)):
        raise InvalidInput("has no labels; write a list of names, or a map from ids to names, alone or under `names`")
    return names


def _load(text: str) -> object:
    """Every value stays text, so that a class may be called `no` or `007`."""
    try:
        return json.loads(text, parse_int=str, parse_float=str)
    except ValueError:
        return yaml.load(text, yaml.BaseLoader)


def _names_in(document: object) -> list[str] | None:
    pairs: list[tuple[object, object]]
    if isinstance(document, dict):
        is_by_name = not all(map(_is_id, document))
        pairs = [(value, key) if is_by_name else (key, value) for key, value in document.items()]
    elif isinstance(document, list):
        pairs = [
            (each.get("id", str(at)), each.get("name")) if isinstance(each, dict) else (str(at), each)
            for at, each in enumerate(document)
        ]
    else:
        return None
    names: dict[int, str] = {}
    for key, value in pairs:
        name = value[-1] if isinstance(value, list) and value else value  # As in ["n01440764", "tench"].
        if not _is_id(key) or not isinstance(name, str):
            return None
        if (number := int(str(key))) in names:
            raise InvalidInput(f"gives the id {number} twice; give each class its own")
        names[number] = name.strip()
    return _by_id(names) if names else None


def _is_id(value: object) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"\d{1,9}", value))


def _by_id(names: dict[int, str]) -> list[str]:
    if max(names) > _MAX_ID:
        raise InvalidInput(f"has the id {max(names)}, and the most is {_MAX_ID:,}; number the classes from 0")
    if not any(names.values()):
        raise InvalidInput("has ids but no names; write a name after each")
    return [names.get(number, GAP) for number in range(max(names) + 1)]
