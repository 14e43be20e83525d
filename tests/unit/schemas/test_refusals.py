import re
from datetime import date
from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import Field
from pydantic_core import PydanticKnownError
from pydantic_core._pydantic_core import list_all_errors

from dualplane.schemas.api.jobs import JobRequest
from dualplane.schemas.codec import Value
from dualplane.schemas.errors import InvalidInput, validated
from dualplane.schemas.names import PlainName, ScopedName
from dualplane.schemas.refusals import advice_for
from dualplane.schemas.site.error_messages import validate
from dualplane.schemas.site.field_types import FieldType
from dualplane.schemas.site.site_file import parse_site
from dualplane.schemas.site.spec import Site
from dualplane.schemas.units import Seconds

THEIR_WORDING = re.compile(r"Input|should|Value error|Field required|permitted|valid (int|num|str|bool|list|dict)|\^")


@pytest.mark.parametrize("kind", list_all_errors(), ids=lambda kind: kind["type"])
def test_no_kind_of_finding_is_told_in_pydantics_words(kind):
    context = kind["example_context"] or {}
    if kind["type"] in ("value_error", "assertion_error"):
        context = {"error": ValueError("our cause; our fix")}
    theirs = PydanticKnownError(kind["type"], context or None).message()
    ours = advice_for({"type": kind["type"], "ctx": context, "msg": theirs, "input": "secret"})
    assert "; " in ours
    assert not THEIR_WORDING.search(ours)
    assert theirs not in ours
    assert "secret" not in ours
    limits = [value for key, value in context.items() if re.fullmatch("[gl][te]|m(in|ax)_length|multiple_of", key)]
    assert all(f"{limit:g}" in ours for limit in limits)


class Inner(Value):
    wait: Seconds = 1


class Form(Value):
    count: int = 0
    tag: Annotated[str, Field(max_length=4)] = ""
    variable: Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")] = "A"
    digest: Annotated[str, Field(pattern=r"^[0-9a-f]{4}$")] = "0000"
    corners: Annotated[list[int], Field(min_length=3)] = [0, 0, 0]
    either: bool | Inner = False
    side: Annotated[int, Field(ge=16)] | Literal["auto"] = 16
    named: dict[PlainName, int] = {}
    stream: ScopedName = "a/b"
    day: date | None = None
    folder: Path | None = None


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"count": 1.5}, "count: not a whole number"),
        ({"tag": "abcde"}, "tag: too long; use at most 4 characters"),
        ({"tag": 7}, "tag: not text"),
        ({"tag": "a\udce9"}, "tag: cannot have the byte 0xE9, which is not UTF-8"),
        ({"variable": "A B"}, "variable: cannot have a space; use only the letters A to Z, digits and '_'"),
        ({"variable": "1A"}, "variable: cannot start with '1'; start with the letters A to Z or '_'"),
        ({"digest": "abc"}, "digest: has 3 characters; use 4 of digits and a to f"),
        ({"corners": [1]}, "corners: has too few entries; give 3 or more"),
        ({"corners": 1}, "corners: not a list"),
        ({"either": {"wait": 0}}, "either.wait: too small; use more than 0"),
        ({"side": 3}, "side: too small; use 16 or more"),
        (
            {"named": {"café": 1}},
            "named.café: the name 'café' cannot have 'é' (U+00E9 latin small letter e with acute)",
        ),
        ({"named": {"a" * 64: 1}}, "has 64 characters; use at most 63"),
        ({"stream": "a/b\u200b"}, "cannot have U+200B zero width space"),
        ({"stream": "a/" + "車" * 90}, "takes 270 bytes"),
        ({"stream": "a/b/c"}, "has more than one '/'"),
        ({"day": "soon"}, "day: not a date"),
        ({"folder": 5}, "folder: not a path"),
    ],
)
@pytest.mark.parametrize("check", [lambda fields: validated(Form, **fields), lambda fields: validate(Form, fields)])
def test_a_refusal_names_the_key_and_the_character_or_the_limit(check, fields, said):
    with pytest.raises(InvalidInput) as refusal:
        check(fields)
    assert said in str(refusal.value)


def test_the_type_of_a_job_is_no_key():
    with pytest.raises(InvalidInput, match=r"^work\.start: 'soon' is not a date"):
        validated(JobRequest, work={"type": "video", "file": "0" * 32, "model": "m", "start": "soon"})


def keys_under(wanted, depth=0):
    """Each key of a site file, as the keys that lead to it."""
    for key in [*wanted.fields, *(["a"] if wanted.key_type else [])] if depth < 5 else ():
        yield [key]
        yield from ([key, *rest] for rest in keys_under(wanted.under(key), depth + 1))


@pytest.mark.parametrize("value", ["é é", "-1e30", "[[]]"])
def test_every_key_of_a_site_file_refuses_in_our_words(value):
    refusals = []
    for keys in keys_under(FieldType(Site)):
        text = value
        for depth, key in reversed(list(enumerate(keys))):
            needed = {"streams": "model", "models": "source", "outputs": "url"}.get(keys[0]) if depth == 2 else None
            text = f"{{{key}: {text}{f', {needed}: m' if needed not in (None, key) else ''}}}"
        try:
            parse_site(text.encode(), "site.yaml")
        except InvalidInput as refusal:
            refusals.append(str(refusal))
    assert len(refusals) > 50
    assert [each for each in refusals if THEIR_WORDING.search(each) or "see the reference" in each] == []
