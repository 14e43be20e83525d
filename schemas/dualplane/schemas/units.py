"""Quantities as people type them."""

import re
from collections.abc import Mapping
from typing import Annotated

from pydantic import BeforeValidator, Field

DAY_S = 86_400.0

_NUMBER = r"(\d{1,30}(?:\.\d*)?|\.\d+)\s*"
_UNIT_S = {
    "ms": 0.001,
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), DAY_S),
    **dict.fromkeys(("w", "week", "weeks"), 7 * DAY_S),
}
# The longest of each, so that nothing goes earlier than was asked.
_AGE_UNIT_S = {
    **_UNIT_S,
    **dict.fromkeys(("mo", "month", "months"), 31 * DAY_S),
    **dict.fromkeys(("y", "yr", "yrs", "year", "years"), 366 * DAY_S),
}
_PREFIXES = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def read_duration(value: object, examples: str, units: Mapping[str, float] = _UNIT_S) -> object:
    """Text becomes seconds. Anything else is left for pydantic to check."""
    if not isinstance(value, str):
        return value
    match = re.fullmatch(_NUMBER + "([a-z]+)", value.strip().lower())
    if not match or match[2] not in units:
        raise ValueError(f"{value!r} is not a duration; write a number and a unit, such as {examples}")
    return float(match[1]) * units[match[2]]


def _seconds(value: object) -> object:
    return read_duration(value, "250ms or 2s")


def _age(value: object) -> object:
    seconds = read_duration(value, "30d, 6 months or 5y", _AGE_UNIT_S)
    if isinstance(seconds, int | float) and not 3600 <= seconds <= 100 * _AGE_UNIT_S["y"]:
        raise ValueError("the history keeps things for 1h to 100y; write a time such as 30d or 6 months")
    return seconds


def _fraction(value: object) -> object:
    if isinstance(value, str) and (match := re.fullmatch(_NUMBER + "%", value.strip())):
        return float(match[1]) / 100
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError(f"{value!r} is not a share; write one such as 60% or 0.6") from None


def _bytes(value: object) -> object:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(_NUMBER + "((?:[kmgt]i?)?)b?", value.strip().lower())
    if not match or value.strip().replace(".", "").isdigit():
        raise ValueError(f"{value!r} is not a size; write a number and a unit, such as 500MiB or 2GB")
    return round(float(match[1]) * _PREFIXES[match[2]])


def _bytes_per_second(value: object) -> object:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(
        _NUMBER + r"((?:[kmgt]i?)?)(bits?|bytes?|b)\s*(?:/\s*s(?:ec)?|ps)", value.strip(), re.IGNORECASE
    )
    if not match:
        raise ValueError(f"{value!r} is not a bandwidth; write a number and a unit, such as 100Mbit/s or 12MB/s")
    in_bytes = match[3] == "B" or match[3].lower().startswith("byte")
    return float(match[1]) * _PREFIXES[match[2].lower()] / (1 if in_bytes else 8)


Seconds = Annotated[float, Field(gt=0), BeforeValidator(_seconds, json_schema_input_type=float | str)]
"""`250ms`, `2s` or a number of seconds."""

Age = Annotated[float, BeforeValidator(_age, json_schema_input_type=float | str)]
"""For how long something is kept, such as `30d` or `6 months`."""

Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_fraction, json_schema_input_type=float | str)]
"""`60%` or 0.6."""

Bytes = Annotated[int, Field(gt=0, lt=2**53), BeforeValidator(_bytes, json_schema_input_type=int | str)]
"""`500MiB`, `2GB` or, in JSON, a number of bytes."""

BytesPerSecond = Annotated[float, Field(gt=0), BeforeValidator(_bytes_per_second, json_schema_input_type=float | str)]
"""`100Mbit/s`, `12MB/s` or, in JSON, a number of bytes a second."""
