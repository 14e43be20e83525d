"""The cluster and its durable subscriptions, in metrics. What no broker has told is left out."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import get_args

from prometheus_client import Metric

from dualplane.gateway.health.disks import Disk
from dualplane.gateway.health.probes import RabbitProbe
from dualplane.runtime.service.metrics import counter, gauge, stream_labels
from dualplane.schemas.api.causes import CAUSES
from dualplane.schemas.api.status import Status, SubscriptionStatus, TenantStatus
from dualplane.schemas.control.heartbeat import AlarmKind
from dualplane.schemas.names import tenant_of

_SUBSCRIPTION_GAUGES = (
    ("backlog", "backlog", "Messages of results that no reader has acknowledged."),
    ("backlog_bytes", "backlog_bytes", "The size of the messages that wait on the broker."),
    ("fill_ratio", "fill", "How full it is. At 1 it holds back lossless streams, and loses live results."),
    ("readers", "has_reader", "1 while it has a reader."),
)
_WORKER_STATES = ("up", "draining", "drained", "silent")
_STREAM_STATES = ("waiting", "refused", "paused", "starting", "running", "idle", "stalled", "finished")
_ALARM_KINDS = get_args(AlarmKind)


def gateway_metrics(
    status: Status, brokers: RabbitProbe, disks: list[Disk], http_replies: Counter[int]
) -> Iterator[Metric]:
    # Zeros too, or an alert could not tell "none" from "not scraped".
    workers = {(state,): 0 for state in _WORKER_STATES} | Counter((worker.state,) for worker in status.workers)
    streams = {(tenant.name, state): 0 for tenant in status.tenants for state in _STREAM_STATES}
    streams |= Counter((tenant_of(stream.name), stream.state) for stream in status.streams)
    loads = {(worker.name,): worker.load for worker in status.workers}
    replies = {(str(code),): count for code, count in http_replies.items()}
    yield gauge("workers", "Workers by state.", workers, "state")
    yield gauge("worker_load_ratio", "The share of a worker's time that its streams ask for.", loads, "worker")
    yield gauge("streams", "Streams by state.", streams, "tenant", "state")
    stalled = {stream_labels(stream.name): stream.state == "stalled" for stream in status.streams}
    yield gauge("stream_stalled", "Whether its frames get no answers.", stalled, "tenant", "stream")
    yield gauge("problems", "Problems in the status.", len(status.problems))
    by_cause = {(cause,): 0 for cause in CAUSES} | Counter((problem.cause,) for problem in status.problems)
    yield gauge("problems_by_cause", "Problems in the status, by cause.", by_cause, "cause")
    alarms = {(broker, kind): 0 for broker in brokers.names for kind in _ALARM_KINDS}
    alarms |= Counter((alarm.broker, alarm.kind) for alarm in brokers.alarms)
    yield gauge("broker_alarms", "What is wrong with RabbitMQ, by kind.", alarms, "broker", "kind")
    yield counter("http_requests", "Replies by HTTP status.", replies, "status")
    yield from subscription_metrics(status.subscriptions)
    yield from _tenant_metrics(status.tenants)
    yield from _disk_metrics(disks)


def _disk_metrics(disks: list[Disk]) -> Iterator[Metric]:
    free = {(disk.host, disk.path): disk.free_bytes for disk in disks}
    size = {(disk.host, disk.path): disk.total_bytes for disk in disks if disk.total_bytes}
    warning = {(disk.host, disk.path): disk.filling_below_bytes for disk in disks}
    reserve = {(disk.host, disk.path): disk.full_below_bytes for disk in disks}
    yield gauge("disk_free_bytes", "The room on a disk that services or brokers use.", free, "host", "path")
    yield gauge("disk_size_bytes", "Its size, where that is known.", size, "host", "path")
    yield gauge("disk_warning_bytes", "With less room it counts as filling.", warning, "host", "path")
    yield gauge("disk_reserve_bytes", "With less room it counts as full.", reserve, "host", "path")


def _tenant_metrics(tenants: list[TenantStatus]) -> Iterator[Metric]:
    guaranteed = {(tenant.name,): tenant.guaranteed for tenant in tenants}
    used = {(tenant.name,): tenant.used for tenant in tenants}
    yield gauge("tenant_guaranteed_ratio", "The share of the pool that a tenant is guaranteed.", guaranteed, "tenant")
    yield gauge("tenant_used_ratio", "The share of the pool that a tenant's streams take.", used, "tenant")


def subscription_metrics(subscriptions: Sequence[SubscriptionStatus]) -> Iterator[Metric]:
    for name, field, meaning in _SUBSCRIPTION_GAUGES:
        values = {stream_labels(each.name): getattr(each, field) for each in subscriptions}
        known = {labels: float(value) for labels, value in values.items() if value is not None}
        yield gauge(f"subscription_{name}", meaning, known, "tenant", "subscription")
