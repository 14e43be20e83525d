"""What all stored records have in common."""

from typing import ClassVar

from pydantic import Field

from dualplane.schemas.codec import Message


class Record(Message):
    """A message that is stored under its kind and its name."""

    name: str


class DesiredRecord(Record):
    """Something that a user asked for. Gateways write these."""

    from_site: bool = False
    """Whether a site file declared it. Only then is it pruned, and only otherwise may a client change it."""


class RecordWithSecrets(Record):
    """A record whose secret fields are stored sealed, with stand-ins in their place."""

    v: ClassVar[int] = 2
    sealed: bytes | None = Field(None, repr=False)
    """None if it has no secrets, was stored by version 1, or has been opened."""

    @property
    def least_v(self) -> int:
        return 1 if self.sealed is None else 2
