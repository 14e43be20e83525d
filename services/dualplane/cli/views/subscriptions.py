"""Durable subscriptions as a table."""

from collections.abc import Iterable

from dualplane.cli.output import print_table
from dualplane.schemas.api.status import SubscriptionStatus


def print_subscriptions(subscriptions: Iterable[SubscriptionStatus]) -> None:
    rows = [(s.name, s.pattern, s.queue, s.backlog, _fill(s), _reader(s), s.owner or "none") for s in subscriptions]
    print_table(("SUBSCRIPTION", "PATTERN", "QUEUE", "BACKLOG", "FULL", "READER", "OWNER"), rows)


def _fill(subscription: SubscriptionStatus) -> str | None:
    return None if subscription.fill is None else f"{int(100 * subscription.fill)}%"


def _reader(subscription: SubscriptionStatus) -> str | None:
    if subscription.has_reader is None:
        return None
    return (subscription.reader_host or "connected") if subscription.has_reader else "none"
