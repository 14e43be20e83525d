"""What became of the messages of an output."""

from typing import Literal

from pydantic import JsonValue

from dualplane.schemas.codec import Value


class OutputInfo(Value):
    """The state of an output. Its counts are of messages (events or whole results), and outlive a restart."""

    name: str
    state: Literal["ok", "failing", "deleted", "unknown"]
    """It is `unknown` while no outputs service that answers is sending it."""
    backlog: int
    """Batches of results that wait."""
    sent: int
    rejected: int
    kept: int
    """Those of the rejected that can still be sent again."""
    shed: int
    discarded: int
    gaps: int
    """How often it lost messages whose number cannot be known."""
    off_schedule: int = 0
    """Not sent, because they happened outside its schedule."""
    in_cooldown: int = 0
    """Not sent, because they came within its cool-down."""
    problems: list[str]


class OutputList(Value):
    """The outputs that the caller may see."""

    outputs: list[OutputInfo]


class RejectedMessage(Value):
    """A message that its receiver refused, kept so that it can be sent again."""

    id: str
    stream: str
    type: str
    rejected_at: float
    """Unix time."""
    reason: str
    body: JsonValue


class RejectedPage(Value):
    """One page of an output's rejected messages."""

    messages: list[RejectedMessage]
    next: int | None = None
    """To go on, ask again with this as `after`."""


class Resent(Value):
    """What came of sending rejected messages again."""

    sent: int
    rejected: int
    """These are still kept."""
    reason: str | None = None
    """Why the last of those was rejected."""
    next: int | None = None
    """To go on, ask again with this as `after`."""


class Discarded(Value):
    """How many messages were thrown away."""

    discarded: int
