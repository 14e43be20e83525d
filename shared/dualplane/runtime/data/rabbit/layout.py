"""How a dualplane queue is laid out on RabbitMQ: names, arguments, the queues beside it, and permissions. No I/O.

Each tenant has a virtual host of its own. On a cluster every queue that holds messages is a quorum queue. A lock
cannot be one, so there it is three classic queues on three nodes, and whoever holds two has it.
"""

import itertools
import re
import zlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from pamqp.commands import Basic
from pamqp.common import FieldTable

from dualplane.runtime.data.plane import Permission, Right
from dualplane.schemas.wire.queues import ACK_TIMEOUT_MS, HISTORY_GROUPS, LOSS_SHOWN_S, Queue, QueueGroup

FRAMES_EXCHANGE = "dualplane.frames"
RESULTS_EXCHANGE = "dualplane.results"
CONTENT_TYPE = "application/msgpack"
LOCK_COPIES = 3
LOCK_MAJORITY = 2
AUXILIARY_ARGUMENTS: FieldTable = {"x-queue-type": "classic", "x-max-length": 1}
PROBE_QUEUE = "probe"
PROBE_ARGUMENTS: FieldTable = {"x-queue-type": "quorum", "x-max-length": 1}

# They leave out the auxiliary queues, whose names end in a role: a cap could shed a checkpoint.
GROUP_PATTERNS: dict[QueueGroup, str] = {
    "standing": r"^(frames|subscription|output)\..*\.[0-9]+$",
    "passing": r"^passing\.",
    "live": r"^frames\..*\.live\.[0-9]+$",
    "lossless": r"^frames\..*\.lossless\.[0-9]+$",
    "subscriptions": r"^subscription\..*\.[0-9]+$",
    **{group: rf"^{re.escape(group)}\.[0-9]+$" for group in HISTORY_GROUPS},
}

# Not an operator policy, which cannot have this key. A queue follows one ordinary policy, and a user's own goes first.
TIMEOUT_POLICY_NAME = "dualplane.consumer-timeout"
TIMEOUT_POLICY = {
    "pattern": ".*",
    "apply-to": "queues",
    "priority": -1000,
    "definition": {"consumer-timeout": ACK_TIMEOUT_MS},
}
TIMEOUT_POLICY_SINCE = (3, 12)

_VHOST_PREFIX = "dualplane."

_REPLICATED_AUXILIARY: FieldTable = AUXILIARY_ARGUMENTS | {"x-queue-type": "quorum"}

# aiormq matches a returned message by its id, and would otherwise draw a random one for each.
_message_ids = itertools.count()

MATCH_NOTHING = "^$"
MATCH_NOTHING_WHILE_DISCONNECTING = "^()$"
"""As `configure`, it marks a user whose connections have yet to be closed. `parse_permission` does not accept it."""

_NOT_A_JOB = r"(?!_job_[0-9a-f]{12}:)"
_OWNED = re.compile(r"subscription\\\.\(([\w:|-]+)\)")
_ROLES: tuple[tuple[Right, ...], ...] = (
    (),
    ("produce",),
    ("subscribe",),
    ("produce", "subscribe"),
    ("read_outputs",),
    ("read_history",),
)


def vhost(tenant: str) -> str:
    return _VHOST_PREFIX + tenant


def is_tenant(vhost: str) -> bool:
    return vhost.startswith(_VHOST_PREFIX)


def tenant_in(vhost: str) -> str:
    return vhost.removeprefix(_VHOST_PREFIX)


def cap_policy(group: QueueGroup) -> str:
    return f"dualplane.{group}"


def pattern_of(queues: Iterable[str]) -> str:
    return f"^({'|'.join(map(re.escape, sorted(queues)))})$"


def queues_in(pattern: str) -> frozenset[str]:
    return frozenset(pattern.removeprefix("^(").removesuffix(")$").replace("\\", "").split("|"))


def exchange(queue: Queue) -> str:
    return FRAMES_EXCHANGE if queue.carries == "frames" else RESULTS_EXCHANGE


def consumer_lock(queue: Queue) -> str:
    """An empty classic queue, because a quorum queue ignores the `exclusive` flag."""
    # A temporary queue is classic, and a separate lock would outlive it.
    return queue.name if queue.expires_s else f"{queue.name}.consumer"


def producer_lock(queue: Queue) -> str:
    return f"{queue.name}.producer"


def checkpoints(queue: Queue) -> str:
    """The queue that holds the one checkpoint which a stream's owner saves for the next."""
    return f"{queue.name}.notes"


def last_shed(queue: Queue) -> str:
    """The broker sheds without a word, so it is told to put what it sheds here. The last stays until it expires."""
    return f"{queue.name}.shed"


def locks(queue: Queue) -> list[str]:
    if queue.carries == "frames":
        return [consumer_lock(queue), producer_lock(queue)]
    return [] if queue.expires_s else [consumer_lock(queue)]


def copies(lock: str) -> list[str]:
    """The queues that make up a lock on a cluster, each on another node. The role stays last, for permissions."""
    queue, _, role = lock.rpartition(".")
    return [f"{queue}.{number}.{role}" for number in range(1, LOCK_COPIES + 1)]


def auxiliary_queues(queue: Queue) -> list[str]:
    """The locks and the other queues beside it, as a single node has them. Each holds one message at most."""
    return [*locks(queue), *_beside(queue)]


def _beside(queue: Queue) -> dict[str, FieldTable]:
    """The auxiliary queues that are not locks, with their further arguments."""
    if queue.notes_shedding:
        return {last_shed(queue): {"x-message-ttl": LOSS_SHOWN_S * 1000}}
    return {checkpoints(queue): {}} if queue.carries == "frames" else {}


def arguments(queue: Queue, *, replicated: bool = False) -> FieldTable:
    quorum = queue.is_persistent or replicated
    table: FieldTable = {
        "x-queue-type": "quorum" if quorum else "classic",
        "x-overflow": "reject-publish" if queue.lossless else "drop-head",
        "x-max-length-bytes": queue.max_bytes,
    }
    if quorum:
        # RabbitMQ 4 drops a message after 20 deliveries, and 3.10 needs some limit to requeue at the head.
        table["x-delivery-limit"] = 1_000_000
    if queue.notes_shedding:
        table |= {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": last_shed(queue)}
    if queue.max_messages:
        table["x-max-length"] = queue.max_messages
    if queue.expires_s:
        table["x-expires"] = queue.expires_s * 1000
    else:
        # The lock may come free an instant before this queue has taken the last owner's messages back.
        table["x-single-active-consumer"] = True
    return table


class BrokerQueue(NamedTuple):
    """A queue to declare, with its node if that matters."""

    name: str
    arguments: FieldTable
    node: str | None = None


def all_names(queue: Queue) -> list[str]:
    """Every broker queue that it may consist of, on a single node or on a cluster."""
    return [queue.name, *auxiliary_queues(queue), *_all_copies(queue)]


def missing_parts(queue: Queue, queue_nodes: Mapping[str, str], nodes: Mapping[str, bool]) -> list[BrokerQueue]:
    """What can be declared now, the queue itself first.

    `queue_nodes` has the node of each broker queue that exists, and `nodes` whether each of a cluster's is running.
    """
    replicated = _is_replicated(queue, queue_nodes, nodes)
    parts = [BrokerQueue(queue.name, arguments(queue, replicated=replicated))]
    if not replicated:
        parts += [BrokerQueue(name, AUXILIARY_ARGUMENTS) for name in locks(queue)]
        parts += [BrokerQueue(name, AUXILIARY_ARGUMENTS | more) for name, more in _beside(queue).items()]
    else:
        parts += [BrokerQueue(name, _REPLICATED_AUXILIARY | more) for name, more in _beside(queue).items()]
        for lock in locks(queue):
            parts += _missing_copies(lock, queue_nodes, nodes)
    return [part for part in parts if part.name not in queue_nodes]


def _is_replicated(queue: Queue, queue_nodes: Mapping[str, str], nodes: Mapping[str, bool]) -> bool:
    """A queue keeps the kind of lock that it has: with both kinds, it could have two holders."""
    if not nodes or any(lock in queue_nodes for lock in locks(queue)):
        return False
    return len(nodes) >= LOCK_COPIES or any(copy in queue_nodes for copy in _all_copies(queue))


def _missing_copies(lock: str, queue_nodes: Mapping[str, str], nodes: Mapping[str, bool]) -> list[BrokerQueue]:
    """A copy for which no node is free waits for one to return."""
    taken = {queue_nodes[copy] for copy in copies(lock) if copy in queue_nodes}
    free = [node for node, running in nodes.items() if running and node not in taken]
    free.sort(key=lambda node: zlib.crc32(f"{node} {lock}".encode()))  # Spreads the locks over a larger cluster.
    lacking = [copy for copy in copies(lock) if copy not in queue_nodes]
    return [BrokerQueue(copy, AUXILIARY_ARGUMENTS, node) for copy, node in zip(lacking, free, strict=False)]


def _all_copies(queue: Queue) -> list[str]:
    return [copy for lock in locks(queue) for copy in copies(lock)]


def properties(*, persistent: bool, headers: FieldTable | None = None) -> Basic.Properties:
    return Basic.Properties(
        content_type=CONTENT_TYPE,
        delivery_mode=2 if persistent else 1,
        message_id=str(next(_message_ids)),
        headers=headers,
    )


def permission_patterns(username: str, permission: Permission) -> dict[str, str]:
    """A `Permission` as RabbitMQ's three regular expressions. The right to read also allows get and purge."""
    write, read = [], []
    if "produce" in permission.rights:
        write.append(re.escape(FRAMES_EXCHANGE))
        read.append(rf"frames\.{_NOT_A_JOB}.*\.producer")
    if "subscribe" in permission.rights:
        read.append(rf"passing\.{re.escape(username)}\..*")
        if permission.subscriptions is None:
            read.append(rf"subscription\.{_NOT_A_JOB}.*")
        elif permission.subscriptions:  # A word has no dot, so the rest is the generation, and perhaps a lock.
            read.append(rf"subscription\.({'|'.join(sorted(permission.subscriptions))})\..*")
    if "read_outputs" in permission.rights:
        read.append(r"(backlog|output)\..*")
    if "read_history" in permission.rights:
        read.append(r"history\..*")
    return {"configure": MATCH_NOTHING, "write": f"^({'|'.join(write)})$", "read": f"^({'|'.join(read)})$"}


def parse_permission(listed: Mapping[str, str]) -> Permission | None:
    """From an entry of the management API. None if `permission_patterns` did not write it."""
    owned = _OWNED.search(listed["read"])
    for rights in _ROLES:
        for subscriptions in (frozenset(owned[1].split("|") if owned else ()), None):
            candidate = Permission(frozenset(rights), subscriptions)
            if permission_patterns(listed["user"], candidate).items() <= listed.items():
                return candidate
    return None
