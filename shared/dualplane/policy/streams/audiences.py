"""Which streams are read by the same durable subscriptions and outputs, and so may share a message of results."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import NamedTuple

from dualplane.policy.cluster.records import Records
from dualplane.schemas.control.messages import Readers
from dualplane.schemas.names import is_internal, matches, tenant_of
from dualplane.schemas.records.cluster import OutputRecord, SubscriptionRecord
from dualplane.schemas.wire.queues import durable_queue

_MOST_PATTERNS = 256  # Of one tenant.
_MOST_BYTES = 256 * 1024  # Nothing large may cross NATS.
_STREAMS_REMEMBERED = 10_000


class Audience(NamedTuple):
    """The patterns by which a stream is read, and the queues of those readers."""

    patterns: tuple[str, ...]
    queues: frozenset[str] | None
    """Those that can refuse a message, if they are known. An output's never does."""


def readers_by_tenant(records: Records) -> dict[str, Readers | None]:
    """The smallest tenants come first, so that one with too many readers costs no other its place."""
    found = defaultdict[str, Readers](dict)
    for output in records.of(OutputRecord).values():
        found[tenant_of(output.name)].setdefault(output.pattern, [])
    for each in records.of(SubscriptionRecord).values():
        if not is_internal(each.pattern):
            found[tenant_of(each.name)].setdefault(each.pattern, []).append(durable_queue(each.name, each.pattern).name)
    told: dict[str, Readers | None] = dict.fromkeys(found)
    room = _MOST_BYTES
    for size, tenant in sorted((len(str(readers).encode()), tenant) for tenant, readers in found.items()):
        if len(found[tenant]) <= _MOST_PATTERNS and size <= room:
            told[tenant], room = found[tenant], room - size
    return told


def audiences(by_tenant: Mapping[str, Readers | None] | None) -> Callable[[str], Audience]:
    """Equal for two streams of a tenant only if no reader tells them apart. With unknown readers, each is by itself."""

    @lru_cache(_STREAMS_REMEMBERED)
    def audience_of(stream: str) -> Audience:
        readers = None if by_tenant is None else by_tenant.get(tenant_of(stream), {})
        if readers is None or is_internal(stream):
            return Audience((stream,), None)
        patterns = tuple(sorted(pattern for pattern in readers if matches(pattern, stream)))
        return Audience(patterns, frozenset(queue for pattern in patterns for queue in readers[pattern]))

    return audience_of
