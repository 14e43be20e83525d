"""The bodies of the gateway's requests and replies."""

from typing import Annotated, Literal

from pydantic import Field

from dualplane.schemas import errors
from dualplane.schemas.codec import Value
from dualplane.schemas.names import Pattern, PlainName
from dualplane.schemas.records.cluster import Role, RunPosition
from dualplane.schemas.site.spec import Deadline, Delivery, Fps, Priority
from dualplane.schemas.wire.frames import Seq
from dualplane.schemas.wire.queues import Queue

Resource = Literal["compute", "network", "decoding", "gpu_memory"]


class LoadFit(Value):
    """Of all streams, those that the file does not name too."""

    fits: bool | None
    """None if the speed of a model is not known."""
    reason: str | None = None
    """Why not, as `cause; fix`."""
    use: dict[Resource, float] = {}
    """The share that would be taken of each resource whose size is known. It runs out at 1."""
    first_to_run_out: Resource | None = None
    survives_any_box: bool | None = None
    """None unless it fits. The brokers are not judged."""
    vital_boxes: dict[str, str] = {}
    """Those that the cluster could not do without, each with the reason."""


UPLOADED_MODEL_PREFIX = "sha256:"
"""Starts a model's `source` that names a file which was uploaded to the gateway."""

MAX_CURSOR_POSITIONS = 10_000

ERRORS_BY_STATUS: dict[int, type[errors.DualplaneError]] = {
    400: errors.InvalidInput,
    401: errors.Unauthorized,
    403: errors.Forbidden,
    404: errors.NotFound,
    408: errors.TooSlow,
    409: errors.Refused,
    413: errors.TooLarge,
    429: errors.TooMany,
    503: errors.Unavailable,
}


def http_status(error: errors.DualplaneError) -> int:
    statuses = {kind: status for status, kind in ERRORS_BY_STATUS.items()}
    return next((statuses[kind] for kind in type(error).__mro__ if kind in statuses), 500)


class ErrorBody(Value):
    error: str
    """One line with the cause and the fix."""
    path: tuple[str, ...] = ()
    """The keys of the site file that it is about."""


class StreamOptions(Value):
    """What a producer asks for. What it leaves out stays as it is."""

    model: PlainName | None = None
    delivery: Delivery | None = None
    fps: Fps | None = None
    deadline: Deadline | None = None
    priority: Priority | None = None
    min_fps: Fps | None = None
    track: bool | None = None


class Broker(Value):
    url: str
    """Without credentials. Several are separated by commas."""
    username: str
    """The password is the caller's token."""


class StreamLocation(Value):
    broker: Broker
    queue: Queue


class OpenedRun(Value):
    run: str
    now: float
    """The cluster's Unix time, so that deadlines do not rest on the producer's clock."""


class RunEnd(Value):
    count: Seq


class Accepted(Value):
    stream: str
    run: str
    seq: int


class Subscribe(Value):
    pattern: Pattern
    durable: str | None = None
    """A name under which results are kept while nobody reads."""
    create: bool = True
    """False refuses a durable subscription that does not exist, instead of making it."""
    reader: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")] | None = None
    """From an earlier answer. It asks only for the feeds of tenants that are not in `known_tenants`."""
    known_tenants: list[str] = []


class Feed(Value):
    """One tenant's part of a subscription."""

    queue: Queue
    cursor: list[RunPosition] = []


class SubscriptionLocation(Value):
    broker: Broker
    feeds: list[Feed]
    reader: str | None = None
    """If the pattern covers every tenant: what to send when asking for those that are made later."""


class Cursor(Value):
    positions: Annotated[list[RunPosition], Field(max_length=MAX_CURSOR_POSITIONS)]


class Transfer(Value):
    """Asks to give a subscription to another token."""

    token: str
    """The id or the name of the subscription's next owner."""


class Change(Value):
    action: Literal["add", "change", "remove"]
    kind: str
    name: str


class Applied(Value):
    dry_run: bool
    changes: list[Change]
    not_pruned: list[str]
    """What an earlier site file declared and this one does not, as `KIND NAME`."""
    fit: LoadFit | None = None
    """Only of a dry run."""


class TokenRequest(Value):
    role: Role
    tenant: PlainName | None = None
    """By default the caller's own. Failing that, the whole cluster for an admin, and `default` for the others."""
    name: PlainName | None = None


class TokenInfo(Value):
    id: str
    name: str | None
    role: str
    tenant: str | None
    username: str
    """On the broker, where the token is the password."""
    created_at: float


class CreatedToken(TokenInfo):
    token: str = Field(repr=False)


class RotatedToken(Value):
    """The new value of the cluster's first admin token."""

    token: str = Field(repr=False)
    pending: str | None = None
    """Why RabbitMQ still takes the old token, if it does. It stops once it answers."""


class TokenList(Value):
    tokens: list[TokenInfo]


class Drain(Value):
    worker: str
    draining: bool
    streams: int
    """How many it still has."""
