"""What all stored records have in common."""

from dualplane.schemas.codec import Message


class Record(Message):
    name: str


class DesiredRecord(Record):
    """Something that a user asked for. Gateways write these."""

    from_site: bool = False
    """Whether a site file declared it. Only then is it pruned, and only otherwise may a client change it."""
