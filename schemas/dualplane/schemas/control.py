"""What services say to each other on the management network. Any message may be lost, late or repeated."""

from typing import ClassVar, Literal

from pydantic import PositiveFloat

from dualplane.schemas.codec import Message, Value
from dualplane.schemas.job_control import JobOrders, JobReport
from dualplane.schemas.profiles import Cost, Sample
from dualplane.schemas.records import ModelRecord, Move
from dualplane.schemas.site import StreamSpec
from dualplane.schemas.usage import Used as Used

StreamState = Literal["starting", "standby", "running", "finished", "failed"]
"""`standby` is warm, and waiting for another worker's lease."""
CapacitySource = Literal["set", "nic", "learned"]

COMPUTE, BANDWIDTH, GPU_MEMORY = "compute", "bandwidth", "GPU memory"
"""The resources that tenants share."""
BACKLOG_FRAMES = 8
"""A lossless stream whose worker holds this many would take more if it could."""
RECENT_S = 10.0
"""What a worker says of a stream's latency and losses covers this long."""


class Usage(Value):
    """How a model has run on one device of late."""

    service_s: float
    """For how long one frame occupies one of the device's slots."""
    batch: float = 1.0
    """The mean size of the batches that this was measured on."""
    frames: int = 0
    """Since it was loaded. With none, `service_s` is from the warm-up."""
    memory_bytes: int | None = None
    """GPU: what loading and warming it took."""


class ModelReport(Value):
    identity: str
    state: Literal["loading", "ready", "failed"]
    service_s: float | None = None
    """Measured time for which one frame occupies one of the worker's slots, over all its devices."""
    reason: str | None = None
    devices: dict[str, Usage] = {}
    """By device id."""
    lacks_memory: bool = False
    """It is not loaded, because a GPU is full."""
    profiled: bool = False
    """Whether the worker has been told its costs."""


class Losses(Value):
    """Of one stream, in the last seconds."""

    frames: int
    """All that got an outcome."""
    lost: dict[str, int]
    """Those that were shed, bad or failed, by their short reason."""
    overdue: float = 0.0
    """The share that ran, but ended after the deadline."""
    fault: str | None = None
    """The result's reason, for the last that was bad or failed."""


class StreamReport(Value):
    stream: str
    epoch: int
    state: StreamState
    reason: str | None = None
    fps: float = 0.0
    bytes_per_s: float = 0.0
    """Both as the producer offers them, with what is shed or withheld."""
    allowed_fps: float | None = None
    """Worker: what the stream is held to, while it cannot be given all."""
    at_limit: bool = False
    """Worker: the cause is its tenant's ceiling or bandwidth, and not a lack of room."""
    extra_s: float = 0.0
    """Worker: the time that the second stage adds to each frame."""
    decode_cores: float | None = None
    """Ingest: the processor time that reading the source takes, in seconds a second."""
    camera: str | None = None
    """Ingest: the camera's state."""
    held: int = 0
    """Frames taken from the broker and not yet acknowledged."""
    outcomes: dict[str, int] = {}
    """By status, since this worker took the stream."""
    reasons: dict[str, int] | None = None
    """Worker: those that were not ok, by their short reason."""
    latency_ms: tuple[float, float] | None = None
    """Worker: the median and the 99th percentile. A pair costs each listener less to read than a model."""
    losses: Losses | None = None
    """Worker: only while there are any."""


class DeviceHealth(Value):
    """A GPU may tell any of these, or none."""

    memory_bytes: int | None = None
    memory_used_bytes: int | None = None
    temperature_c: float | None = None
    power_w: float | None = None
    throttled: bool | None = None


class DeviceReport(Value):
    id: str
    name: str
    """Devices of one name are taken to be equally fast, and share their profiles."""
    slots: int
    """How many batches run at once."""
    health: DeviceHealth = DeviceHealth()
    fault: str | None = None
    """Why it is no longer used."""


class LaneReport(Value):
    broker: str
    address: str
    interface: str | None = None
    connections: int = 1
    up: bool = True
    reason: str | None = None
    """Why it is down."""
    capacity_bytes_per_s: float | None = None
    capacity_from: CapacitySource | None = None
    received_bytes_per_s: float = 0.0
    sent_bytes_per_s: float = 0.0
    round_trip_s: float | None = None
    delay_s: float = 0.0
    """How long a message now queues behind frames."""


class Heartbeat(Message):
    kind: ClassVar[str] = "heartbeat"
    role: str
    name: str
    host: str
    pid: int
    metrics_url: str | None = None
    leaving: bool = False
    """It was asked to stop, and wants its streams taken."""
    gone: bool = False
    """The last heartbeat of a service that stops in good order."""
    malformed: int = 0
    """Messages that this process could not read, and dropped."""
    problems: list[str] = []
    cores: int = 1
    """Ingest: how many it may use."""
    chores: float = 0.0
    """Worker: the share of its processor time that its event loop takes."""
    lanes: list[LaneReport] = []
    link_down: bool = False
    """It can reach no broker."""
    devices: list[DeviceReport] = []
    models: list[ModelReport] = []
    streams: list[StreamReport] = []
    jobs: list[JobReport] = []
    memory_bytes: int = 0
    """Runner: what its jobs may use together. Its cores and GPUs are its `devices`."""
    used: dict[str, Used] = {}
    """Worker or runner: by tenant, since it started."""
    started_at: float = 0.0
    """Worker: in Unix time."""


class Duty(Value):
    """All that a worker or an ingest service needs to run one stream with no further help."""

    stream: str
    epoch: int
    """Rises with every change to the stream, its model or its assignment."""
    spec: StreamSpec
    model: ModelRecord
    second_model: ModelRecord | None = None
    moving_to: str | None = None


class Orders(Message):
    """The difference between what a service reported and what it should hold."""

    kind: ClassVar[str] = "orders"
    start: list[Duty] = []
    stop: dict[str, int] = {}
    """Streams to let go, each with the epoch since which it has not been this service's."""
    warm: list[ModelRecord] = []
    """Models to load and measure."""
    costs: dict[str, dict[str, Cost]] = {}
    """What the profiles expect, by model identity and device id."""


class Terms(Value):
    """One tenant's claim on one worker, by resource: compute as a share of its devices, bandwidth in bytes a second."""

    guaranteed: dict[str, float] = {}
    reserved: dict[str, float] = {}
    """Beyond that, what comes before anything that was not declared."""
    weight: PositiveFloat = 1.0
    ceiling: dict[str, float] = {}


class Sharing(Message):
    """From the scheduler to a worker, which keeps to it until the next."""

    kind: ClassVar[str] = "sharing"
    terms: dict[str, Terms] = {}
    """By tenant."""


class Measure(Message):
    """To a worker, which takes one at a time and ignores any that come meanwhile."""

    kind: ClassVar[str] = "measure"
    model: ModelRecord
    device: str
    """Its id."""
    asker: str
    asker_role: Literal["predictor", "gateway"] = "predictor"


class Measured(Message):
    kind: ClassVar[str] = "measured"
    identity: str
    device_name: str
    samples: list[Sample] = []
    """The first is of the model as it is configured."""
    failure: str | None = None


class StoreChanged(Message):
    """A hint to read the store now rather than at the next tick."""

    kind: ClassVar[str] = "store-changed"


class HandoverStep(Message):
    """A step of a handover. It counts only while the stream is still at `epoch`."""

    stream: str
    epoch: int


class ProposeMove(HandoverStep):
    """From the migrator to the scheduler."""

    kind: ClassVar[str] = "propose-move"
    move: Move


class AbortMove(HandoverStep):
    """From the migrator to the scheduler."""

    kind: ClassVar[str] = "abort-move"


class Release(HandoverStep):
    """From the migrator to the source: finish what has started, leave the baton, and let go."""

    kind: ClassVar[str] = "release"


class Released(HandoverStep):
    """From the source to the target, which would otherwise find out at its next try."""

    kind: ClassVar[str] = "released"


MESSAGES: tuple[type[Message], ...] = (
    Heartbeat,
    Orders,
    JobOrders,
    Sharing,
    Measure,
    Measured,
    StoreChanged,
    ProposeMove,
    AbortMove,
    Release,
    Released,
)
