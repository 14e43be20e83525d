"""How much may wait on each broker for the history service, for each tenant and kind. Pure.

It is apart from `max_queued`, so that an outage of the history takes no room from a tenant's streams.
"""

from collections import Counter

from dualplane.policy.cluster.records import Records
from dualplane.policy.tenancy.entitlements import tenant_specs
from dualplane.policy.tenancy.queue_budgets import ASSUMED_ROOM, INDEX_BYTES, bounded, stored_room
from dualplane.schemas.limits import KIB, MIB
from dualplane.schemas.names import is_internal, tenant_of
from dualplane.schemas.records.cluster import StreamRecord
from dualplane.schemas.wire.queues import QueueGroup, QueueLimit, history_queues

_DISK_PART, _MEMORY_PART = 1 / 8, 1 / 32
_ASSUMED_DISK_BYTES = 16 * 1024 * MIB
_LEAST_BYTES, _LEAST_MESSAGES = 256 * KIB, 256


def history_caps(records: Records) -> dict[str, dict[QueueGroup, QueueLimit | None]]:
    """By tenant. Half of the room is shared equally, whatever the others do, and half by the number of streams."""
    room, tenants = stored_room(records) or ASSUMED_ROOM, tenant_specs(records)
    disk_bytes = _ASSUMED_DISK_BYTES if room.disk_bytes is None else room.disk_bytes
    streams = Counter(tenant_of(name) for name in records.of(StreamRecord) if not is_internal(name))
    caps = {}
    for tenant in tenants:
        equal = 1 / len(tenants)
        share = (equal + (streams[tenant] / streams.total() if streams else equal)) / 2
        messages = share * room.memory_bytes * _MEMORY_PART / INDEX_BYTES
        caps[tenant] = _divide(tenant, share * disk_bytes * _DISK_PART, messages)
    return caps


def _divide(tenant: str, left_bytes: float, left_messages: float) -> dict[QueueGroup, QueueLimit | None]:
    """Each kind may take half of what the more important ones leave, and the last all. None if its bounds fit."""
    queues, caps = history_queues(tenant), dict[QueueGroup, QueueLimit | None]()
    for queue in queues:
        assert queue.max_messages
        part = 1 if queue == queues[-1] else 1 / 2
        max_bytes = bounded(left_bytes * part, _LEAST_BYTES, queue.max_bytes)
        max_messages = bounded(left_messages * part, _LEAST_MESSAGES, queue.max_messages)
        left_bytes, left_messages = left_bytes - max_bytes, left_messages - max_messages
        is_own_bound = (max_bytes, max_messages) == (queue.max_bytes, queue.max_messages)
        caps[queue.group] = None if is_own_bound else QueueLimit(max_bytes, max_messages)
    return caps
