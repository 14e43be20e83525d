"""Builds the status from the stored records and the last heartbeats. Pure, and needs no scheduler."""

from collections import Counter
from collections.abc import Sequence

from dualplane.gateway.problems import find_problems
from dualplane.gateway.site_plan import tenants
from dualplane.policy.leadership import leader
from dualplane.policy.loads import is_draining
from dualplane.policy.placement import Pool
from dualplane.policy.records import Records
from dualplane.policy.roster import Member, Roster
from dualplane.policy.tenancy import Tenancy
from dualplane.schemas.control import StreamReport
from dualplane.schemas.jobs import Job
from dualplane.schemas.names import is_internal, tenant_of
from dualplane.schemas.queues import durable_queue
from dualplane.schemas.records import ModelRecord, ProfileRecord, StreamRecord, SubscriptionRecord
from dualplane.schemas.status import (
    Latency,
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


def build_status(records: Records, roster: Roster, own_problems: Sequence[Problem], jobs: Sequence[Job] = ()) -> Status:
    pool = Pool(records, roster)
    tenancy = Tenancy(pool, records, roster)
    streams = [
        _stream(stream, records, roster)
        for name, stream in sorted(records.of(StreamRecord).items())
        if not is_internal(name)
    ]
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
        subscriptions=[
            SubscriptionStatus(name=name, pattern=record.pattern, queue=durable_queue(name, record.pattern).name)
            for name, record in sorted(records.of(SubscriptionRecord).items())
            if not is_internal(name)
        ],
        jobs=list(jobs),
        problems=[*own_problems, *find_problems(records, roster, workers, streams)],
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


def tenant_view(status: Status, tenant: str) -> Status:
    """Nothing of other tenants, and nothing of the machines."""
    streams = [stream for stream in status.streams if tenant_of(stream.name) == tenant]
    subjects = {f"stream {stream.name}" for stream in streams}
    return Status(
        workers=[],
        services=[],
        streams=streams,
        models=status.models,
        tenants=[each for each in status.tenants if each.name == tenant],
        subscriptions=[each for each in status.subscriptions if tenant_of(each.name) == tenant],
        jobs=[job for job in status.jobs if job.tenant == tenant],
        problems=[problem for problem in status.problems if problem.subject in subjects],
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


def _stream(stream: StreamRecord, records: Records, roster: Roster) -> StreamStatus:
    assignment = records.assignment(stream.name)
    ingest = roster.find("ingest", assignment.ingest)
    source = ingest.streams.get(stream.name) if ingest and roster.is_heard(ingest) else None
    target = roster.find("worker", assignment.move.target) if assignment.move else None
    worker = target if target and target.runs(stream.name) else roster.find("worker", assignment.worker)
    report = worker.streams.get(stream.name) if worker and roster.is_heard(worker) else None
    if assignment.worker is None:
        state = "paused" if assignment.paused else "refused" if assignment.refused else "waiting"
        reason = assignment.reason
    elif report is None or report.state != "running":
        state, reason = "starting", report.reason if report else None
    elif stream.spec.source is not None and stream.spec.source == assignment.finished_source:
        state, reason = "running" if report.held else "finished", report.reason
    else:
        state, reason = (
            "running",
            report.reason or assignment.reason or _source_trouble(stream, source, roster),
        )
    latency_ms = report.latency_ms if report else None
    return StreamStatus(
        name=stream.name,
        model=stream.spec.model,
        delivery=stream.spec.delivery,
        state=state,
        reason=reason,
        worker=assignment.worker,
        moving_to=assignment.move.target if assignment.move else None,
        moves=list(assignment.moves),
        ingest=assignment.ingest,
        camera=source.camera if source else None,
        fps=report.fps if report else 0.0,
        allowed_fps=report.allowed_fps if report else None,
        at_limit=report.at_limit if report else False,
        outcomes=report.outcomes if report else {},
        reasons=(report.reasons if report else None) or {},
        deadline_ms=round(1000 * stream.spec.deadline, 3) if stream.spec.delivery == "live" else None,
        latency_ms=Latency(p50=latency_ms[0], p99=latency_ms[1]) if latency_ms else None,
    )


def _source_trouble(stream: StreamRecord, report: StreamReport | None, roster: Roster) -> str | None:
    if stream.spec.source is not None and not roster.alive("ingest"):
        return "no ingest service is running to read its source; start one"
    return report.reason if report else None
