"""What a queue holds, from its present count and from RabbitMQ's statistics. No I/O.

Only the statistics have sizes. They are up to 10 s old, and a broker may have them switched off.
"""

from collections.abc import Mapping
from typing import Any

from dualplane.runtime.data.plane import QueueContents, QueueDepth
from dualplane.schemas.wire.queues import Queue


def contents_of(queue: Queue, now: QueueDepth, statistics: Mapping[str, Any]) -> QueueContents:
    policy = statistics.get("effective_policy_definition") or {}
    max_bytes = min(queue.max_bytes, policy.get("max-length-bytes", queue.max_bytes))
    waiting_bytes = None if now.waiting else 0
    if now.waiting and (mean_bytes := _mean_bytes(statistics)):
        waiting_bytes = round(now.waiting * mean_bytes)
        if "max-length" in policy:
            max_bytes = min(max_bytes, round(policy["max-length"] * mean_bytes))
    if not now.has_consumer:
        return QueueContents(now.waiting, waiting_bytes, max_bytes)
    channels = [
        each.get("channel_details") or {} for each in statistics.get("consumer_details", ()) if each.get("active")
    ]
    return QueueContents(
        now.waiting,
        waiting_bytes,
        max_bytes,
        has_consumer=True,
        unacknowledged=statistics.get("messages_unacknowledged") or 0,
        consumer_host=channels[0].get("peer_host") if channels else None,
    )


def _mean_bytes(statistics: Mapping[str, Any]) -> float | None:
    for state in ("_ready", ""):
        if (count := statistics.get(f"messages{state}")) and (size := statistics.get(f"message_bytes{state}")):
            return float(size / count)
    return None
