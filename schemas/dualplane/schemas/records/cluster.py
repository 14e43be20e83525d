"""What the cluster stores in the control plane, one record a key."""

import hashlib
import re
from functools import cached_property
from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import Field, PositiveFloat

from dualplane.schemas.api.usage import ResourceUsage
from dualplane.schemas.codec import Value
from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.records.base import DesiredRecord, Record, RecordWithSecrets
from dualplane.schemas.records.bookmarks import BookmarkRecord
from dualplane.schemas.records.jobs import LIVE_JOB_RECORDS, ImageRecord, PastJob
from dualplane.schemas.records.profiles import Cost, RuntimeTrial, Sample
from dualplane.schemas.site.models import ModelOptions, Runtime
from dualplane.schemas.site.outputs import OutputSpec, Selection
from dualplane.schemas.site.spec import Delivery, StreamSpec, TenantSpec

Role = Literal["admin", "producer", "subscriber"]

MAX_CURSOR_HOLES = 16
ADMIN_TOKEN_NAME = "first"

_TOKEN_MIN_LENGTH = 16
_TOKEN_MIN_UNIQUE = 6
# What a browser accepts as a WebSocket's subprotocol, which is how the dashboard sends it.
_TOKEN_CHARACTERS = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")


class TenantRecord(DesiredRecord):
    """A tenant, with its shares and limits."""

    kind: ClassVar[str] = "tenant"
    spec: TenantSpec = TenantSpec()


class SiteRecord(DesiredRecord):
    """What holds for the whole site. There is at most one such record."""

    kind: ClassVar[str] = "site"
    name: str = "site"
    timezone: str = "UTC"


class ModelInput(Value):
    """How many pixels of a frame a model can use."""

    width: int
    height: int
    is_padded: bool = False
    """The frame is fitted inside these. Otherwise it has to cover them."""


class ModelRecord(DesiredRecord):
    """A model: its file, and how it is fed and read."""

    kind: ClassVar[str] = "model"
    source: str
    sha256: str
    options: ModelOptions
    decoder: str | None = None
    """As it turned out when the model was tried."""
    finds: tuple[str, ...] | None = None
    """The labels of its detections, if those are known."""
    input: ModelInput | None = None
    chosen: tuple[str, ...] = ()
    """Those of its options that the user did not give, and that were filled in when it was added."""
    input_note: str | None = None
    """How it is fed and why, if neither its file nor the user said."""

    @cached_property
    def identity(self) -> str:
        """Equal for two records exactly when they give the same answers."""
        options = self.options.model_dump_json(exclude_defaults=True)
        return hashlib.sha256(f"{self.sha256}{options}".encode()).hexdigest()[:16]


class StreamRecord(RecordWithSecrets, DesiredRecord):
    """A stream, as it was asked for."""

    kind: ClassVar[str] = "stream"
    spec: StreamSpec
    declared: StreamSpec | None = None
    """As the site file has it, while edits in the dashboard make `spec` differ from that."""
    drawn_zones: tuple[str, ...] = ()
    """In a record that was stored without `declared`: those of its zones that come from the dashboard."""
    timezone: str | None = None
    """Only of a video job's stream, whose schedules go by the job's time zone and not by the site's."""


class SubscriptionRecord(DesiredRecord):
    """A durable subscription."""

    kind: ClassVar[str] = "subscription"
    pattern: str
    every_tenant: bool = False
    """It is one tenant's part of a subscription to all. A new tenant gets a part too."""
    owner: str | None = None
    """The id of the token that made it, took it or was given it."""
    owner_name: str | None = None
    """From the site file, instead: it belongs to whichever of the tenant's tokens has this name."""


class OutputRecord(RecordWithSecrets, DesiredRecord):
    """A webhook or an MQTT broker that is sent events."""

    kind: ClassVar[str] = "output"
    pattern: str
    spec: OutputSpec
    queue_number: int | None = None
    earlier: tuple[Selection, ...] = ()
    """What it selected before its edits, oldest first, for as long as those queues hold anything."""
    queue_lost_at: float | None = None
    """When a gateway last found that RabbitMQ lacked its queue. The outputs service counts that as a gap."""

    @property
    def selection(self) -> Selection:
        spec = self.spec
        return Selection(
            pattern=self.pattern,
            events=tuple(sorted(set(spec.events))),
            send=spec.send,
            zones=tuple(sorted(set(spec.zones))),
            lines=tuple(sorted(set(spec.lines))),
            labels=tuple(sorted(set(spec.labels))),
            schedule=spec.schedule,
            cooldown=spec.cooldown,
            number=self.queue_number,
        )

    @property
    def selections(self) -> tuple[Selection, ...]:
        """Oldest first. Only the queue of the last still fills."""
        return (*self.earlier, self.selection)


class RetiredOutput(Record):
    """The queues of a deleted output. They stay until an outputs service has counted what it left unsent."""

    kind: ClassVar[str] = "retired_output"
    selections: tuple[Selection, ...]
    at: float

    def unused_by(self, output: OutputRecord | None) -> tuple[Selection, ...]:
        """All of them, unless the deletion of the output was never stored."""
        return tuple(each for each in self.selections if not output or each not in output.selections)


class Hole(NamedTuple):
    """Frames of which a reader has had no outcome. With a reason, they were dropped unless their results come."""

    first: int
    before: int
    reason: str | None = None


class RunPosition(Value):
    """A reader has handled each frame below `next_seq` that is not in a hole."""

    stream: str
    run: str
    next_seq: int
    leg: int = 0
    holes: Annotated[list[Hole], Field(max_length=MAX_CURSOR_HOLES)] | None = None
    """Absent in the first format, which has a position for each leg instead."""


class CursorRecord(Record):
    """Where a durable subscription's reader stood when it last closed in good order."""

    kind: ClassVar[str] = "cursor"
    positions: list[RunPosition]


class RetiredQueue(Record):
    """A stream's frame queue that is to be closed out and deleted. Any gateway finishes that if the first cannot."""

    kind: ClassVar[str] = "retired"
    delivery: Delivery
    at: float


class TokenRecord(Record):
    """A token's role and hash, under its id. The token itself is not stored."""

    kind: ClassVar[str] = "token"
    label: str | None
    role: Role
    tenant: str | None
    """None for an admin of the whole cluster."""
    sha256: str
    created_at: float


class AdminTokenRecord(Record):
    """The hash of the cluster's first admin token. There is one such record."""

    kind: ClassVar[str] = "admin_token"
    sha256: str
    replaced: tuple[str, ...] = ()
    """The hashes of its earlier values, which never count again, even if a gateway is still set to one."""


def check_admin_token(token: str, source: str) -> None:
    """`source` says where the value comes from."""
    if not token:
        fault = "is empty"
    elif len(token) < _TOKEN_MIN_LENGTH or len(set(token)) < _TOKEN_MIN_UNIQUE:
        fault = f"is too easy to guess: it needs {_TOKEN_MIN_LENGTH} characters, {_TOKEN_MIN_UNIQUE} of them different"
    elif not _TOKEN_CHARACTERS.fullmatch(token):
        fault = "has a character that a browser cannot send, such as a space, '/' or '='"
    else:
        return
    raise InvalidInput(f"the admin token in {source} {fault}; make one with `openssl rand -hex 24`")


class DrainRecord(Record):
    """The worker of this name is to have no streams."""

    kind: ClassVar[str] = "drain"


class ServiceRecord(Record):
    """A service that has been heard, and has not stopped in good order. Its name is `ROLE/NAME`."""

    kind: ClassVar[str] = "service"
    host: str
    died_at: float | None = None
    """Unix time. None while it lives, and if it ended while no gateway listened."""

    @property
    def role(self) -> str:
        return self.name.partition("/")[0]

    @property
    def service(self) -> str:
        return self.name.partition("/")[2]


class OnsetRecord(Record):
    """When each present problem began, in Unix time. There is one such record."""

    kind: ClassVar[str] = "onsets"
    since: dict[str, float] = {}


class LeaderRecord(Record):
    """Which scheduler leads."""

    kind: ClassVar[str] = "leader"
    holder: str


class SweepRecord(Record):
    """How far the records of deletions have been removed from the store. Only gateways write it."""

    kind: ClassVar[str] = "sweep"
    swept: int
    """A revision. The marks up to it are gone."""
    due: int
    """Those up to this one were there at the Unix time `at`, and go next."""
    at: float


class ScrubRecord(Record):
    """The store's files hold no secret in clear any more. Only gateways write it."""

    kind: ClassVar[str] = "scrub"
    at: float


class Move(Value):
    """A move of a stream from one worker to another."""

    source: str
    target: str
    reason: str
    at: float
    """Unix time."""


class TileCost(Value):
    """What a worker has measured of a stream with tiles."""

    frame_size: tuple[int, int]
    runs: float
    """What a frame's tiles take, in runs of its model."""


class Assignment(Record):
    """Who runs a stream. Only the scheduler writes these."""

    kind: ClassVar[str] = "assignment"
    worker: str | None = None
    move: Move | None = None
    """The move that is under way. Its target is reserved, and stands by with the model warm."""
    moves: tuple[Move, ...] = ()
    """The last few, planned or not, oldest first."""
    ingest: str | None = None
    admitted_fps: float | None = None
    """The rate that it has reserved. Once admitted, a stream that loses its worker takes any other, even a busy one."""
    admitted_for: str | None = None
    """While it has no worker, a hash of the models that it was admitted with. With others it is admitted anew."""
    on_trial: bool = False
    """It runs only until its first frames have shown what its tiles cost. Then it is admitted or refused."""
    tile_cost: TileCost | None = None
    """As the worker that it last left had measured it."""
    refused: bool = False
    """It has no worker, or not its whole rate, and will not until the cluster or the stream changes."""
    paused: bool = False
    """It is refused because what it had borrowed was taken back. Its frames wait on the broker."""
    reason: str | None = None
    finished_source: str | None = None
    """The source that was played to its end, and is not to be played again."""

    @property
    def admitted(self) -> bool:
        return self.admitted_fps is not None

    @property
    def failed_trial(self) -> bool:
        return self.tile_cost is not None and not self.admitted


class ProfileRecord(Record):
    """How one model runs on one kind of device. Its name is `IDENTITY/DEVICE`, and only predictors write these."""

    kind: ClassVar[str] = "profile"
    identity: str
    device: str
    """The device's name."""
    method: int
    """The version of the way of timing. A profile from an earlier one is measured again."""
    samples: list[Sample] = []
    """The first is of the model as it is configured. With none, `fitted` is an estimate from other profiles."""
    trials: list[RuntimeTrial] = []
    """Of the runtimes other than ONNX Runtime."""
    fitted: Cost
    correction: PositiveFloat = 1.0
    """Live frames took this many times what `fitted` says."""
    batch: PositiveFloat = 1.0
    """The mean size of the batches that those frames came in."""
    measured_at: float
    """Unix time. For an estimate, that of the newest profile behind it."""
    used_at: float
    """When it was last corrected, or its model and its device were last seen together, to within a day."""

    @property
    def runtime(self) -> Runtime:
        """The one that the samples are of, and that workers use."""
        return next((trial.runtime for trial in self.trials if not trial.left_out), "onnxruntime")

    @property
    def cost(self) -> Cost:
        return self.fitted.times(self.correction)

    @property
    def service_s(self) -> float:
        return self.cost.of(self.batch) / self.batch


class UsageRecord(Record):
    """What tenants used on a day that is over. Only schedulers write these."""

    kind: ClassVar[str] = "usage"
    day: str
    """In UTC, as `2026-03-31`."""
    tenants: dict[str, ResourceUsage] = {}


class MeterReading(Value):
    """The counters of one worker's process."""

    started_at: float
    heard_at: float
    """Both in Unix time."""
    used: dict[str, ResourceUsage]


class MeterRecord(UsageRecord):
    """The present day's usage, with the workers' counters that it already includes."""

    kind: ClassVar[str] = "meter"
    readings: dict[str, MeterReading] = {}
    forgotten_until: float | None = None
    """The latest start of any process whose reading was dropped."""


class BrokerCapacityRecord(Record):
    """The memory and disk of RabbitMQ's smallest node, which set the default `max_queued`. Gateways write it."""

    kind: ClassVar[str] = "broker_room"
    name: str = "least"
    memory_bytes: int
    """With more in use it raises an alarm."""
    disk_bytes: int | None = None
    """What is free above its reserve, if it tells."""


class HistoryRecord(Record):
    """What gateways have done about the tenants' history. There is at most one such record."""

    kind: ClassVar[str] = "history"
    name: str = "tenants"
    tenants: list[str] = []
    """Those whose history queues were made, so that a missing one was lost."""
    lost_at: dict[str, float] = {}
    """By tenant, in Unix time: when that was lately found."""
    deletions: dict[str, int] = {}
    """For each tenant that has the name of a deleted one: the revision of that deletion."""


def profile_name(identity: str, device_name: str) -> str:
    return f"{identity}/{device_name}"


RECORDS: tuple[type[Record], ...] = (
    SiteRecord,
    HistoryRecord,
    TenantRecord,
    ModelRecord,
    StreamRecord,
    SubscriptionRecord,
    OutputRecord,
    CursorRecord,
    RetiredQueue,
    RetiredOutput,
    BrokerCapacityRecord,
    TokenRecord,
    AdminTokenRecord,
    DrainRecord,
    ServiceRecord,
    OnsetRecord,
    LeaderRecord,
    SweepRecord,
    ScrubRecord,
    Assignment,
    BookmarkRecord,
    ProfileRecord,
    UsageRecord,
    MeterRecord,
    ImageRecord,
    *LIVE_JOB_RECORDS,
    PastJob,
)
