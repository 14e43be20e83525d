"""What services say to each other on the management network. Any message may be lost, late or repeated."""

from typing import ClassVar, Literal

from dualplane.schemas.codec import Message, Value
from dualplane.schemas.records import ModelRecord
from dualplane.schemas.site import StreamSpec


class ModelReport(Value):
    identity: str
    state: Literal["loading", "ready", "failed"]
    service_s: float | None = None
    """Measured time for which one frame occupies one of the worker's slots."""
    reason: str | None = None


class StreamReport(Value):
    stream: str
    epoch: int
    state: Literal["starting", "running", "finished", "failed"]
    reason: str | None = None
    fps: float = 0.0
    bytes_per_s: float = 0.0
    held: int = 0
    """Frames taken from the broker and not yet acknowledged."""
    outcomes: dict[str, int] = {}
    """By status, since this worker took the stream."""


class DeviceReport(Value):
    id: str
    name: str
    slots: int
    """How many batches run at once."""


class Heartbeat(Message):
    kind: ClassVar[str] = "heartbeat"
    role: str
    name: str
    host: str
    pid: int
    metrics_url: str | None = None
    gone: bool = False
    """The last heartbeat of a service that stops in good order."""
    malformed: int = 0
    """Messages that this process could not read, and dropped."""
    problems: list[str] = []
    devices: list[DeviceReport] = []
    models: list[ModelReport] = []
    streams: list[StreamReport] = []


class Duty(Value):
    """All that a worker or an ingest service needs to run one stream with no further help."""

    stream: str
    epoch: int
    """Rises with every change to the stream, its model or its assignment."""
    spec: StreamSpec
    model: ModelRecord


class Orders(Message):
    """The difference between what a service reported and what it should hold."""

    kind: ClassVar[str] = "orders"
    start: list[Duty] = []
    stop: dict[str, int] = {}
    """Streams to let go, each with the epoch since which it has not been this service's."""
    warm: list[ModelRecord] = []
    """Models to load and measure."""


class StoreChanged(Message):
    """A hint to read the store now rather than at the next tick."""

    kind: ClassVar[str] = "store-changed"


MESSAGES: tuple[type[Message], ...] = (Heartbeat, Orders, StoreChanged)
