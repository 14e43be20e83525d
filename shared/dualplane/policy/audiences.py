"""Which streams are read by the same durable subscriptions and outputs, and so may share a message of results."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache

from dualplane.policy.records import Records
from dualplane.schemas.names import is_internal, matches, name_of
from dualplane.schemas.records import OutputRecord, SubscriptionRecord

_MOST_PATTERNS = 256  # Nothing large may cross NATS.
_STREAMS_REMEMBERED = 10_000


def selective_patterns(records: Records) -> list[str] | None:
    """Those that take only some of a tenant's streams, or None if they are too many to tell."""
    readers: list[SubscriptionRecord | OutputRecord] = [
        *records.of(SubscriptionRecord).values(),
        *records.of(OutputRecord).values(),
    ]
    patterns = {each.pattern for each in readers if name_of(each.pattern) != "*" and not is_internal(each.pattern)}
    return sorted(patterns) if len(patterns) <= _MOST_PATTERNS else None


def audiences(patterns: Sequence[str] | None) -> Callable[[str], Hashable]:
    """Equal for two streams of a tenant only if no reader tells them apart. Without patterns, each is by itself."""

    @lru_cache(_STREAMS_REMEMBERED)
    def audience_of(stream: str) -> Hashable:
        if patterns is None or is_internal(stream):
            return stream
        return tuple(pattern for pattern in patterns if matches(pattern, stream))

    return audience_of
