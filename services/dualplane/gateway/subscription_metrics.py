"""Durable subscriptions, in metrics. What no broker has told is left out."""

from collections.abc import Iterator, Sequence

from prometheus_client import Metric

from dualplane.runtime.metrics import gauge, stream_labels
from dualplane.schemas.status import SubscriptionStatus

_GAUGES = (
    ("backlog", "backlog", "Messages of results that no reader has acknowledged."),
    ("backlog_bytes", "backlog_bytes", "The size of the messages that wait on the broker."),
    ("fill_ratio", "fill", "How full it is. At 1 it holds back lossless streams, and loses live results."),
    ("readers", "has_reader", "1 while it has a reader."),
)


def subscription_metrics(subscriptions: Sequence[SubscriptionStatus]) -> Iterator[Metric]:
    for name, field, meaning in _GAUGES:
        values = {stream_labels(each.name): getattr(each, field) for each in subscriptions}
        known = {labels: float(value) for labels, value in values.items() if value is not None}
        yield gauge(f"subscription_{name}", meaning, known, "tenant", "subscription")
