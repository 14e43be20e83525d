"""What each service reports of itself, its machine and its streams, up to four times a second."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from dualplane.schemas.api.usage import ResourceUsage
from dualplane.schemas.codec import Message, Value
from dualplane.schemas.control.jobs import JobReport
from dualplane.schemas.limits import MIB
from dualplane.schemas.site.models import Runtime

AlarmKind = Literal["unreachable", "unwritable", "disk", "memory", "node", "api"]
StreamState = Literal["starting", "standby", "running", "finished", "failed"]
"""`standby` is warm, and waiting for another worker's lease."""
CapacitySource = Literal["set", "nic", "learned"]

BACKLOG_FRAMES = 8
"""A lossless stream whose worker holds this many would take more if it could."""
RECENT_S = 10.0
"""What a worker says of a stream's latency and losses covers this long."""
NATS = "NATS"
RABBITMQ = "RabbitMQ"


class DiskReport(Value):
    """One reading of the file system that a folder is on."""

    id: str
    """The same for all folders on one file system, also from different containers."""
    user: str
    """The broker or the kind of service that keeps files there."""
    path: str
    """The folder, or the name of RabbitMQ's node."""
    free_bytes: int
    total_bytes: int | None = None
    """RabbitMQ tells only what is free."""
    reserve_bytes: int = 0
    """With less free, RabbitMQ takes no frames."""


def min_free_bytes(total_bytes: int) -> int:
    """A disk with less free counts as full. It is also the reserve of the RabbitMQ that `dualplane up` runs."""
    return min(total_bytes * 8 // 100, 256 * MIB)


class Alarm(Value):
    """What is wrong with one RabbitMQ."""

    kind: AlarmKind
    broker: str
    line: str
    """The cause and the fix."""

    @property
    def stops_frames(self) -> bool:
        return self.kind not in ("node", "api")


class Bond(Value):
    """Several network interfaces that are bonded into one."""

    mode: str
    hash_policy: str
    members: tuple[str, ...]


class Nic(Value):
    """A network interface."""

    name: str
    mbps: float | None = None
    bond: Bond | None = None
    rides_on: tuple[str, ...] = ()
    """The interfaces at the bottom of a VLAN, a bridge or a bond."""
    is_loopback: bool = False
    is_virtual: bool = False
    """It leads to no hardware that can be seen from here, as in a container."""


class SpoolReport(Value):
    """What waits on disk for one lossless camera."""

    frames: int
    size_bytes: int
    max_bytes: int
    trouble: str | None = None
    """Why it takes no more."""


class ModelTiming(Value):
    """How a model has run on one device of late."""

    service_s: float
    """For how long one frame occupies one of the device's slots."""
    batch: float = 1.0
    """The mean size of the batches that this was measured on."""
    frames: int = 0
    """Since it was loaded. With none, `service_s` is from the warm-up."""
    memory_bytes: int | None = None
    """GPU: what loading and warming it took."""
    gpu_s: float | None = None
    """GPU: the part of `service_s` that is the GPU's own time, which its slots cannot spend twice."""
    runtime: Runtime | None = None
    """CPU: what runs it now."""
    runtime_fault: str | None = None
    """Why that is not the one that its profile chose."""


class ModelReport(Value):
    """The state of one model on a worker."""

    identity: str
    state: Literal["loading", "ready", "failed"]
    service_s: float | None = None
    """Measured time for which one frame occupies one of the worker's slots, over all its devices."""
    reason: str | None = None
    devices: dict[str, ModelTiming] = {}
    """By device id."""
    lacks_memory: bool = False
    """It is not loaded, because a GPU is full."""
    profiled: bool = False
    """Whether the worker has been told its costs."""


class RecentLosses(Value):
    """The frames that one stream lost in the last seconds."""

    frames: int
    """All that got an outcome."""
    lost: dict[str, int]
    """Those that were shed, bad or failed, by their short reason."""
    overdue: float = 0.0
    """The share of `frames` that ran, but ended after the deadline."""
    fault: str | None = None
    """The result's reason, for the last that was bad or failed."""


def _is_none(value: object) -> bool:
    return value is None


class StreamReport(Value):
    """The state of one stream on a worker or an ingest service."""

    stream: str
    epoch: int
    state: StreamState
    reason: str | None = None
    fps: float = 0.0
    bytes_per_s: float = 0.0
    """Both as the producer offers them, with what is shed or withheld."""
    frame_bytes: int = 0
    """Worker: the size of its recent images, however long ago they came."""
    batch_bytes: int = 0
    """Worker: the most bytes of images that one message of several frames has had."""
    allowed_fps: float | None = None
    """Worker: what the stream is held to, while it cannot be given all."""
    at_limit: bool = False
    """Worker: the cause is its tenant's ceiling or bandwidth, and not a lack of room."""
    stage_s: dict[str, float] = {}
    """Worker: by stage, for how much longer a frame keeps a slot than its model's own time says."""
    gpu_s: float | None = None
    """Worker: the part of those stages' time that is a GPU's own, once one has run them."""
    tile_runs: float | None = Field(None, exclude_if=_is_none)
    """Worker: what a frame's tiles take, in runs of its model, once a frame has shown it."""
    frame_size: tuple[int, int] | None = Field(None, exclude_if=_is_none)
    """Worker: the source's own width and height, from which its tiles are counted."""
    decode_cores: float | None = None
    """Ingest: the processor time that reading the source takes, in seconds a second."""
    camera: str | None = None
    """Ingest: the camera's state."""
    decoded_on: str | None = None
    """Ingest: what decodes the camera: `cpu`, `cuda` or `qsv`."""
    spool: SpoolReport | None = None
    """Ingest: for a lossless camera."""
    held: int = 0
    """Worker: frames taken from the broker and not yet acknowledged. Ingest: 1 while the broker has one to confirm."""
    quiet_s: float | None = None
    """Worker: since it last published an outcome, if it ever has."""
    outcomes: dict[str, int] = {}
    """By status, since this worker took the stream."""
    reasons: dict[str, int] | None = None
    """Worker: those that were not ok, by their short reason."""
    latency_ms: tuple[float, float] | None = None
    """Worker: the median and the 99th percentile. A pair costs each listener less to read than a model."""
    losses: RecentLosses | None = None
    """Worker: only while there are any."""

    @property
    def extra_s(self) -> float:
        return sum(self.stage_s.values())


class DeviceHealth(Value):
    """A GPU's memory, heat and power. It may report any of these, or none."""

    memory_bytes: int | None = None
    memory_used_bytes: int | None = None
    temperature_c: float | None = None
    power_w: float | None = None
    throttled: bool | None = None


class DeviceReport(Value):
    """A worker's or a runner's CPU or GPU."""

    id: str
    name: str
    """Devices of one name are taken to be equally fast, and share their profiles."""
    slots: int
    """How many batches run at once."""
    health: DeviceHealth = DeviceHealth()
    fault: str | None = None
    """Why it is no longer used."""
    runtimes: tuple[Runtime, ...] = ()
    """A worker's CPU: those that are installed."""


class LaneReport(Value):
    """One network link from a service to RabbitMQ."""

    broker: str
    address: str
    interface: str | None = None
    connections: int = 1
    up: bool = True
    reason: str | None = None
    """Why it is down."""
    capacity_bytes_per_s: float | None = None
    capacity_from: CapacitySource | None = None
    stated_bytes_per_s: float | None = None
    """Its `mbps`, or its interface's speed. None for a virtual interface, which claims any speed."""
    received_bytes_per_s: float = 0.0
    sent_bytes_per_s: float = 0.0
    round_trip_s: float | None = None
    delay_s: float = 0.0
    """How long a message now queues behind frames, beyond the round trip of the idle lane."""


class Heartbeat(Message):
    """Says that a service is alive, and what it holds."""

    kind: ClassVar[str] = "heartbeat"
    role: str
    name: str
    host: str
    pid: int
    period_s: Annotated[float, Field(gt=0, le=10)] = 0.25
    """The next one comes within this time."""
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
    slowdown: float = 1.0
    """Worker: how many times longer its batches have just taken than its models' `service_s` says."""
    waits_s: tuple[float, float] = (0.0, 0.0)
    """Worker: how long the frames of its middle live stream have just waited for a device, and for the link."""
    lanes: list[LaneReport] = []
    link_down: bool = False
    """It cannot work: a worker reaches no broker, or a runner no Docker."""
    broker_outage: str | None = None
    store_outage: str | None = None
    """Why it cannot use RabbitMQ, and the store."""
    devices: list[DeviceReport] = []
    models: list[ModelReport] = []
    streams: list[StreamReport] = []
    jobs: list[JobReport] = []
    disks: list[DiskReport] = []
    memory_bytes: int = 0
    """Runner: what its jobs may use together. Its cores and GPUs are its `devices`."""
    used: dict[str, ResourceUsage] = {}
    """Worker or runner: by tenant, since it started."""
    started_at: float = 0.0
    """Worker: in Unix time."""
    room_made_for: list[str] = []
    """Gateway: the streams whose queues it has made large for their moves."""
