"""The queues of the data plane: their names and their bounds.

A broker cannot change a queue's arguments, so any change to them here needs a new generation.
"""

import hashlib
import json
import re
from typing import Literal, NamedTuple, get_args

from dualplane.schemas.codec import Value
from dualplane.schemas.limits import MIB
from dualplane.schemas.names import binding_key, events_key, name_of, tenant_of
from dualplane.schemas.site.outputs import Selection
from dualplane.schemas.site.spec import Delivery
from dualplane.schemas.wire.history import PICTURES_KEY, REPORTS_KEY

ACK_TIMEOUT_MS = 10 * 365 * 86_400 * 1000
"""RabbitMQ's `consumer_timeout`, which has no value for "never". Heartbeats find a consumer that has died."""

LOSS_SHOWN_S = 3600
"""For how long it stays known that a history queue has lost something."""

HistoryKind = Literal["events", "reports", "pictures"]
HISTORY_KINDS: tuple[HistoryKind, ...] = get_args(HistoryKind)
"""The most important first."""

_GENERATION = 1
_PREVIEW = "preview."
_BACKLOG = "backlog."
_BACKLOG_MESSAGES = 200_000

HistoryGroup = Literal["history.events", "history.reports", "history.pictures"]
HISTORY_GROUPS: tuple[HistoryGroup, ...] = get_args(HistoryGroup)
QueueGroup = Literal[
    "standing", "passing", "previews", "backlogs", "live", "lossless", "subscriptions", "large", HistoryGroup
]
"""The queues of a tenant that one limit applies to. The names are stored in the broker's policies.

`standing` queues last until they are deleted, and `passing` ones while they have a reader. `previews` are the
gateway's. Outputs' `backlogs` are trimmed by dualplane itself, since the broker would shed without a count. The rest
divide the standing queues, which are limited either all together or by these groups. `large` ones are the live queues
that their limit names, and no other limit holds for them. Each history queue is a group by itself.
"""


class QueueLimit(NamedTuple):
    """What each queue of a group may hold, where that is less than its own bound."""

    max_bytes: int
    max_messages: int | None = None
    queues: frozenset[str] = frozenset()
    """The names of the large ones."""


class Queue(Value):
    """A queue on RabbitMQ: its name, its binding and its bounds."""

    tenant: str
    name: str
    carries: Literal["frames", "results"]
    binding: str
    """The routing key that leads to it. A standing queue with a partial pattern has its streams' keys instead."""
    lossless: bool
    """When full, a lossless queue refuses new messages. Any other sheds its oldest."""
    max_bytes: int
    max_messages: int | None = None
    expires_s: int | None = None
    """The broker deletes it after so long without a consumer."""

    @property
    def group(self) -> QueueGroup:
        if self.name.startswith(_PREVIEW):
            return "previews"
        if self.name.startswith(_BACKLOG):
            return "backlogs"
        for group in HISTORY_GROUPS:
            if self.name.startswith(group):
                return group
        return "passing" if self.expires_s else "standing"

    @property
    def subgroup(self) -> QueueGroup | None:
        if self.carries == "frames":
            return "lossless" if self.lossless else "live"
        return "subscriptions" if self.lossless else None

    @property
    def is_persistent(self) -> bool:
        """Whether every message outlives a restart of the broker, however it was sent."""
        return self.lossless or self.group == "backlogs" or self.notes_shedding

    @property
    def notes_shedding(self) -> bool:
        """Whether the broker remembers that it has shed from it, for `LOSS_SHOWN_S`."""
        return self.group in HISTORY_GROUPS


def frame_queue(stream: str, delivery: Delivery) -> Queue:
    name = f"frames.{_safe_name(name_of(stream))}.{delivery}.{_GENERATION}"
    lossless = delivery == "lossless"
    return Queue(
        tenant=tenant_of(stream),
        name=name,
        carries="frames",
        binding=name,
        lossless=lossless,
        max_bytes=256 * MIB if lossless else 32 * MIB,
        max_messages=None if lossless else 64,
    )


def durable_queue_id(subscription: str) -> str:
    """The part of the name that a subscription's queue shares with that queue's locks."""
    return _safe_name(name_of(subscription))


def durable_queue(subscription: str, pattern: str) -> Queue:
    return Queue(
        tenant=tenant_of(subscription),
        name=f"subscription.{durable_queue_id(subscription)}.{_GENERATION}",
        carries="results",
        binding=binding_key(pattern),
        lossless=True,
        max_bytes=256 * MIB,
    )


def selection_queue(output: str, selection: Selection) -> Queue:
    """It sheds rather than refuses, so that a dead endpoint holds back no stream."""
    binding = binding_key(selection.pattern)
    binding = binding if selection.wants_every_result else events_key(binding)
    is_legacy = selection.number is None  # As 0.1.0 made it. It is deleted once what it holds has been sent.
    what = binding if is_legacy else " ".join([selection.send, *selection.events, selection.pattern])
    # Only those that are set, so that a queue without any has the name that it always had.
    if more := selection.model_dump(mode="json", include={"zones", "lines", "labels", "schedule", "cooldown"}):
        what += json.dumps(more, sort_keys=True)
    name = f"{_safe_name(name_of(output))}.{hashlib.sha256(what.encode()).hexdigest()[:8]}"
    return Queue(
        tenant=tenant_of(output),
        name=f"output.{name}.{_GENERATION}" if is_legacy else f"{_BACKLOG}{name}-{selection.number}.{_GENERATION}",
        carries="results",
        binding=binding,
        lossless=False,
        max_bytes=(64 if is_legacy else 256) * MIB,
        max_messages=20_000 if is_legacy else _BACKLOG_MESSAGES,
    )


def history_queue(tenant: str, kind: HistoryKind) -> Queue:
    """It sheds rather than refuses, so that streams and alarms go on while the history service is down."""
    binding, max_bytes, max_messages = {
        "events": (events_key("*"), 1024 * MIB, 2**20),
        "reports": (REPORTS_KEY, 512 * MIB, 2**18),
        "pictures": (PICTURES_KEY, 4096 * MIB, 2**18),
    }[kind]
    return Queue(
        tenant=tenant,
        name=f"history.{kind}.{_GENERATION}",
        carries="results",
        binding=binding,
        lossless=False,
        max_bytes=max_bytes,
        max_messages=max_messages,
    )


def history_queues(tenant: str) -> list[Queue]:
    return [history_queue(tenant, kind) for kind in HISTORY_KINDS]


def temporary_queue(pattern: str, nonce: str, username: str | None = None) -> Queue:
    """Only the broker's user of that name may read it. Without one, only the cluster's services may."""
    return Queue(
        tenant=tenant_of(pattern),
        name=f"passing.{username}.{nonce}" if username else f"passing.{nonce}",
        carries="results",
        binding=binding_key(pattern),
        lossless=False,
        max_bytes=16 * MIB,
        expires_s=60,  # Long enough to reconnect without the gateway.
    )


def preview_queue(tenant: str, nonce: str) -> Queue:
    """No tenant's token may read a queue of this name, and no pattern is bound to a key of this shape."""
    return Queue(
        tenant=tenant,
        name=_PREVIEW + nonce,
        carries="results",
        binding=_PREVIEW + nonce,
        lossless=False,
        max_bytes=MIB,
        expires_s=30,
    )


def _safe_name(name: str) -> str:
    """AMQP allows few characters in a queue's name. The hash keeps `a.b` and `a b` apart."""
    plain = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    return name if plain == name else f"{plain}:{hashlib.sha256(name.encode()).hexdigest()[:16]}"
