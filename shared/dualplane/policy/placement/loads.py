"""What a stream asks of a worker, what a worker can do, and what it already carries."""

import hashlib
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dualplane.policy.batching.throughput import frames_per_s
from dualplane.policy.cluster.membership import Member, Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.streams.tiles import expected_tiles
from dualplane.policy.tenancy.guarantees import CPU
from dualplane.schemas.api.jobs import ContainerWork
from dualplane.schemas.control.heartbeat import BACKLOG_FRAMES, StreamReport
from dualplane.schemas.names import job_of, tenant_of
from dualplane.schemas.records.cluster import StreamRecord, TenantRecord, TileCost
from dualplane.schemas.records.jobs import JobRecord, JobRun

DRAINING = "is draining"

_NOMINAL_FPS = 1.0
_TILE_BYTES = 15_000.0  # A frame with tiles is sent at full size.
_COSTLY_OPTIONS = {"size", "fit", "fp16", "runtime", "bf16"}
_NO_REPORT = StreamReport(stream="", epoch=0, state="starting")


class Capacity(NamedTuple):
    """How fast one worker is for one kind of stream."""

    frame_cost: float
    """The share of the worker that one frame a second takes."""
    quickest_s: float


class ThermalState(NamedTuple):
    """How hot a worker runs. The lesser of two is the better place for more work."""

    throttled: bool
    temperature_c: float


def capacity(worker: Member, frame_s: Sequence[float], gpu_s: Sequence[float], deadline_s: float) -> Capacity:
    """The times are by device. One that would miss the deadline gets no frames, unless it is the quickest."""
    quickest_s = min(frame_s)
    if quickest_s <= 0:
        return Capacity(0.0, 0.0)
    rates = (
        frames_per_s(device.slots, taken_s, own_s)
        for device, taken_s, own_s in zip(worker.devices, frame_s, gpu_s, strict=True)
        if taken_s <= max(deadline_s, quickest_s)
    )
    return Capacity(1 / sum(rates), quickest_s)


def thermal_states(workers: Sequence[Member]) -> Mapping[str, ThermalState]:
    """Each worker's hottest device. One that reports no temperature is taken to be as warm as the others."""
    reported = {
        worker.name: max(temperatures_c)
        for worker in workers
        if (temperatures_c := [c for device in worker.devices if (c := device.health.temperature_c) is not None])
    }
    usual_c = statistics.fmean(reported.values()) if reported else 0.0
    throttled = {worker.name: any(device.health.throttled for device in worker.devices) for worker in workers}
    return {name: ThermalState(throttled[name], reported.get(name, usual_c)) for name in throttled}


def decoding_cores(ingest: Member) -> float:
    return sum(report.decode_cores or 0.0 for report in ingest.heartbeat.streams)


def _taken_by_decoding(membership: Membership) -> Iterator[tuple[Member, float]]:
    """Each worker, with the share of it that goes to cameras being decoded on the same host's cores."""
    cores, slots = defaultdict[str, float](float), Counter[str]()
    for ingest in membership.alive("ingest"):
        cores[ingest.heartbeat.host] += decoding_cores(ingest)
    workers = membership.alive("worker")
    for worker in workers:
        slots[worker.heartbeat.host] += sum(device.slots for device in worker.devices if device.id == "cpu")
    for worker in workers:
        host = worker.heartbeat.host
        yield worker, min(cores[host] / slots[host], 1.0) * _cpu_share(worker) if cores[host] and slots[host] else 0.0


def _cpu_share(worker: Member) -> float:
    """Of all that the worker can do: on average over the models that it has loaded, or else by slots."""
    known: list[Mapping[str, float]] = [
        {each.id: frames_per_s(each.slots, times_s[each.id], gpu_s[each.id]) for each in worker.devices}
        for identity in worker.models
        if (times_s := worker.times_s(identity)) and (gpu_s := worker.gpu_s(identity))
    ]
    by_slots = {device.id: device.slots for device in worker.devices}
    return statistics.fmean(rates.get(CPU, 0.0) / sum(rates.values()) for rates in known or [by_slots])


def _lent_to_jobs(records: Records, membership: Membership) -> dict[str, float]:
    """The share of each worker that container jobs hold, since a stream should not preempt one without need.

    One GPU counts as the whole worker, since a stream there would take it back.
    """
    runners = {runner.name: runner for runner in membership.alive("runner")}
    cores, gpus = defaultdict[str, float](float), defaultdict[str, set[str]](set)
    for name, run in records.of(JobRun).items() if runners else ():
        runner = runners.get(run.attempt.runner or "") if run.attempt else None
        if run.attempt and runner and (job := records.of(JobRecord).get(name)) and isinstance(job.work, ContainerWork):
            offered = sum(device.slots for device in runner.devices if device.id == CPU)
            cores[runner.heartbeat.host] += job.work.cpus / max(offered, job.work.cpus)
            gpus[runner.heartbeat.host].update(run.attempt.gpus)
    return {
        worker.name: 1.0 if any(device.id in gpus[host] for device in worker.devices) else min(cores[host], 1.0)
        for worker in (membership.alive("worker") if cores else ())
        if (host := worker.heartbeat.host) in cores
    }


@dataclass(frozen=True)
class Demand:
    """What one stream asks of a worker, in frames and bytes a second."""

    tenant: str
    device_types: tuple[str, ...] | None
    """Those that its tenant's ceiling allows, if it goes by type."""
    model_name: str
    model_identity: str
    reserved_fps: float
    """Only a declared rate reserves capacity: a backlog that is being worked off must keep nobody out."""
    expected_fps: float
    measured_fps: float
    """What it sends, as far as its tenant's limits let it."""
    offered_fps: float
    """Lossless frames that wait ask for a turn, even when no more arrive."""
    served_fps: float
    min_fps: float
    has_backlog: bool
    frame_bytes: float
    bytes_per_s: float
    expected_bytes_per_s: float
    """At its declared rate, even while its gate is shut. Until it has sent a frame, as if those were as large as its
    model's others.
    """
    model_names: tuple[str, ...]
    identities: tuple[str, ...]
    """Of all its models."""
    tiles: int
    """How many a frame has. Until one has run, the most that it may have."""
    tile_runs: float
    """What they take, in further runs of its model."""
    tile_cost: TileCost | None
    """None until it is measured."""
    unmeasured: tuple[str, ...]
    """The identities of its later models that have not run for it. Each counts for one object a frame."""
    extra_s: float
    """What a frame takes beyond its model's time."""
    extra_gpu_s: float
    """The part of that which a GPU would spend itself: until one has, all that the later models take."""
    deadline_s: float
    """Infinite for a lossless stream."""
    is_job: bool
    has_guarantee: bool
    """Whether its tenant has a guaranteed share."""

    @property
    def work(self) -> str:
        """As a refusal names it."""
        tiles = f"{self.tiles} tiles" if self.tile_cost else f"up to {self.tiles} tiles"
        return f"{self.model_name} with {tiles}" if self.tiles else self.model_name

    def yields_to(self, other: "Demand") -> bool:
        """A video job makes way for its tenant's streams, and without a guarantee for everyone's."""
        return self.is_job and not other.is_job and (self.tenant == other.tenant or not self.has_guarantee)


@dataclass(frozen=True)
class WorkerLoad:
    """What one worker carries. Loads are shares of the worker, where 1 is all of it."""

    member: Member
    drain_reason: str | None
    """Why its streams should leave it."""
    link_bytes_per_s: float
    reserved: float = 0.0
    expected: float = 0.0
    measured: float = 0.0
    link: float = 0.0
    expected_link: float = 0.0
    streams: int = 0
    lent: float = 0.0
    """To container jobs, which would give way. It is part of `expected`."""

    @property
    def name(self) -> str:
        return self.member.heartbeat.name

    @property
    def unschedulable(self) -> str | None:
        """Why it should be given nothing."""
        return "cannot reach RabbitMQ" if self.member.heartbeat.link_down else self.drain_reason

    @property
    def busiest(self) -> float:
        return max(self.measured, self.link)


def demand_of(stream: StreamRecord, records: Records, membership: Membership, usual_bytes: float) -> Demand | None:
    """None if its model is gone."""
    if (model := records.model_of(stream)) is None:
        return None
    spec, assignment = stream.spec, records.assignment(stream.name)
    owner = membership.find("worker", assignment.worker)
    report = owner.streams.get(stream.name, _NO_REPORT) if owner else _NO_REPORT
    served_fps = report.fps if report.allowed_fps is None else min(report.fps, report.allowed_fps)
    measured_fps = served_fps if report.at_limit else report.fps
    expected_fps = max(spec.declared_fps or _NOMINAL_FPS, measured_fps)
    frame_bytes = report.bytes_per_s / report.fps if report.fps else report.frame_bytes
    models, tile_cost = records.models_of(stream), _tile_cost(stream, report, records) if spec.tiles else None
    tiles = expected_tiles(spec, model.input, tile_cost.frame_size if tile_cost else report.frame_size)
    tile_runs = tile_cost.runs if tile_cost else tiles
    if report.tile_runs is None:  # An old timing may have been unlucky, and nothing corrects it while the stream waits.
        tile_runs = min(tile_runs, tiles)
    unmeasured = (models.get(stage.model) for key, stage in spec.model_stages.items() if not report.stage_s.get(key))
    usual_bytes = tiles * _TILE_BYTES or usual_bytes
    tenant, is_lossless = tenant_of(stream.name), spec.delivery == "lossless"
    tenant_record, is_job = records.of(TenantRecord).get(tenant), bool(job_of(stream.name))
    return Demand(
        tenant=tenant,
        device_types=_allowed_types(tenant_record),
        model_name=model.name,
        model_identity=model.identity,
        reserved_fps=(spec.declared_fps or 0.0) if assignment.admitted_fps is None else assignment.admitted_fps,
        expected_fps=expected_fps,
        measured_fps=measured_fps,
        offered_fps=max(report.fps, spec.min_fps) if is_lossless and report.held else report.fps,
        served_fps=served_fps,
        min_fps=0.0 if is_job else spec.min_fps,
        has_backlog=is_lossless and report.held >= BACKLOG_FRAMES,
        frame_bytes=frame_bytes or usual_bytes,
        bytes_per_s=measured_fps * frame_bytes,
        expected_bytes_per_s=expected_fps * (frame_bytes or usual_bytes),
        model_names=tuple(models),
        identities=tuple(each.identity for each in models.values()),
        tiles=tiles,
        tile_runs=tile_runs,
        tile_cost=tile_cost,
        unmeasured=tuple(each.identity for each in unmeasured if each),
        extra_s=report.extra_s,
        extra_gpu_s=report.gpu_s or sum(report.stage_s.get(stage, 0.0) for stage in spec.model_stages),
        deadline_s=spec.deadline if spec.delivery == "live" else math.inf,
        is_job=is_job,
        has_guarantee=bool(tenant_record and tenant_record.spec.guaranteed),
    )


def _tile_cost(stream: StreamRecord, report: StreamReport, records: Records) -> TileCost | None:
    """What an earlier worker measured holds until the stream is edited."""
    if report.frame_size and report.tile_runs is not None:
        return TileCost(frame_size=report.frame_size, runs=report.tile_runs)
    return None if records.is_edited_since_assigned(stream.name) else records.assignment(stream.name).tile_cost


def cost_key(stream: StreamRecord, records: Records) -> str:
    """Changes with whatever decides the time and memory that one of the stream's frames takes."""
    models, spec = records.models_of(stream), stream.spec
    uses = {"model": spec.model} | {key: stage.model for key, stage in spec.model_stages.items()}
    work = {
        key: (model.sha256, model.decoder, model.options.model_dump(include=_COSTLY_OPTIONS))
        for key, name in uses.items()
        if (model := models.get(name))
    }
    tiles = repr((spec.tile_settings, spec.has_moving_tiles, spec.max_side)) if spec.tiles else ""
    return hashlib.sha256((repr(work) + tiles).encode()).hexdigest()[:16]


def _allowed_types(tenant: TenantRecord | None) -> tuple[str, ...] | None:
    if tenant is None or not isinstance(tenant.spec.ceiling, dict):
        return None
    return tuple(device_type for device_type, count in tenant.spec.ceiling.items() if count)


def is_draining(member: Member, records: Records) -> bool:
    return member.heartbeat.leaving or records.is_drained(member.name)


def _brokers_reached(member: Member) -> set[str]:
    return {lane.broker for lane in member.heartbeat.lanes if lane.up}


def _drain_reason(member: Member, records: Records, within_reach: set[str]) -> str | None:
    if is_draining(member, records):
        return DRAINING
    unreached = sorted(within_reach - _brokers_reached(member)) if member.heartbeat.lanes else []
    return f"cannot reach the broker {unreached[0]}" if unreached else None


def usual_frame_bytes(records: Records, workers: Iterable[Member]) -> dict[str, float]:
    """The mean size of a frame without tiles, by model."""
    sizes = defaultdict[str, list[float]](list)
    for report in (report for worker in workers for report in worker.heartbeat.streams):
        stream = records.of(StreamRecord).get(report.stream)
        if report.fps and report.bytes_per_s and stream and not stream.spec.tiles:
            sizes[stream.spec.model].append(report.bytes_per_s / report.fps)
    return {model: statistics.fmean(known) for model, known in sizes.items()}


def empty_workers(records: Records, membership: Membership, link_of: Callable[[Member], float]) -> Iterator[WorkerLoad]:
    """Each living worker without its streams. `link_of` gives the bytes a second that it can receive."""
    # The most that one worker reaches, rather than all together, which none might.
    within_reach = max(map(_brokers_reached, membership.alive("worker")), key=len, default=set[str]())
    lent_by_worker = _lent_to_jobs(records, membership)
    for member, taken in _taken_by_decoding(membership):
        drain_reason, lent = _drain_reason(member, records, within_reach), lent_by_worker.get(member.name, 0.0)
        # The event loop receives and answers, which a model's service time leaves out.
        loop = member.heartbeat.chores and member.heartbeat.chores * _cpu_share(member)
        yield WorkerLoad(member, drain_reason, link_of(member), taken, taken + loop + lent, measured=loop, lent=lent)
