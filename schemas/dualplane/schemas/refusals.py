"""Says in our own words why a value was refused: the character or the limit, and what to write instead.

Every way in words pydantic's findings here. Nothing of a value but one character is repeated, since it may be a secret.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any, get_args

from pydantic import BaseModel

Finding = Mapping[str, Any]
"""One entry of a `ValidationError`."""

_NUMBER = "not a number; write one such as 5 or 0.5"
# By the kind of finding. The first pattern that matches all of it counts.
_ADVICE = {
    "missing|missing_.*argument": "missing; add that key",
    "extra_forbidden|unexpected_.*|no_such_attribute": "an unknown key; check its spelling, or leave it out",
    "invalid_key": "a key that is not text; put it in quotes",
    "none_required": "takes no value; leave it out",
    "greater_than": "too small; use more than {gt}",
    "greater_than_equal": "too small; use {ge} or more",
    "less_than": "too large; use less than {lt}",
    "less_than_equal": "too large; use {le} or less",
    "multiple_of": "does not divide by {multiple_of}; use a number that does",
    "int_parsing_size": "has too many digits; use a smaller number",
    "int_.*": "not a whole number; write one such as 5",
    "finite_number|(float|decimal|fraction)_(type|parsing)": _NUMBER,
    "bool_.*": "neither true nor false; write one of the two",
    "literal_error|enum": "not one of the choices; use {expected}",
    "union_tag_invalid": "has an unknown {discriminator}; use one of {expected_tags}",
    "union_tag_not_found": "has no {discriminator}; add that key",
    "string_too_short": "too short; use {min_length} or more characters",
    "(string|url)_too_long": "too long; use at most {max_length} characters",
    "bytes_too_short": "too short; use {min_length} or more bytes",
    "bytes_too_long": "too long; use at most {max_length} bytes",
    "too_short": "has too few entries; give {min_length} or more",
    "too_long": "has too many entries; give at most {max_length}",
    "string_type": "not text; write it in quotes",
    "bytes_.*": "not bytes; give the data itself",
    "path_type": "not a path; write one such as ./folder",
    "url_.*": "not a URL; write one such as https://HOST/PATH",
    "(list|tuple|named_tuple|set|frozen_set|deque|iterable)_type": "not a list; write one such as [a, b]",
    "(.*dict|mapping|model|model_attributes|dataclass|arguments)_type": "not keys with values; write {{key: value}}",
    "datetime_(type|.*parsing|object_invalid)": "not a date and time; write one such as 2030-01-31T08:30:00Z",
    "date_(type|.*parsing|.*inexact)": "not a date; write one such as 2030-01-31",
    "time_delta_.*": "not a duration; write one such as 2s",
    "time_(type|parsing)": "not a time of day; write one such as 08:30",
    "timezone_aware": "has no time zone; add one such as Z or +02:00",
    "json_.*": "not valid JSON{place}; check its quotes, commas and brackets",
    "recursion_.*": "nested too deeply; write it more simply",
}
_OTHERWISE = "not a value that can be used here; see the reference for what can"
_OUR_OWN = ("value_error", "assertion_error")
_CLASS = re.compile(r"\[((?:[^]\\]|\\.)+)\](?:\{(\d+)\})?")
_RANGES = {"A-Za-z": "the letters A to Z", "A-Z": "A to Z", "a-z": "a to z", "a-f": "a to f", "0-9": "digits"}
# Pydantic puts the name of a union's branch among the keys.
_BRANCH = re.compile(r"\[key\]|[a-z-]+\[.*\]|constrained-\w+|str|int|float|bool|bytes|none|date|datetime", re.DOTALL)
_MOST_ECHO_CHARACTERS = 240


def likeliest(findings: Iterable[Finding]) -> Finding:
    """An unknown key is often why another is missing. A wrong type is often only of a union's other branch."""
    return min(findings, key=lambda each: (each["type"] != "extra_forbidden", each["type"].endswith("_type")))


def keys_of(location: Iterable[object]) -> tuple[str, ...]:
    """Those that the user wrote."""
    models = list(_subclasses(BaseModel))
    names, tags = {model.__name__ for model in models}, {tag for model in models for tag in _tags(model)}
    return tuple(
        key
        for before, key in pairwise(["", *map(str, location)])
        if key not in names and (before, key) not in tags and not _BRANCH.fullmatch(key)
    )


def advice_for(finding: Finding) -> str:
    """Reads "cause; fix"."""
    kind, context, given = finding["type"], finding.get("ctx", {}), finding.get("input")
    if isinstance(error := context.get("error"), UnicodeEncodeError):
        return unwritable(error)
    if kind in _OUR_OWN:
        return shorten(str(error))
    if kind in ("string_unicode", "string_not_ascii"):
        return _wrong_character(given, is_ascii=kind == "string_not_ascii")
    if kind == "string_pattern_mismatch":
        return pattern_advice(context["pattern"], str(given))
    if kind == "less_than_equal" and context["le"] == 1:
        return "too large; write a share such as 60% or 0.6"
    if kind.endswith("too_short") and context["min_length"] == 1:
        return "empty; give it a value"
    place = re.search(r" at line \d+ column \d+", str(error))
    facts = {key: f"{value:.16g}" if isinstance(value, float) else value for key, value in context.items()}
    advice = next((text for kinds, text in _ADVICE.items() if re.fullmatch(kinds, kind)), _OTHERWISE)
    return advice.format_map(facts | {"place": place[0] if place else ""})


def pattern_advice(pattern: str, text: str) -> str:
    """For a pattern with one class of characters, or with one for the first character and one for the rest."""
    if not (classes := _CLASS.findall(pattern)):
        return _OTHERWISE
    (first, _), (others, length) = classes[0], classes[-1]
    fix = f"use {length or 'only'} {'of ' if length else ''}{_spelt_out(others)}"
    if wrong := re.search(f"[^{others}]", text):
        return f"cannot have {named_character(wrong[0])}; {fix}"
    if text and not re.match(f"[{first}]", text):
        return f"cannot start with {named_character(text[0])}; start with {_spelt_out(first, 'or')}"
    return f"has {len(text)} characters; {fix}" if text else f"is empty; {fix}"


def named_character(character: str) -> str:
    """With its name too, unless anyone can tell what it is on any terminal."""
    if "\udc80" <= character <= "\udcff":  # How Python keeps a byte that it could not decode.
        return f"the byte 0x{ord(character) & 0xFF:02X}, which is not UTF-8"
    if character.isascii():
        return "a space" if character == " " else repr(character)
    name = f"U+{ord(character):04X} {unicodedata.name(character, '').lower()}".strip()
    return f"{character!r} ({name})" if character.isprintable() else name


def unwritable(error: UnicodeEncodeError) -> str:
    character = named_character(error.object[error.start])
    if error.encoding == "utf-8":
        return f"cannot have {character}; write it in UTF-8"
    return f"has {character}, which {error.encoding} lacks; change it, or set LC_ALL=C.UTF-8"


def shorten(text: str) -> str:
    """Short enough for one line. The end stays, since that is where a fix is."""
    half = _MOST_ECHO_CHARACTERS // 2
    return " ".join((text if len(text) <= 2 * half else f"{text[:half]}...{text[-half:]}").splitlines())


def _wrong_character(given: object, *, is_ascii: bool) -> str:
    text = given.decode(errors="surrogateescape") if isinstance(given, bytes) else str(given)
    wrong = re.search(r"[^\0-\x7f]" if is_ascii else "[\ud800-\udfff]", text)
    what = named_character(wrong[0]) if wrong else "this character"
    return f"cannot have {what}; write it in {'ASCII' if is_ascii else 'UTF-8'}"


def _spelt_out(characters: str, conjunction: str = "and") -> str:
    parts = re.findall(f"{'|'.join(_RANGES)}|[^\\\\]", characters)
    *others, last = (_RANGES.get(part, repr(part)) for part in parts)
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def _tags(model: type[BaseModel]) -> Iterator[tuple[str, str]]:
    """Each field that is a tagged union, with each of its tags."""
    for name, field in model.model_fields.items():
        for branch in get_args(field.annotation) if isinstance(field.discriminator, str) else ():
            yield from ((name, tag) for tag in get_args(branch.model_fields[field.discriminator].annotation))


def _subclasses(model: type[BaseModel]) -> Iterator[type[BaseModel]]:
    for subclass in model.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
