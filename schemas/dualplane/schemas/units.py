"""Quantities as people type them."""

import re
from typing import Annotated

from pydantic import BeforeValidator, Field

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)\s*"
_UNIT_S = {"ms": 0.001, "s": 1.0, "sec": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}


def _seconds(value: object) -> object:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(_NUMBER + "([a-z]+)", value.strip().lower())
    if not match or match[2] not in _UNIT_S:
        raise ValueError(f"{value!r} is not a duration; write a number and a unit, such as 250ms or 2s")
    return float(match[1]) * _UNIT_S[match[2]]


def _fraction(value: object) -> object:
    if isinstance(value, str) and (match := re.fullmatch(_NUMBER + "%", value.strip())):
        return float(match[1]) / 100
    return value


Seconds = Annotated[float, Field(gt=0), BeforeValidator(_seconds, json_schema_input_type=float | str)]
"""`250ms`, `2s` or a number of seconds."""

Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_fraction, json_schema_input_type=float | str)]
"""`60%` or 0.6."""
