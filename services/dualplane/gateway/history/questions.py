"""The query strings of the history's routes. Pure."""

import unicodedata
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, model_validator

from dualplane.schemas.api.history import MAX_EVENTS_A_PAGE
from dualplane.schemas.codec import Value
from dualplane.schemas.errors import InvalidInput, suggest

_EVENT_TYPES = ("enter", "leave", "dwell", "cross", "camera")


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("has a character that cannot be printed; type it again without that")
    return unicodedata.normalize("NFC", text.strip())


def _given(values: list[str]) -> list[str]:
    """A form sends its empty fields too."""
    return [value for value in values if value]


def _split(values: list[str]) -> list[str]:
    return _given([name.strip() for value in values for name in value.split(",")])


def _types(values: list[str]) -> list[str]:
    for value in values:
        if value.lower() not in _EVENT_TYPES:
            raise ValueError(f"there is no type {value!r}; {suggest(value, _EVENT_TYPES)}")
    return [value.lower() for value in values]


_Text = Annotated[str, Field(max_length=500), AfterValidator(_printable)]
_Labels = Annotated[list[_Text], Field(max_length=100), AfterValidator(_given)]
_Names = Annotated[_Labels, AfterValidator(_split)]


class Question(Value):
    """Which streams, and when."""

    stream: str | None = None
    """A name, or a pattern with `*`. By default, all that the token may see."""
    since: str | None = None
    """`03:10`, `yesterday`, `2026-05-04`, `2026-05-04 03:10`, an age such as `2h`, or Unix time. Without an offset it
    is in the site's time zone. By default, events start with the first that is kept, and the rest at midnight."""
    until: str | None = None
    """The same. A day is included, and a time is not. By default, now."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, given: Any) -> Any:
        """A misspelt filter would let everything through."""
        for name in given:
            if name not in cls.model_fields:
                raise InvalidInput(f"there is no parameter {name[:40]!r}; {suggest(name, cls.model_fields)}")
        return given


class FilteredQuestion(Question):
    """Each filter may be repeated."""

    zone: _Names = []
    line: _Names = []
    """With both zones and lines, either will do."""
    label: _Labels = []


class EventQuestion(FilteredQuestion):
    """The query string of `/v1/events`."""

    type: Annotated[_Names, AfterValidator(_types)] = []
    """`enter`, `leave`, `dwell`, `cross` or `camera`."""
    id: _Text | None = None
    muted: bool = False
    """Also those that a zone's cool-down held back."""
    order: Literal["newest", "oldest"] = "newest"
    limit: Annotated[int, Field(ge=1, le=MAX_EVENTS_A_PAGE)] = 100
    cursor: str | None = None
    """The `next` of the page before. Keep the other parameters as they were."""


class CountQuestion(FilteredQuestion):
    """The query string of `/v1/counts`."""

    by: Literal["hour", "day"] = "hour"
    total: bool = False
    """Add up the zones and lines of one name over all the streams."""
    offset: Annotated[int, Field(ge=0, le=10**9)] = 0
    """Leave out the first so many zones and lines, in the order of their streams and names."""
    limit: Annotated[int, Field(ge=1, le=10**9)] | None = None
    """At most so many zones and lines. By default, all."""


class OutcomeQuestion(Question):
    """The query string of `/v1/outcomes`."""

    by: Literal["total", "stream", "minute"] = "stream"
