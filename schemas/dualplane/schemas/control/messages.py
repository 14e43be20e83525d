"""What services say to each other on the management network. Any message may be lost, late or repeated."""

from typing import ClassVar, Literal

from pydantic import Field, PositiveFloat

from dualplane.schemas.codec import Message, Value
from dualplane.schemas.control.heartbeat import Heartbeat
from dualplane.schemas.control.jobs import AttemptsChecked, CheckAttempts, JobAssignmentUpdate
from dualplane.schemas.records.cluster import ModelRecord, Move
from dualplane.schemas.records.profiles import Cost, RuntimeTrial, Sample
from dualplane.schemas.site.models import Runtime
from dualplane.schemas.site.spec import StreamSpec

COMPUTE, BANDWIDTH, GPU_MEMORY = "compute", "bandwidth", "GPU memory"
"""The resources that tenants share."""


class StreamAssignment(Value):
    """All that a worker or an ingest service needs to run one stream with no further help."""

    stream: str
    epoch: int
    """Rises with every change to the stream, its model or its assignment."""
    spec: StreamSpec
    models: dict[str, ModelRecord]
    """All that `spec` names, by name."""
    timezone: str = "UTC"
    """The one that the schedules of its zones go by."""
    moving_to: str | None = None
    sealed: bytes | None = Field(None, repr=False)
    """The camera's secrets, for an ingest service alone."""


class AssignmentUpdate(Message):
    """The difference between what a service reported and what it should hold."""

    kind: ClassVar[str] = "orders"
    v: ClassVar[int] = 3
    start: list[StreamAssignment] = []
    stop: dict[str, int] = {}
    """Streams to let go, each with the epoch since which it has not been this service's."""
    warm: list[ModelRecord] = []
    """Models to load and measure."""
    costs: dict[str, dict[str, Cost]] = {}
    """What the profiles expect, by model identity and device id."""
    runtimes: dict[str, dict[str, Runtime]] = {}
    """What those profiles chose, in the same way."""
    without_pictures: list[str] = []
    """As in `QuotaUpdate`, which a new worker may get only after its first streams."""


class TenantQuota(Value):
    """One tenant's claim on one worker, by resource: compute as a share of its devices, bandwidth in bytes a second."""

    guaranteed: dict[str, float] = {}
    reserved: dict[str, float] = {}
    """Beyond that, what comes before anything that was not declared."""
    weight: PositiveFloat = 1.0
    ceiling: dict[str, float] = {}
    with_jobs: "TenantQuota | None" = None
    """Of its streams and its video jobs together, if it has a job there. The fields above are the streams' alone."""

    def assured(self, resource: str) -> float:
        return self.guaranteed.get(resource, 0.0) + self.reserved.get(resource, 0.0)


Readers = dict[str, list[str]]
"""The patterns of a tenant's durable subscriptions and outputs, each with the names of its subscriptions' queues."""


class QuotaUpdate(Message):
    """The tenants' quotas, from the scheduler to a worker, which keeps to them until the next."""

    kind: ClassVar[str] = "sharing"
    terms: dict[str, TenantQuota] = {}
    """By tenant."""
    readers: dict[str, Readers | None] | None = None
    """By tenant, for those that have any. None where they are too many to tell."""
    max_waiting_bytes: dict[str, int] = {}
    """By tenant, for its live frames together."""
    without_pictures: list[str] = []
    """The tenants whose events get none."""


class WarmRequest(Message):
    """Asks a worker to load a model that no stream uses yet. Its heartbeats then tell the time of the warm-up."""

    kind: ClassVar[str] = "warm"
    model: ModelRecord


class MeasureRequest(Message):
    """Asks a worker to time a model. It times one at a time, and ignores requests that come meanwhile."""

    kind: ClassVar[str] = "measure"
    model: ModelRecord
    device: str
    """Its id."""
    asker: str
    asker_role: Literal["predictor", "gateway"] = "predictor"


class MeasureReply(Message):
    """The worker's timings, or why it has none."""

    kind: ClassVar[str] = "measured"
    identity: str
    device_name: str
    samples: list[Sample] = []
    """The first is of the model as it is configured."""
    trials: list[RuntimeTrial] = []
    failure: str | None = None


class StoreChanged(Message):
    """A hint to read the store now rather than at the next tick."""

    kind: ClassVar[str] = "store-changed"


class HandoverStep(Message):
    """A step of a handover. It counts only while the stream is still at `epoch`."""

    stream: str
    epoch: int


class ProposeMove(HandoverStep):
    """The migrator asks the scheduler to record a move."""

    kind: ClassVar[str] = "propose-move"
    move: Move


class AbortMove(HandoverStep):
    """The migrator asks the scheduler to cancel a move."""

    kind: ClassVar[str] = "abort-move"


class Release(HandoverStep):
    """From the migrator to the source: finish what has started, save a checkpoint, and let go."""

    kind: ClassVar[str] = "release"


class Released(HandoverStep):
    """The source tells the target that it has let go, which the target would otherwise learn at its next try."""

    kind: ClassVar[str] = "released"


MESSAGES: tuple[type[Message], ...] = (
    Heartbeat,
    AssignmentUpdate,
    JobAssignmentUpdate,
    CheckAttempts,
    AttemptsChecked,
    QuotaUpdate,
    MeasureRequest,
    MeasureReply,
    StoreChanged,
    ProposeMove,
    AbortMove,
    Release,
    Released,
)
