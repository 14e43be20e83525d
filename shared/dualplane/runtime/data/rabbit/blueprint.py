"""Decides which broker queues a dualplane queue still needs, of which type and on which node. No I/O.

On a cluster every queue that holds messages is a quorum queue. A lock cannot be one, so there it is
three classic queues on three nodes, and whoever holds two has it.
"""

import zlib
from collections.abc import Mapping
from typing import NamedTuple

from pamqp.common import FieldTable

from dualplane.runtime.data.rabbit import layout
from dualplane.schemas.wire.queues import Queue

_REPLICATED_NOTES: FieldTable = layout.COMPANION_ARGUMENTS | {"x-queue-type": "quorum"}


class BrokerQueue(NamedTuple):
    name: str
    arguments: FieldTable
    node: str | None = None


def every_name(queue: Queue) -> list[str]:
    """Of a single node's parts and of a cluster's."""
    return [queue.name, *layout.companions(queue), *_all_copies(queue)]


def missing(queue: Queue, homes: Mapping[str, str], nodes: Mapping[str, bool]) -> list[BrokerQueue]:
    """What can be declared now, the queue itself first.

    `homes` has the node of each broker queue that exists, and `nodes` whether each of a cluster's is running.
    """
    replicated = _is_replicated(queue, homes, nodes)
    parts = [BrokerQueue(queue.name, layout.arguments(queue, replicated=replicated))]
    if not replicated:
        parts += [BrokerQueue(name, layout.COMPANION_ARGUMENTS) for name in layout.companions(queue)]
    else:
        if queue.carries == "frames":
            parts.append(BrokerQueue(layout.notes(queue), _REPLICATED_NOTES))
        for lock in layout.locks(queue):
            parts += _missing_copies(lock, homes, nodes)
    return [part for part in parts if part.name not in homes]


def _is_replicated(queue: Queue, homes: Mapping[str, str], nodes: Mapping[str, bool]) -> bool:
    """A queue keeps the kind of lock that it has: with both kinds, it could have two holders."""
    if not nodes or any(lock in homes for lock in layout.locks(queue)):
        return False
    return len(nodes) >= layout.LOCK_COPIES or any(copy in homes for copy in _all_copies(queue))


def _missing_copies(lock: str, homes: Mapping[str, str], nodes: Mapping[str, bool]) -> list[BrokerQueue]:
    """A copy for which no node is free waits for one to return."""
    taken = {homes[copy] for copy in layout.copies(lock) if copy in homes}
    free = [node for node, running in nodes.items() if running and node not in taken]
    free.sort(key=lambda node: zlib.crc32(f"{node} {lock}".encode()))  # Spreads the locks over a larger cluster.
    lacking = [copy for copy in layout.copies(lock) if copy not in homes]
    return [BrokerQueue(copy, layout.COMPANION_ARGUMENTS, node) for copy, node in zip(lacking, free, strict=False)]


def _all_copies(queue: Queue) -> list[str]:
    return [copy for lock in layout.locks(queue) for copy in layout.copies(lock)]
