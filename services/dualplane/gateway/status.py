"""Builds the status from the stored records and the last heartbeats. Pure, and needs no scheduler."""

from collections import Counter
from collections.abc import Iterator, Sequence

from dualplane.gateway.site_plan import tenants
from dualplane.policy.capacity import decoding_cores
from dualplane.policy.leadership import leader
from dualplane.policy.loads import is_draining
from dualplane.policy.placement import ADMISSION_LIMIT, Pool
from dualplane.policy.records import Records
from dualplane.policy.roster import Member, Roster
from dualplane.schemas.control import StreamReport
from dualplane.schemas.names import is_internal, tenant_of
from dualplane.schemas.queues import durable_queue
from dualplane.schemas.records import ModelRecord, ProfileRecord, StreamRecord, SubscriptionRecord, TenantRecord
from dualplane.schemas.status import (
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


def build_status(records: Records, roster: Roster, own_problems: Sequence[Problem]) -> Status:
    pool = Pool(records, roster)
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
        tenants=[
            TenantStatus(
                name=name,
                guaranteed=share
                if isinstance(
                    share := records.of(TenantRecord).get(name, TenantRecord(name=name)).spec.guaranteed, float
                )
                else 0.0,
                streams=stream_counts[name],
            )
            for name in tenants(records)
        ],
        subscriptions=[
            SubscriptionStatus(name=name, pattern=record.pattern, queue=durable_queue(name, record.pattern).name)
            for name, record in sorted(records.of(SubscriptionRecord).items())
        ],
        problems=[*own_problems, *_absences(roster), *_overloads(roster, workers), *_troubles(streams)],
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
        state, reason = "refused" if assignment.refused else "waiting", assignment.reason
    elif report is None or report.state != "running":
        state, reason = "starting", report.reason if report else None
    elif stream.spec.source is not None and stream.spec.source == assignment.finished_source:
        state, reason = "running" if report.held else "finished", report.reason
    else:
        state, reason = (
            "running",
            report.reason or assignment.reason or _source_trouble(stream, source, roster),
        )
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
        outcomes=report.outcomes if report else {},
    )


def _source_trouble(stream: StreamRecord, report: StreamReport | None, roster: Roster) -> str | None:
    if stream.spec.source is not None and not roster.alive("ingest"):
        return "no ingest service is running to read its source; start one"
    return report.reason if report else None


def _absences(roster: Roster) -> Iterator[Problem]:
    if not roster.alive("scheduler"):
        yield Problem(subject="scheduler", message="none is running, so no stream can be placed; start one")
    if not roster.alive("migrator"):
        yield Problem(subject="migrator", message="none is running, so no stream can be moved or drained; start one")
    for member in roster.members():
        subject = f"{member.heartbeat.role} {member.name}"
        if member.has_twin:
            yield Problem(subject=subject, message="two processes have this name; give each its own DUALPLANE_NAME")
        if roster.is_heard(member):
            yield from (Problem(subject=subject, message=message) for message in member.heartbeat.problems)
        else:
            yield Problem(subject=subject, message="it has gone silent; check the process and its link to NATS")


def _overloads(roster: Roster, workers: list[WorkerStatus]) -> Iterator[Problem]:
    for ingest in roster.alive("ingest"):
        if (cores := decoding_cores(ingest)) > ADMISSION_LIMIT * ingest.heartbeat.cores:
            message = (
                f"decoding takes {cores:.1f} of its {ingest.heartbeat.cores} cores; use sub-streams, or add an ingest"
            )
            yield Problem(subject=f"ingest {ingest.name}", message=message)
    for worker in workers:
        if worker.load > 1.1:  # A lossless backlog rightly keeps it near 1.
            message = f"its streams ask for {worker.load:.0%} of its time; lower their rates, or add a worker"
            yield Problem(subject=f"worker {worker.name}", message=message)
        if worker.link_load > 1.1:
            message = f"its streams ask for {worker.link_load:.0%} of its lanes; shrink their frames, or add a lane"
            yield Problem(subject=f"worker {worker.name}", message=message)


def _troubles(streams: list[StreamStatus]) -> Iterator[Problem]:
    for stream in streams:
        if stream.reason:
            yield Problem(subject=f"stream {stream.name}", message=stream.reason)
        if stream.allowed_fps is not None and stream.allowed_fps < stream.fps:
            slowed = f"it is slowed to {stream.allowed_fps:.1f} of {stream.fps:.1f} frames/s"
            message = f"{slowed}, because its worker is overloaded; add capacity, or raise its priority"
            yield Problem(subject=f"stream {stream.name}", message=message)
