"""Messages on the wire and in the store: one msgpack map, with `kind` and `v` beside the fields.

Readers ignore fields that they do not know, so adding an optional field keeps the version.
`v` rises only for a change that an older reader would misread, and that reader refuses it.
"""

from typing import ClassVar, TypeVar

import msgpack
from pydantic import BaseModel, ConfigDict, ValidationError

from dualplane.schemas.errors import InvalidInput, first_mistake


class Value(BaseModel):
    """An immutable part of a message."""

    model_config = ConfigDict(
        frozen=True,
        extra="ignore",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        hide_input_in_errors=True,
    )


class Message(Value):
    """A value that travels or is stored by itself."""

    kind: ClassVar[str]
    v: ClassVar[int] = 1

    @property
    def least_v(self) -> int:
        """The earliest version that reads this one rightly, and so the one that it is written as."""
        return self.v


class Malformed(InvalidInput):
    """Bytes that are none of the expected messages."""


M = TypeVar("M", bound=Message)


def encode(message: Message) -> bytes:
    packed: bytes = msgpack.packb({"kind": message.kind, "v": message.least_v, **message.model_dump()})
    return packed


def decode(data: bytes, *expected: type[M]) -> M:
    try:
        fields = msgpack.unpackb(data)
    except (ValueError, TypeError, OverflowError) as error:
        raise Malformed("the message is not msgpack") from error
    if not isinstance(fields, dict):
        raise Malformed("the message is not a map")
    for candidate in expected:
        if fields.get("kind") == candidate.kind:
            return _validate(candidate, fields)
    raise Malformed(f"the message's kind is not {' or '.join(candidate.kind for candidate in expected)}")


def _validate(model: type[M], fields: dict[str, object]) -> M:
    version = fields.get("v")
    if not isinstance(version, int) or not 1 <= version <= model.v:
        raise Malformed(f"this release reads {model.kind} up to version {model.v}; upgrade dualplane")
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise Malformed(f"bad {model.kind}: {first_mistake(error)}") from None
