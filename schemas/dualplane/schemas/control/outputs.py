"""What a gateway asks of an outputs service, and the replies."""

from typing import ClassVar, Literal

from dualplane.schemas.codec import Message
from dualplane.schemas.limits import KIB

PART_BYTES = 256 * KIB
"""Anything larger travels in parts, since NATS takes 1 MB by default."""

OutputAction = Literal["list", "rejected", "resend", "discard", "retire"]


class OutputRequest(Message):
    """From a gateway to an outputs service. `retire` has it count what a deleted output left unsent."""

    kind: ClassVar[str] = "output-request"
    request_id: str
    gateway: str
    action: OutputAction
    output: str = ""
    after: int = 0
    """The number of the rejected message after which to go on."""
    only_id: str | None = None


class OutputReply(Message):
    """One part of a reply. Their `data` together are JSON, or the text of an error."""

    kind: ClassVar[str] = "output-reply"
    request_id: str
    outcome: Literal["ok", "not_found", "unavailable"]
    parts: int
    data: bytes
