"""The data plane as services and the SDK see it.

Every call has a deadline, and raises `Unavailable` at it or when the broker is out of reach.
Connections are made when needed and never restored behind the caller's back: a lease that
is lost stays lost, and only its owner knows whether to take it again.
"""

import asyncio
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol

from dualplane.schemas.control.checkup import LaneCheck
from dualplane.schemas.control.heartbeat import Alarm, DiskReport, LaneReport
from dualplane.schemas.errors import NotFound, Refused
from dualplane.schemas.records.cluster import BrokerCapacityRecord
from dualplane.schemas.wire.queues import Queue, QueueGroup, QueueLimit

PREFETCH = 32
"""The same for every consumer of frames, or a quorum queue would return a dead owner's out of order."""

Right = Literal["produce", "subscribe", "read_outputs", "read_history"]


class Locked(Refused):
    """Someone else holds the lease."""


class Full(Refused):
    """A lossless queue did not take the message. Other queues on its route did."""


class Missing(NotFound):
    """The queue, or its tenant, does not exist on the broker."""


class Delivered(NamedTuple):
    """One message from a queue, with the tag that acknowledges it."""

    body: bytes
    tag: int
    returns: int = 0
    """How often an earlier consumer ended without acknowledging it. A live queue counts only to 1."""


class BrokerNode(NamedTuple):
    """The memory and the disk of one node of a broker. One that has just started may report neither."""

    capacity: BrokerCapacityRecord | None
    disk: DiskReport | None = None


class QueueDepth(NamedTuple):
    """How many messages wait in a queue, and whether anyone reads it."""

    waiting: int
    """Not counting what a consumer holds."""
    has_consumer: bool


class QueueContents(NamedTuple):
    """What a queue holds on one broker. Only what waits counts towards `max_bytes`."""

    waiting: int
    waiting_bytes: int | None
    """None until the broker reports it."""
    max_bytes: int
    has_consumer: bool = False
    unacknowledged: int = 0
    consumer_host: str | None = None


class Binding(NamedTuple):
    """Results that are published with the key go to the queue of this name."""

    queue: str
    key: str


class Permission(NamedTuple):
    """What a broker's user may do in one tenant. To subscribe includes reading the user's own temporary queues."""

    rights: frozenset[Right] = frozenset()
    subscriptions: frozenset[str] | None = frozenset()
    """The durable ones that it may read, each as its `durable_word`. None is all but the cluster's own."""

    def covers(self, other: "Permission") -> bool:
        if self.subscriptions is None or other.subscriptions is None:
            return self.rights >= other.rights and self.subscriptions is None
        return self.rights >= other.rights and self.subscriptions >= other.subscriptions


Permissions = dict[tuple[str, str], Permission | None]
"""By user and tenant. None for any that this release did not write, or did not finish writing."""


class Lease(Protocol):
    """An exclusive right, which the broker takes back when the holder's channel closes."""

    lost: asyncio.Event
    """Set once the lease has ended, for any reason."""
    misplaced: asyncio.Event
    """Set while another lane would suit it better. Its holder then closes it, and takes it again."""

    async def close(self) -> None:
        """Never raises."""


class Consumer(Lease, Protocol):
    """The right to read a queue. What it has not acknowledged when it ends goes to the next consumer.

    Frames go back in order, and ahead of new ones. A durable subscription's results go behind what earlier
    consumers returned, so they can come in any order.
    """

    checkpoint: bytes | None
    """For a frame queue: what an earlier consumer saved. It stays until it is replaced."""
    backlog: int
    """For a results queue, or a live frame queue: how many messages were waiting."""

    async def save_checkpoint(self, checkpoint: bytes) -> None:
        """Replaces a frame queue's checkpoint. Returns only if the lease outlasted that, so the next owner gets it."""

    async def send_feedback(self, feedback: bytes) -> None:
        """Sends a frame queue's producer a message, such as to slow down. Best effort, and never raises."""

    async def ack(self, tag: int, *, multiple: bool = True) -> None:
        """Acknowledges `tag`, and with `multiple` all before it. Never raises: at worst they are delivered again."""


class Sender(Lease, Protocol):
    """The right to send frames to a queue."""

    def take_feedback(self) -> bytes | None:
        """The consumer's latest feedback, if it has not been taken yet."""

    async def send(self, body: bytes, *, persistent: bool = False) -> None:
        """Returns once the broker has accepted the frame. Raises `Full` or `Missing` if it has not.

        A lossless queue keeps every message through a restart, and any other the `persistent` ones.
        """


class DataPlane(Protocol):
    """A connection to one broker, for frames and results."""

    async def consume(
        self, queue: Queue, receive: Callable[[Delivered], None], *, prefetch: int = PREFETCH
    ) -> Consumer:
        """Takes the queue's one consumer lease. `receive` may be called before this returns."""

    async def produce(self, queue: Queue, *, exclusive: bool = True) -> Sender:
        """Takes a frame queue's one producer lease, or with `exclusive=False` does without it."""

    async def publish(self, tenant: str, keys: Sequence[str], body: bytes, *, persistent: bool) -> None:
        """One copy goes to each results queue that any key leads to. Returns once the broker has confirmed."""

    async def offer(self, tenant: str, queues: Sequence[str], body: bytes) -> set[str]:
        """One copy goes to each durable subscription's queue of these names, if it exists. Returns the full ones."""

    async def read_checkpoint(self, queue: Queue) -> bytes | None:
        """A frame queue's checkpoint, without its lease."""

    async def save_checkpoint(self, queue: Queue, checkpoint: bytes) -> None:
        """For a frame queue that has no consumer yet."""

    async def ping(self) -> None:
        """Raises unless the broker answers and accepts our credentials."""

    async def backlog(self, queue: Queue) -> QueueDepth: ...

    def lanes(self) -> list[LaneReport]: ...

    async def examine(self, *, throughput: bool) -> list[LaneCheck]:
        """Tries each lane now. With `throughput` it fills each for a moment, which takes an administrator."""

    async def close(self) -> None:
        """Ends every lease."""


Caps = dict[tuple[str, QueueGroup], QueueLimit]
"""By tenant and group."""


class Topology(Protocol):
    """A broker's tenants, queues, bindings and users. Only the gateway changes them. Every call can be repeated."""

    async def add_tenant(self, tenant: str) -> None: ...

    async def remove_tenant(self, tenant: str) -> None: ...

    async def declare(self, queue: Queue, bindings: Sequence[Binding] | None = None) -> None:
        """A results queue gets the `bindings` instead of its own key.

        For a frame queue they are those of its stream's results, and a broker has them before it takes a frame.
        """

    async def rebind(self, tenant: str, *, add: Sequence[Binding], remove: Sequence[Binding]) -> None:
        """A broker removes none until it has added all. Raises `Missing` for a queue that is not there."""

    async def bindings(self, tenant: str) -> list[set[Binding]]:
        """The tenant's results bindings, on each broker that answers."""

    async def contents(self, queue: Queue) -> list[QueueContents]:
        """What the queue holds, on each broker that answers."""

    async def has_shed(self, queue: Queue) -> bool:
        """Whether any broker has lately shed a message from a queue that `notes_shedding`."""

    async def delete(self, queue: Queue) -> None: ...

    async def missing_queues(self, tenant: str, queues: Sequence[Queue]) -> list[Queue]:
        """Those of the queues that need declaring. Raises `Missing` if the tenant does."""

    async def cap(self, tenant: str, group: QueueGroup, cap: QueueLimit | None) -> None:
        """Lowers the bounds of each queue of the group, present or future. None lifts the cap.

        A lossless queue that holds more keeps it all. Any other sheds its oldest.
        """

    async def lift_ack_timeout(self, tenants: Sequence[str]) -> None:
        """Lets their consumers hold a message for any time, if the broker allows that. A new tenant's already may."""

    async def caps(self) -> list[Caps]:
        """The caps in force, on each broker that answers."""

    async def nodes(self) -> list[BrokerNode]: ...

    async def count_temporary_queues(self, tenant: str) -> int: ...

    async def add_user(self, username: str, password: str) -> None: ...

    async def permit(self, username: str, tenant: str, permission: Permission, *, disconnect: bool) -> None:
        """An open connection keeps the rights that it has used, so taking any away needs `disconnect`."""

    async def permissions(self, username: str | None = None) -> list[Permissions]:
        """On each broker that answers. By default every user's."""

    async def alarms(self) -> list[Alarm]:
        """What is wrong with the broker, its being out of reach included. Never raises."""

    async def users(self) -> list[str]:
        """Those that `add_user` could have made: with no tags, and no rights outside our tenants."""

    async def revoke(self, username: str) -> None:
        """Also ends the user's open connections."""

    async def close(self) -> None: ...
