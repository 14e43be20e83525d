"""Words a mistake in a file that a person wrote: one line, with the fix and without secrets."""

import re
from collections import abc
from typing import Any

from pydantic import ValidationError

from dualplane.schemas.errors import InvalidInput, KeyPath

_MAX_ECHO_CHARACTERS = 240
_SECRET_KEYS = ("password", "secret")
# Without its space, `password: x` becomes part of another key or value.
_GLUED_SECRET = re.compile(r"((?:password|secret) ?[:=])\S[^;]*", re.IGNORECASE)
# Any part of a URL may be a token. Advice spells its examples with capitals, and those stay.
_URL = re.compile(r"(://)(?![\s,;]|HOST|USER|$).*?(?=; [^;]*$|$)")
# By the type of pydantic's error.
_VALUE_ADVICE = {
    "float_parsing": "not a number; write one such as 5 or 0.5",
    "finite_number": "not a number; write one such as 5 or 0.5",
    "int_parsing": "not a whole number; write one such as 5",
    "bool_parsing": "neither true nor false; write one of the two",
    "greater_than": "too small; use more than {gt:.16g}",
    "greater_than_equal": "too small; use {ge:.16g} or more",
    "less_than": "too large; use less than {lt:.16g}",
    "less_than_equal": "too large; use {le:.16g} or less",
    "missing": "missing; add that key",
}


def without_secrets(error: InvalidInput) -> str:
    if is_secret(error.path):
        key = next(key for key in _SECRET_KEYS if key in error.path)
        return f"this {key} is not valid; write it in quotes, or as {{env: NAME}}"
    return _URL.sub(r"\1...", _GLUED_SECRET.sub(r"\1...", str(error)))


def explain(error: ValidationError, written: abc.Container[KeyPath]) -> InvalidInput:
    """The first mistake, at the deepest of the `written` keys that it is about."""
    detail = error.errors(include_input=False)[0]
    path: KeyPath = ()
    for key in map(str, detail["loc"]):  # These include the names of a union's branches.
        path += (key,) if (*path, key) in written else ()
    if detail["type"] == "missing":
        path += (str(detail["loc"][-1]),)
    return InvalidInput(f"{subject(path)}: {advice_for(detail)}" if path else advice_for(detail), path)


def advice_for(detail: abc.Mapping[str, Any]) -> str:
    if detail["type"] == "less_than_equal" and detail["ctx"]["le"] == 1:
        return "too large; write a share such as 60% or 0.6"
    if detail["type"] in _VALUE_ADVICE:
        return _VALUE_ADVICE[detail["type"]].format_map(detail.get("ctx", {}))
    return echo(detail["msg"].removeprefix("Value error, "))


def subject(path: KeyPath) -> str:
    return echo(".".join(path)) or "the file"


def is_secret(path: KeyPath) -> bool:
    return any(key in path for key in _SECRET_KEYS)


def echo(text: str) -> str:
    """Short enough for one line. The end stays, since that is where a fix is."""
    half = _MAX_ECHO_CHARACTERS // 2
    return " ".join((text if len(text) <= 2 * half else f"{text[:half]}...{text[-half:]}").splitlines())
