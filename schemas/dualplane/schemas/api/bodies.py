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
    """The body of every reply that is an error."""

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
    """Where RabbitMQ is, and the name to log in with."""

    url: str
    """Without credentials. Several are separated by commas."""
    username: str
    """The password is the caller's token."""


class StreamLocation(Value):
    """Where a producer sends a stream's frames."""

    broker: Broker
    queue: Queue


class OpenedRun(Value):
    """A new run of a stream: one producer's frames, numbered from 0."""

    run: str
    now: float
    """The cluster's Unix time, so that deadlines do not rest on the producer's clock."""
    takes_batches: bool = False
    """The cluster reads messages of several frames."""


class RunEnd(Value):
    """Ends a run, with the number of frames that it had."""

    count: Seq


class Accepted(Value):
    """A frame that the broker has taken."""

    stream: str
    run: str
    seq: int


class Subscribe(Value):
    """Asks for the results of the streams that match a pattern."""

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
    """Where a subscriber reads its results."""

    broker: Broker
    feeds: list[Feed]
    reader: str | None = None
    """If the pattern covers every tenant: what to send when asking for those that are made later."""


class Cursor(Value):
    """How far a durable subscription has been read, in each run."""

    positions: Annotated[list[RunPosition], Field(max_length=MAX_CURSOR_POSITIONS)]


class Transfer(Value):
    """Asks to give a subscription to another token."""

    token: str
    """The id or the name of the subscription's next owner."""


class Change(Value):
    """One thing that a site file adds, changes or removes."""

    action: Literal["add", "change", "remove"]
    kind: str
    name: str


Resource = Literal["compute", "network", "decoding", "gpu_memory"]


class LoadFit(Value):
    """Whether the cluster could run all its streams, with those that the site file does not name."""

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


class Applied(Value):
    """What a site file changed or, in a dry run, would change."""

    dry_run: bool
    changes: list[Change]
    not_pruned: list[str]
    """What an earlier site file declared and this one does not, as `KIND NAME`."""
    fit: LoadFit | None = None
    """Only of a dry run."""
    notes: list[str] = []
    """What was chosen for a model's input, which filters of an output match nothing, and what differs from the file."""


class TokenRequest(Value):
    """Asks for a new token."""

    role: Role
    tenant: PlainName | None = None
    """By default the caller's own. Failing that, the whole cluster for an admin, and `default` for the others."""
    name: PlainName | None = None


class TokenInfo(Value):
    """A token, without its secret value."""

    id: str
    name: str | None
    role: str
    tenant: str | None
    username: str
    """On the broker, where the token is the password."""
    created_at: float


class CreatedToken(TokenInfo):
    """A new token with its secret value, which is shown only this once."""

    token: str = Field(repr=False)


class RotatedToken(Value):
    """The new value of the cluster's first admin token."""

    token: str = Field(repr=False)
    pending: str | None = None
    """Why RabbitMQ still takes the old token, if it does. It stops once it answers."""


class TokenList(Value):
    """The tokens that the caller may see."""

    tokens: list[TokenInfo]


class Drain(Value):
    """Whether a worker is being emptied of its streams."""

    worker: str
    draining: bool
    streams: int
    """How many it still has."""
