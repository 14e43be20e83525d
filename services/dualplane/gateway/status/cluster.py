"""Builds the status from the stored records and the last heartbeats. Pure, and needs no scheduler."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from dualplane.gateway.health.progress import Standstill
from dualplane.gateway.health.services import key_problems, service_problems
from dualplane.gateway.health.streams import StreamCondition, gathered, stream_condition, troubles_of
from dualplane.gateway.state.expected_services import missing_services, record_name
from dualplane.gateway.state.site_plan import tenants
from dualplane.gateway.status.subscriptions import subscription_problems, subscription_statuses
from dualplane.gateway.status.tenant_view import condition_for_tenant, subscription_for_tenant
from dualplane.policy.cluster.leadership import leader
from dualplane.policy.cluster.membership import Member, Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.placement.loads import is_draining
from dualplane.policy.placement.pool import Pool
from dualplane.policy.tenancy.entitlements import Tenancy
from dualplane.policy.tenancy.limits import QueueLimits
from dualplane.runtime.data.plane import QueueContents
from dualplane.schemas.api.causes import NOT_RUNNING, SPOOLING
from dualplane.schemas.api.jobs import Job
from dualplane.schemas.api.status import (
    ModelStatus,
    Problem,
    Profiles,
    ProfileStatus,
    ServiceStatus,
    Status,
    TenantStatus,
    WorkerStatus,
)
from dualplane.schemas.names import is_internal, tenant_of
from dualplane.schemas.records.cluster import ModelRecord, ProfileRecord, ServiceRecord, StreamRecord


class Observations(NamedTuple):
    """What the gateway has seen for itself."""

    problems: Sequence[Problem] = ()
    jobs: Sequence[Job] = ()
    backlogs: Mapping[str, Sequence[QueueContents]] = {}
    standstills: Mapping[str, Standstill] = {}
    blocked: Set[str] = frozenset()
    """Streams whose frames the broker does not take."""


def build_status(
    records: Records, membership: Membership, seen: Observations, now: float, *, for_tenants: bool = False
) -> Status:
    """With every problem, also those that another explains. `for_tenants` words streams and subscriptions for them."""
    pool = Pool(records, membership)
    tenancy, limits = Tenancy(pool, records, membership), QueueLimits(records)
    conditions = [
        stream_condition(stream, records, membership, seen.standstills.get(name))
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


def list_profiles(records: Records) -> Profiles:
    models = sorted(records.of(ModelRecord).items())
    return Profiles(
        profiles=[
            ProfileStatus(
                models=[name for name, model in models if model.identity == profile.identity], profile=profile
            )
            for _, profile in sorted(records.of(ProfileRecord).items())
        ]
    )


def _stream_problems(conditions: Sequence[StreamCondition], held_back: set[str], *, for_tenants: bool) -> list[Problem]:
    """Those that are `held_back` are named in a subscription's problem, with all that follows from it."""
    return gathered(
        trouble
        for each in conditions
        for trouble in troubles_of(each, for_tenants=for_tenants)
        if trouble.stream not in held_back or trouble.cause not in (NOT_RUNNING, SPOOLING)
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
                workers.append(WorkerStatus(**dict(silent), devices=[], load=0.0, link_load=0.0, lanes=[], streams=0))
            else:
                services.append(silent)
    return workers, services


def _state(member: Member, records: Records, membership: Membership) -> str:
    if not membership.is_heard(member):
        return "silent"
    if member.heartbeat.role == "worker" and is_draining(member, records):
        return "draining" if member.streams else "drained"
    if member.heartbeat.role == "scheduler" and leader(records) not in (None, member.name):
        return "standby"
    return "up"


def _service(member: Member, records: Records, membership: Membership) -> ServiceStatus:
    beat = member.heartbeat
    state = _state(member, records, membership)
    return ServiceStatus(
        role=beat.role,
        name=beat.name,
        host=beat.host,
        pid=beat.pid,
        state=state,
        malformed=beat.malformed,
        metrics_url=beat.metrics_url,
    )


def _worker(member: Member, records: Records, membership: Membership, pool: Pool) -> WorkerStatus:
    load = pool.workers.get(member.name)
    return WorkerStatus(
        **_service(member, records, membership).model_dump(),
        devices=member.heartbeat.devices,
        load=round(load.measured, 3) if load else 0.0,
        link_load=round(load.link, 3) if load else 0.0,
        lanes=member.heartbeat.lanes,
        streams=sum(not is_internal(stream) for stream in member.streams) if load else 0,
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
