"""Builds the status from the stored records and the last heartbeats. Pure, and needs no scheduler."""

from collections import Counter
from collections.abc import Mapping, Sequence

from dualplane.gateway.problems import find_problems
from dualplane.gateway.site_plan import tenants
from dualplane.gateway.stream_status import stream_status
from dualplane.gateway.subscription_status import subscription_problems, subscription_statuses
from dualplane.gateway.troubles import gathered, troubles_of
from dualplane.policy.leadership import leader
from dualplane.policy.loads import is_draining
from dualplane.policy.placement import Pool
from dualplane.policy.records import Records
from dualplane.policy.roster import Member, Roster
from dualplane.policy.tenancy import Tenancy
from dualplane.runtime.data import Contents
from dualplane.schemas.jobs import Job
from dualplane.schemas.names import is_internal, tenant_of
from dualplane.schemas.records import ModelRecord, ProfileRecord, StreamRecord
from dualplane.schemas.status import (
    ModelStatus,
    Problem,
    Profiles,
    ProfileStatus,
    ServiceStatus,
    Status,
    TenantStatus,
    WorkerStatus,
)


def build_status(
    records: Records,
    roster: Roster,
    own_problems: Sequence[Problem],
    jobs: Sequence[Job] = (),
    backlogs: Mapping[str, Sequence[Contents]] | None = None,
) -> Status:
    pool = Pool(records, roster)
    tenancy = Tenancy(pool, records, roster)
    seen = [
        stream_status(stream, records, roster)
        for name, stream in sorted(records.of(StreamRecord).items())
        if not is_internal(name)
    ]
    streams = [stream for stream, _ in seen]
    subscriptions = subscription_statuses(records, backlogs or {})
    filling = list(subscription_problems(subscriptions, streams))
    explained = {stream for problem in filling for stream in problem.streams}
    rest = ((each.model_copy(update={"reason": None}) if each.name in explained else each, lost) for each, lost in seen)
    troubles = (trouble for stream, losses in rest for trouble in troubles_of(stream, losses))
    stream_counts = Counter(tenant_of(stream.name) for stream in streams)
    workers = [
        _worker(member, records, roster, pool) for member in roster.members() if member.heartbeat.role == "worker"
    ]
    return Status(
        workers=workers,
        services=[
            _service(member, records, roster) for member in roster.members() if member.heartbeat.role != "worker"
        ],
        streams=streams,
        models=[_model(model, roster) for _, model in sorted(records.of(ModelRecord).items())],
        tenants=[_tenant(name, tenancy, stream_counts[name]) for name in tenants(records)],
        subscriptions=subscriptions,
        jobs=list(jobs),
        problems=[*own_problems, *find_problems(records, roster, workers), *filling, *gathered(troubles)],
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


def _state(member: Member, records: Records, roster: Roster) -> str:
    if not roster.is_heard(member):
        return "silent"
    if member.heartbeat.role == "worker" and is_draining(member, records):
        return "draining" if member.streams else "drained"
    if member.heartbeat.role == "scheduler" and leader(records) not in (None, member.name):
        return "standby"
    return "up"


def _service(member: Member, records: Records, roster: Roster) -> ServiceStatus:
    beat = member.heartbeat
    state = _state(member, records, roster)
    return ServiceStatus(
        role=beat.role,
        name=beat.name,
        host=beat.host,
        pid=beat.pid,
        state=state,
        malformed=beat.malformed,
        metrics_url=beat.metrics_url,
    )


def _worker(member: Member, records: Records, roster: Roster, pool: Pool) -> WorkerStatus:
    load = pool.workers.get(member.name)
    return WorkerStatus(
        **_service(member, records, roster).model_dump(),
        devices=member.heartbeat.devices,
        load=round(load.measured, 3) if load else 0.0,
        link_load=round(load.link, 3) if load else 0.0,
        lanes=member.heartbeat.lanes,
        streams=sum(not is_internal(stream) for stream in member.streams) if load else 0,
    )


def _tenant(name: str, tenancy: Tenancy, streams: int) -> TenantStatus:
    served = tenancy.served(name)
    return TenantStatus(
        name=name,
        guaranteed=round(tenancy.guaranteed_share(name), 3),
        weight=tenancy.spec(name).weight,
        ceiling=round(tenancy.ceiling_share(name), 3),
        used=round(served.compute, 3),
        bytes_per_s=round(served.bandwidth),
        streams=streams,
    )


def _model(model: ModelRecord, roster: Roster) -> ModelStatus:
    quickest_s = min(roster.measurements(model.identity).values(), default=None)
    return ModelStatus(name=model.name, sha256=model.sha256, service_ms=quickest_s and round(quickest_s * 1000, 2))
