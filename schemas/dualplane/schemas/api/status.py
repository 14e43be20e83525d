"""The state of the cluster and of one stream, as `dualplane status` and `dualplane explain` show them."""

from typing import ClassVar, Self

from dualplane.schemas.api.causes import OTHER
from dualplane.schemas.api.jobs import Job
from dualplane.schemas.codec import Message, Value
from dualplane.schemas.control.heartbeat import DeviceReport, LaneReport, ModelTiming, SpoolReport
from dualplane.schemas.errors import cause_and_fix
from dualplane.schemas.records.cluster import Move, ProfileRecord


class ServiceStatus(Value):
    """One running service."""

    role: str
    name: str
    host: str
    pid: int
    state: str
    """`up`, `standby`, `draining`, `drained` or `silent`. The list may grow."""
    malformed: int
    metrics_url: str | None


class WorkerStatus(ServiceStatus):
    """One worker, with its devices, links and load."""

    devices: list[DeviceReport]
    load: float
    """The share of its time that its streams ask for."""
    link_load: float
    """The same for its lanes, or 0 while their capacity is not known."""
    lanes: list[LaneReport]
    streams: int
    drained: bool = False
    """An admin has drained it. That lasts while it is silent, and after it has come back."""


class Latency(Value):
    """Milliseconds from a frame's sending to its result, on the clock by which its deadline is judged."""

    p50: float
    p99: float


class DeadlineMisses(Value):
    """How many of a live stream's frames missed the deadline in the last 10 s."""

    frames: int
    """All that got an outcome, whether or not they missed it."""
    skipped: int
    """They were not run, so they are `late` or `dropped`."""
    overdue: int
    """They ran, so they are `ok`, but their results came after the deadline."""


class StreamStatus(Value):
    """Where a stream runs, and how well."""

    name: str
    model: str
    delivery: str
    state: str
    """`waiting`, `refused`, `paused`, `starting`, `running`, `idle`, `stalled` or `finished`. The list may grow."""
    since: float | None = None
    """Unix time. If it is `idle`, nothing has been sent since. If it is `stalled`, frames have waited since."""
    reason: str | None
    worker: str | None
    moving_to: str | None
    moves: list[Move]
    """The last few, oldest first, each with its reason."""
    ingest: str | None
    camera: str | None
    """The state of the camera that is its source."""
    decoded_on: str | None = None
    """What decodes that camera, while it works: `cpu`, `cuda` or `qsv`."""
    spool: SpoolReport | None = None
    """For a lossless camera: what waits on its ingest service's disk."""
    fps: float
    """As measured at the worker, with frames that were shed or withheld."""
    allowed_fps: float | None
    """What its producer is held to, while its worker is overloaded or its tenant is at a limit."""
    at_limit: bool
    """It is its tenant's ceiling or bandwidth that holds it back."""
    outcomes: dict[str, int]
    """By status, since the present worker took the stream."""
    reasons: dict[str, int] = {}
    """Those that were not ok, by `no motion`, `camera down`, `past deadline`, `queue full`, `slowed`, `bad image` or
    `model failed`. The list may grow."""
    deadline_ms: float | None = None
    """None for a lossless stream."""
    latency_ms: Latency | None = None
    """Of the frames that ran or were late in the last 10 s."""
    missed: DeadlineMisses | None = None
    """None if no frame missed the deadline in the last 10 s."""


class ModelStatus(Value):
    """A model that the cluster has."""

    name: str
    sha256: str
    service_ms: float | None
    """The quickest measured time for one frame on one slot."""


class ProfileStatus(Value):
    """How fast one model runs on one kind of device."""

    models: list[str]
    """The names that its model goes by. With none, it is kept for a while in case the model comes back."""
    profile: ProfileRecord
    workers: dict[str, ModelTiming] = {}
    """How it runs now on each worker that has it on such a CPU."""


class Profiles(Value):
    """All the cluster's profiles."""

    profiles: list[ProfileStatus]


class TenantStatus(Value):
    """A tenant's share of the cluster, and what it uses."""

    name: str
    guaranteed: float
    """This, `ceiling` and `used` are shares of the workers' capacity as it is now."""
    weight: float
    ceiling: float
    used: float
    bytes_per_s: float
    streams: int
    max_queued: int | None = None
    """The bytes that may wait on each broker: as the site file sets them, or else its part of the broker's memory."""
    max_queued_on_disk: int | None = None
    """Beside a default `max_queued`, its part of the broker's disk."""
    max_queued_is_default: bool = False


class SubscriptionStatus(Value):
    """A durable subscription: its backlog and its reader."""

    name: str
    pattern: str
    queue: str
    """What a plain AMQP client consumes."""
    backlog: int | None = None
    """Messages that no reader has acknowledged, each with one or more results. None if no broker has told."""
    backlog_bytes: int | None = None
    """Of those that wait on the broker."""
    fill: float | None = None
    """Those bytes as a share of its bound. At 1 it holds back lossless streams, and loses live results."""
    has_reader: bool | None = None
    reader_host: str | None = None
    owner: str | None = None
    """The name or else the id of its token, or `admin`. None while the first subscriber token to ask may take it."""


class SubscriptionList(Value):
    """The durable subscriptions that the caller may see."""

    subscriptions: list[SubscriptionStatus]


class Problem(Value):
    """Something that is wrong, with its fix. One cause is one problem, however many streams it affects."""

    subject: str
    message: str
    """What is wrong."""
    fix: str = ""
    """What to do about it."""
    cause: str = OTHER
    """Its kind, such as `camera` or `disk_full`. The list may grow."""
    since: float | None = None
    """Unix time. Every problem in the status has it."""
    tenant: str | None = None
    """Whose it is. None for a problem of the cluster's own."""
    streams: list[str] = []
    """Those that suffer from it."""
    subscription: str | None = None
    """The durable subscription that is the cause."""

    @classmethod
    def of(cls, subject: str, line: str, otherwise: str = "see its log", *, cause: str = OTHER) -> Self:
        message, fix = cause_and_fix(line, otherwise)
        return cls(subject=subject, message=message, fix=fix, cause=cause)

    def __str__(self) -> str:
        return f"{self.subject}: {self.message}; {self.fix}"


class Status(Value):
    """The whole cluster or, for a tenant's token, that tenant's part."""

    workers: list[WorkerStatus]
    services: list[ServiceStatus]
    """Every service but the workers."""
    streams: list[StreamStatus]
    models: list[ModelStatus]
    tenants: list[TenantStatus]
    subscriptions: list[SubscriptionStatus]
    jobs: list[Job]
    """Those that have not ended."""
    problems: list[Problem]
    stale_since: float | None = None
    """Unix time. While the gateway cannot hear NATS, the figures are as they were then."""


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
    """A gateway asks a worker for those details of a stream that are too seldom needed for every heartbeat."""

    kind: ClassVar[str] = "inquire"
    ticket: str
    gateway: str
    stream: str


class ExplainReply(Message):
    """The worker's answer to an `ExplainRequest`."""

    kind: ClassVar[str] = "inquired"
    ticket: str
    stages: Stages | None = None
    fault: str | None = None
    """The reason of the last frame that was bad or failed."""


class OtherWorker(Value):
    """A worker that does not run the stream, and why."""

    name: str
    why_not: str


class NotOk(Value):
    """How many of a stream's frames were not `ok` for one reason."""

    reason: str
    """A key of the stream's `reasons`."""
    frames: int
    """Since the present worker took the stream."""
    meaning: str


class Explanation(Value):
    """Why a stream runs where it does, where its time goes, and why it loses frames."""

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
