"""What `dualplane explain` says of one stream, and what the gateway asks its worker for that."""

from typing import ClassVar

from dualplane.schemas.api.status import Problem, StreamStatus
from dualplane.schemas.codec import Message, Value


class Stages(Value):
    """Where a frame's time went, as a mean over the last seconds."""

    frames: int
    link_ms: float
    """In the broker and on the network, beyond the quickest recent arrival."""
    queue_ms: float
    """At the worker, until a device was free."""
    decode_ms: float
    infer_ms: float
    """Of its whole batch."""
    rest_ms: float
    """Decoding the rest of its batch, the stages after its model, and making the result."""
    by_stage_ms: dict[str, float] = {}
    """The work on one frame in each of the stream's stages, in their order. A batch's time is shared out."""


class ExplainRequest(Message):
    """From a gateway to a worker, for what is wanted too seldom to go into every heartbeat."""

    kind: ClassVar[str] = "inquire"
    ticket: str
    gateway: str
    stream: str


class ExplainReply(Message):
    kind: ClassVar[str] = "inquired"
    ticket: str
    stages: Stages | None = None
    fault: str | None = None
    """The reason of the last frame that was bad or failed."""


class OtherWorker(Value):
    name: str
    why_not: str


class NotOk(Value):
    reason: str
    """A key of the stream's `reasons`."""
    frames: int
    """Since the present worker took the stream."""
    meaning: str


class Explanation(Value):
    stream: StreamStatus
    """With its latency and its last moves."""
    placement: str
    """Why it runs where it does, or nowhere."""
    elsewhere: list[OtherWorker]
    """Empty for a tenant's token."""
    stages: Stages | None
    """None if no frame came in the last 10 s, or its worker did not answer."""
    not_ok: list[NotOk]
    """The commonest first."""
    problems: list[Problem]
