"""Builds the status, the profiles and the usage from records and heartbeats. Pure, and needs no scheduler."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from datetime import date
from typing import NamedTuple

from dualplane.gateway.auth.ownership import owner_of
from dualplane.gateway.fixes import delete_command, read_command
from dualplane.gateway.health.progress import Inactivity
from dualplane.gateway.health.services import key_problems, service_problems
from dualplane.gateway.health.streams import StreamCondition, group_problems, stream_condition, stream_problems
from dualplane.gateway.state.expected_services import missing_services, record_name
from dualplane.gateway.state.site_plan import tenants
from dualplane.gateway.status.tenant_view import condition_for_tenant, subscription_for_tenant
from dualplane.policy.cluster.leadership import leader
from dualplane.policy.cluster.membership import Member, Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.placement.loads import is_draining
from dualplane.policy.placement.pool import Pool
from dualplane.policy.tenancy.entitlements import Tenancy
from dualplane.policy.tenancy.limits import QueueLimits
from dualplane.policy.tenancy.metering import days, total
from dualplane.runtime.data.plane import QueueContents
from dualplane.schemas.api.causes import NOT_RUNNING, SPOOLING, SUBSCRIPTION
from dualplane.schemas.api.jobs import Job
from dualplane.schemas.api.status import (
    ModelStatus,
    Problem,
    Profiles,
    ProfileStatus,
    ServiceStatus,
    Status,
    StreamStatus,
    SubscriptionStatus,
    TenantStatus,
    WorkerStatus,
)
from dualplane.schemas.api.usage import Period, ResourceUsage, UsageReport, UsageRow
from dualplane.schemas.control.heartbeat import ModelTiming
from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.names import is_internal, matches, tenant_of
from dualplane.schemas.records.cluster import (
    ModelRecord,
    ProfileRecord,
    ServiceRecord,
    StreamRecord,
    SubscriptionRecord,
)
from dualplane.schemas.wire.queues import durable_queue
from dualplane.schemas.wire.reasons import HELD_BACK, LOSES_RESULTS

_NOTABLE_FILL = 0.5
_NOTABLE_FILL_UNREAD = 0.25


class Observations(NamedTuple):
    """What the gateway has seen for itself."""

    problems: Sequence[Problem] = ()
    jobs: Sequence[Job] = ()
    backlogs: Mapping[str, Sequence[QueueContents]] = {}
    inactive: Mapping[str, Inactivity] = {}
    blocked: Set[str] = frozenset()
    """Streams whose frames the broker does not take."""
    needs_history: bool = False


def build_status(
    records: Records, membership: Membership, seen: Observations, now: float, *, for_tenants: bool = False
) -> Status:
    """With every problem, also those that another explains. `for_tenants` words streams and subscriptions for them."""
    pool = Pool(records, membership)
    tenancy, limits = Tenancy(pool, records, membership), QueueLimits(records)
    conditions = [
        stream_condition(stream, records, membership, seen.inactive.get(name))
        for name, stream in sorted(records.of(StreamRecord).items())
        if not is_internal(name)
    ]
    subscriptions = subscription_statuses(records, seen.backlogs)
    if for_tenants:
        conditions = [condition_for_tenant(each) for each in conditions]
        subscriptions = [subscription_for_tenant(each) for each in subscriptions]
    streams = [each.status for each in conditions]
    filling = list(subscription_problems(subscriptions, streams))
    held_back = {stream for problem in filling for stream in problem.streams}
    lacking = defaultdict[str, list[str]](list)
    if seen.needs_history:
        lacking["history"] = []
    for each in conditions:
        if each.lacks:
            lacking[each.lacks].append(each.status.name)
    stream_counts = Counter(tenant_of(stream.name) for stream in streams)
    missing = missing_services(records, membership, now)
    workers, services = _services(records, membership, pool, missing)
    return Status(
        workers=workers,
        services=services,
        streams=streams,
        models=[_model(model, membership) for _, model in sorted(records.of(ModelRecord).items())],
        tenants=[_tenant(name, tenancy, limits, stream_counts[name]) for name in tenants(records)],
        subscriptions=subscriptions,
        jobs=list(seen.jobs),
        problems=[
            *seen.problems,
            *service_problems(records, membership, workers, missing, lacking),
            *key_problems(records),
            *filling,
            *_stream_problems(conditions, held_back, for_tenants=for_tenants),
        ],
    )


def list_profiles(records: Records, membership: Membership) -> Profiles:
    models = sorted(records.of(ModelRecord).items())
    profiles = [
        ProfileStatus(
            models=[name for name, model in models if model.identity == each.identity],
            profile=each,
            workers=dict(_timings(each, membership)),
        )
        for _, each in sorted(records.of(ProfileRecord).items())
    ]
    return Profiles(profiles=profiles)


def _timings(profile: ProfileRecord, membership: Membership) -> Iterator[tuple[str, ModelTiming]]:
    for worker in membership.alive("worker"):
        report = worker.models.get(profile.identity)
        for device in worker.devices:
            if device.name == profile.device and device.runtimes and report and device.id in report.devices:
                yield worker.name, report.devices[device.id]


def _stream_problems(conditions: Sequence[StreamCondition], held_back: set[str], *, for_tenants: bool) -> list[Problem]:
    """Those that are `held_back` are named in a subscription's problem, with all that follows from it."""
    return group_problems(
        (each.status.name, problem)
        for each in conditions
        for problem in stream_problems(each, for_tenants=for_tenants)
        if each.status.name not in held_back or problem.cause not in (NOT_RUNNING, SPOOLING)
    )


def _services(
    records: Records, membership: Membership, pool: Pool, missing: Sequence[ServiceRecord]
) -> tuple[list[WorkerStatus], list[ServiceStatus]]:
    """The workers, and the others."""
    missed = {each.name for each in missing}
    members = [
        member
        for member in membership.members()
        if record_name(member) in missed or not membership.is_dead(member.heartbeat.role, member.name)
    ]
    workers = [_worker(each, records, membership, pool) for each in members if each.heartbeat.role == "worker"]
    services = [_service(each, records, membership) for each in members if each.heartbeat.role != "worker"]
    for each in missing:
        if membership.find(each.role, each.service) is None:
            silent = ServiceStatus(
                role=each.role, name=each.service, host=each.host, pid=0, state="silent", malformed=0, metrics_url=None
            )
            if each.role == "worker":
                workers.append(_unheard_worker(silent, records))
            else:
                services.append(silent)
    return workers, services


def _unheard_worker(silent: ServiceStatus, records: Records) -> WorkerStatus:
    drained = records.is_drained(silent.name)
    return WorkerStatus(**dict(silent), devices=[], load=0.0, link_load=0.0, lanes=[], streams=0, drained=drained)


def _state(member: Member, records: Records, membership: Membership) -> str:
    if not membership.is_heard(member):
        return "silent"
    if member.heartbeat.role == "worker" and is_draining(member, records):
        return "draining" if member.streams else "drained"
    if member.heartbeat.role == "scheduler" and leader(records) not in (None, member.name):
        return "standby"
    return "up"


def _service(member: Member, records: Records, membership: Membership) -> ServiceStatus:
    reported = member.heartbeat.model_dump(include={"role", "name", "host", "pid", "malformed", "metrics_url"})
    return ServiceStatus(**reported, state=_state(member, records, membership))


def _worker(member: Member, records: Records, membership: Membership, pool: Pool) -> WorkerStatus:
    load = pool.workers.get(member.name)
    return WorkerStatus(
        **_service(member, records, membership).model_dump(),
        devices=member.heartbeat.devices,
        load=round(load.measured, 3) if load else 0.0,
        link_load=round(load.link, 3) if load else 0.0,
        lanes=member.heartbeat.lanes,
        streams=sum(not is_internal(stream) for stream in member.streams) if load else 0,
        drained=records.is_drained(member.name),
    )


def _tenant(name: str, tenancy: Tenancy, limits: QueueLimits, streams: int) -> TenantStatus:
    served, budget = tenancy.served(name), limits.budgets.get(name)
    return TenantStatus(
        name=name,
        guaranteed=round(tenancy.guaranteed_share(name), 3),
        weight=tenancy.spec(name).weight,
        ceiling=round(tenancy.ceiling_share(name), 3),
        used=round(served.compute, 3),
        bytes_per_s=round(served.bandwidth),
        streams=streams,
        max_queued=budget.memory_bytes if budget else limits.explicit[name],
        max_queued_on_disk=budget.disk_bytes if budget else None,
        max_queued_is_default=budget is not None,
    )


def _model(model: ModelRecord, membership: Membership) -> ModelStatus:
    quickest_s = min(membership.measurements(model.identity).values(), default=None)
    return ModelStatus(name=model.name, sha256=model.sha256, service_ms=quickest_s and round(quickest_s * 1000, 2))


def build_usage(records: Records, period: Period, today: date, sees: Callable[[str], bool]) -> UsageReport:
    until = period.until or today
    since = period.since or until.replace(day=1)
    if since > until:
        raise InvalidInput(f"the period starts on {since}, after its end on {until}; give an earlier day as since")
    parts: defaultdict[tuple[date | None, str], list[ResourceUsage]] = defaultdict(list)
    if not period.by_day:
        parts.update({(None, tenant): [] for tenant in tenants(records)})
    for written, used_by in days(records).items():
        if since <= (day := date.fromisoformat(written)) <= until:
            for tenant, used in used_by.items():
                parts[day if period.by_day else None, tenant].append(used)
    rows = [_usage_row(day, tenant, total(parts[day, tenant])) for day, tenant in sorted(parts) if sees(tenant)]
    return UsageReport(since=since, until=until, rows=rows)


def _usage_row(day: date | None, tenant: str, used: ResourceUsage) -> UsageRow:
    return UsageRow(
        day=day,
        tenant=tenant,
        device_s=round(sum(used.device_s.values()), 6),
        by_device={device: round(seconds, 6) for device, seconds in sorted(used.device_s.items())},
        frames=used.frames,
        bytes=used.bytes,
    )


def subscription_statuses(
    records: Records, backlogs: Mapping[str, Sequence[QueueContents]]
) -> list[SubscriptionStatus]:
    """Each durable subscription's backlog and reader."""
    return [
        _subscription(record, records, backlogs.get(name, ()))
        for name, record in sorted(records.of(SubscriptionRecord).items())
        if not is_internal(name)
    ]


def subscription_problems(
    subscriptions: Sequence[SubscriptionStatus], streams: Sequence[StreamStatus]
) -> Iterator[Problem]:
    refused = [stream.name for stream in streams if stream.reason in (HELD_BACK, LOSES_RESULTS)]
    full = {stream: _full_subscriptions(stream, subscriptions) for stream in refused}
    for each in subscriptions:
        hit, fill = [stream for stream in refused if each.name in full[stream]], each.fill or 0.0
        if hit or fill >= 1:
            harm = "so it holds back lossless streams and loses live results"
            yield _subscription_problem(each, f"it is full, with {_backlog(each)}, {harm}", hit)
        elif fill >= (_NOTABLE_FILL if each.has_reader else _NOTABLE_FILL_UNREAD):
            harm = "Once full, it holds back lossless streams and loses live results"
            yield _subscription_problem(each, f"it is {int(100 * fill)}% full, with {_backlog(each)}. {harm}", [])


def _subscription(record: SubscriptionRecord, records: Records, brokers: Sequence[QueueContents]) -> SubscriptionStatus:
    owner = owner_of(record, records)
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


def _full_subscriptions(stream: str, subscriptions: Sequence[SubscriptionStatus]) -> list[str]:
    """A worker is not told which queue refused, and a broker tells sizes some seconds late, or not at all."""
    possible = [each for each in subscriptions if each.backlog != 0 and matches(each.pattern, stream)]
    return [each.name for each in possible if each.fill == 1 or len(possible) == 1]


def _backlog(subscription: SubscriptionStatus) -> str:
    if subscription.backlog is None:
        return "a backlog that the broker has not told"
    reader = "a reader that is behind" if subscription.has_reader else "no reader"
    return f"{subscription.backlog:,} messages unread and {reader}"


def _subscription_problem(subscription: SubscriptionStatus, message: str, streams: list[str]) -> Problem:
    name, host = subscription.name, subscription.reader_host
    if subscription.has_reader:
        advice = "restart or speed up its reader" + (f" at {host}" if host else "")
    else:
        advice = f"start its reader, read it with {read_command(name, subscription.pattern)}"
    fix = f"{advice}, or discard it with {delete_command('subscription', name, force=True)}"
    return Problem(
        subject=f"subscription {name}",
        message=message,
        fix=fix,
        cause=SUBSCRIPTION,
        tenant=tenant_of(name),
        streams=streams,
        subscription=name,
    )
