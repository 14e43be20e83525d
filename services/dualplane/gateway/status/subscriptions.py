"""Each durable subscription's backlog and reader, and the problem of one that fills up. Pure."""

from collections.abc import Iterator, Mapping, Sequence

from dualplane.gateway.auth.ownership import SubscriptionOwner, owner_of
from dualplane.gateway.fixes import delete_command, read_command
from dualplane.policy.cluster.records import Records
from dualplane.runtime.data.plane import QueueContents
from dualplane.schemas.api.causes import SUBSCRIPTION
from dualplane.schemas.api.status import Problem, StreamStatus, SubscriptionStatus
from dualplane.schemas.names import is_internal, matches, tenant_of
from dualplane.schemas.records.cluster import SubscriptionRecord
from dualplane.schemas.wire.queues import durable_queue
from dualplane.schemas.wire.reasons import HELD_BACK, LOSES_RESULTS

_NOTABLE_FILL = 0.5
_NOTABLE_FILL_UNREAD = 0.25


def subscription_statuses(
    records: Records, backlogs: Mapping[str, Sequence[QueueContents]]
) -> list[SubscriptionStatus]:
    return [
        _status(record, owner_of(record, records), backlogs.get(name, ()))
        for name, record in sorted(records.of(SubscriptionRecord).items())
        if not is_internal(name)
    ]


def subscription_problems(
    subscriptions: Sequence[SubscriptionStatus], streams: Sequence[StreamStatus]
) -> Iterator[Problem]:
    refused = [stream.name for stream in streams if stream.reason in (HELD_BACK, LOSES_RESULTS)]
    refusers = {stream: _refusers(stream, subscriptions) for stream in refused}
    for each in subscriptions:
        hit, fill = [stream for stream in refused if each.name in refusers[stream]], each.fill or 0.0
        if hit or fill >= 1:
            harm = "so it holds back lossless streams and loses live results"
            yield _problem(each, f"it is full, with {_backlog(each)}, {harm}", hit)
        elif fill >= (_NOTABLE_FILL if each.has_reader else _NOTABLE_FILL_UNREAD):
            harm = "Once full, it holds back lossless streams and loses live results"
            yield _problem(each, f"it is {int(100 * fill)}% full, with {_backlog(each)}. {harm}", [])


def _status(
    record: SubscriptionRecord, owner: SubscriptionOwner | None, brokers: Sequence[QueueContents]
) -> SubscriptionStatus:
    queue, shown = durable_queue(record.name, record.pattern).name, owner.shown if owner else None
    if not brokers:
        return SubscriptionStatus(name=record.name, pattern=record.pattern, queue=queue, owner=shown)
    sized = [(each.waiting_bytes, each.max_bytes) for each in brokers if each.waiting_bytes is not None]
    return SubscriptionStatus(
        name=record.name,
        pattern=record.pattern,
        queue=queue,
        owner=shown,
        backlog=sum(each.waiting + each.unacknowledged for each in brokers),
        backlog_bytes=sum(size for size, _ in sized) if sized else None,
        # Each broker has a bound of its own, so the fullest counts.
        fill=max((min(size / max(bound, 1), 1.0) for size, bound in sized), default=None),
        has_reader=any(each.has_consumer for each in brokers),
        reader_host=next(filter(None, (each.consumer_host for each in brokers)), None),
    )


def _refusers(stream: str, subscriptions: Sequence[SubscriptionStatus]) -> list[str]:
    """A worker is not told which queue refused, and a broker tells sizes some seconds late, or not at all."""
    possible = [each for each in subscriptions if each.backlog != 0 and matches(each.pattern, stream)]
    return [each.name for each in possible if each.fill == 1 or len(possible) == 1]


def _backlog(subscription: SubscriptionStatus) -> str:
    if subscription.backlog is None:
        return "a backlog that the broker has not told"
    reader = "a reader that is behind" if subscription.has_reader else "no reader"
    return f"{subscription.backlog:,} messages unread and {reader}"


def _problem(subscription: SubscriptionStatus, message: str, streams: list[str]) -> Problem:
    name, host = subscription.name, subscription.reader_host
    if subscription.has_reader:
        mend = "restart or speed up its reader" + (f" at {host}" if host else "")
    else:
        mend = f"start its reader, read it with {read_command(name, subscription.pattern)}"
    fix = f"{mend}, or discard it with {delete_command('subscription', name, force=True)}"
    return Problem(
        subject=f"subscription {name}",
        message=message,
        fix=fix,
        cause=SUBSCRIPTION,
        tenant=tenant_of(name),
        streams=streams,
        subscription=name,
    )
