"""Error messages for a site file or a camera list: one line, with the fix and without secrets."""

import re
from typing import Any

from pydantic import BaseModel, ValidationError

from dualplane.schemas.errors import InvalidInput, KeyPath, Model, suggest
from dualplane.schemas.refusals import Finding, advice_for, likeliest, shorten
from dualplane.schemas.site.field_types import FieldType

_SECRET_KEYS = ("password", "secret")
# By their spelling alone, these would lead to min_fps and max_side.
_OTHER_WORDS = {"min_size": "min_area", "max_size": "max_area", "min_score": "thresholds"}
_OTHER_WORDS |= {"retention": "history", "tz": "timezone"}
_PLACES = {
    "timezone": "the site has one, at the top of the file",
    **dict.fromkeys(("schedule", "cooldown"), "only a zone or an output has one"),
    **dict.fromkeys(("history", "retention"), "set `history` for a tenant, under tenants"),
}
# In `{schedule: sat, sun}`, the end of the schedule is a key.
_SCHEDULE_TAIL = re.compile(r"\d|mon|tue|wed|thu|fri|sat|sun|week", re.IGNORECASE)
# Without its space, `password: x` becomes part of another key or value.
_GLUED_SECRET = re.compile(r"((?:password|secret) ?[:=])\S[^;]*", re.IGNORECASE)
# Any part of a URL may be a token. Advice spells its examples with capitals, and those stay.
_URL = re.compile(r"(://)(?![\s,;]|HOST|USER|$).*?(?=; [^;]*$|$)")


def validate(model: type[Model], fields: object) -> Model:
    """Refuses unknown keys too. The models ignore those, which suits the wire but not people."""
    try:
        return model.model_validate(fields, extra="forbid")
    except ValidationError as error:
        raise _explain(likeliest(error.errors()), model, fields) from None


def _explain(detail: Finding, model: type[BaseModel], value: Any) -> InvalidInput:
    path: KeyPath = ()
    field, parent, siblings = FieldType(model), FieldType(), value
    for key in detail["loc"]:  # Those that the data lacks are the names of a union's branches.
        if (isinstance(value, dict) and key in value) or (isinstance(value, list) and isinstance(key, int)):
            path, parent, siblings = (*path, str(key)), field, value
            field, value = field.under(key) or FieldType(), value[key]
    if detail["type"] == "extra_forbidden":
        return _unknown_key(path, siblings, parent)
    if detail["type"] == "literal_error":
        text = shorten(str(value))
        return InvalidInput(f"{subject(path)} cannot be {text!r}; {suggest(text, field.choices)}", path)
    if detail["type"].startswith("bool_") and field.fields:
        return InvalidInput(f"{subject(path)}: {advice_for(detail)}, or the keys {', '.join(field.fields)}", path)
    if detail["type"] == "missing":
        path += (str(detail["loc"][-1]),)
    return InvalidInput(f"{subject(path)}: {advice_for(detail)}" if path else advice_for(detail), path)


def _unknown_key(path: KeyPath, siblings: dict[str, object], parent: FieldType) -> InvalidInput:
    if is_secret(path[:-1]):
        return InvalidInput("a secret is text, or has the one key env", path[:-1])
    key, keys = path[-1], ["", *siblings]
    previous = keys[keys.index(key, 1) - 1]
    # In `{password: a,b}`, the end of the password is a key.
    is_tail = previous in _SECRET_KEYS or (previous in ("url", "source") and "://" in str(siblings[previous]))
    shown = f"after the {previous}" if is_tail and previous in parent.fields else repr(shorten(key))
    meant = _OTHER_WORDS[key] if _OTHER_WORDS.get(key) in parent.fields else shorten(key)
    if previous == "schedule" and previous in parent.fields and _SCHEDULE_TAIL.match(key):
        return InvalidInput(f"unknown key {shown}; put a schedule that has commas in quotes", path)
    place = None if meant in parent.fields else _PLACES.get(key)
    return InvalidInput(f"unknown key {shown}; {place or suggest(meant, parent.fields)}", path)


def without_secrets(error: InvalidInput) -> str:
    if is_secret(error.path):
        key = next(key for key in _SECRET_KEYS if key in error.path)
        return f"this {key} is not valid; write it in quotes, or as {{env: NAME}}"
    return _URL.sub(r"\1...", _GLUED_SECRET.sub(r"\1...", str(error)))


def subject(path: KeyPath) -> str:
    return shorten(".".join(path)) or "the file"


def is_secret(path: KeyPath) -> bool:
    return any(key in path for key in _SECRET_KEYS)
