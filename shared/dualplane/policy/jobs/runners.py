"""The runners: what each has, what streams on the same host take of that, and the room that is left for jobs."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from dualplane.policy.cluster.membership import Member, Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.jobs.active import MILLI, RUNNER
from dualplane.policy.jobs.backfill import Booking, MayUse, QueuePass
from dualplane.policy.jobs.hosts import ClusterState, Host
from dualplane.policy.jobs.queue import Needs, QueuedJob, Rules, best_matched_first
from dualplane.policy.jobs.reconciliation import orphans
from dualplane.policy.placement.pool import Pool
from dualplane.policy.tenancy.entitlements import Tenancy
from dualplane.policy.tenancy.guarantees import CPU
from dualplane.schemas.names import job_of, tenant_of
from dualplane.schemas.records.cluster import StreamRecord

_HEADROOM = 1.25
"""Streams get slower beside a job. Without this, the job would be preempted as soon as it had started."""


@dataclass
class StreamNeed:
    """The cores and GPUs that some streams need."""

    cores: float = 0.0
    gpus: set[str] = field(default_factory=set)
    """Their ids. A worker spreads a stream over all its GPUs, so one stream needs them all."""

    def add(self, cores: float, gpus: Collection[str] = ()) -> None:
        self.cores += cores
        self.gpus.update(gpus)


@dataclass
class StreamsOnHost:
    """The streams on one host. Each of the first three needs includes the next."""

    present: StreamNeed = field(default_factory=StreamNeed)
    """No job is started in this."""
    admitted: StreamNeed = field(default_factory=StreamNeed)
    """Declared rates, which were promised. Jobs that borrow give way to this."""
    guaranteed: StreamNeed = field(default_factory=StreamNeed)
    """All jobs give way to this."""
    by_tenant: defaultdict[str, StreamNeed] = field(default_factory=lambda: defaultdict(StreamNeed))
    """What streams send, declared or not. A tenant's jobs also give way to its own."""
    workers_gpus: set[str] = field(default_factory=set)
    videos_gpus: set[str] = field(default_factory=set)
    used: defaultdict[tuple[str, str], float] = field(default_factory=lambda: defaultdict(float))
    """The part of each device that is in use, and of `cpu` the cores. By tenant and the device's id."""


def _streams_on(hosts: Collection[str], records: Records, membership: Membership) -> dict[str, StreamsOnHost]:
    found = {host: StreamsOnHost() for host in hosts}
    workers = [each for each in membership.alive("worker") if each.heartbeat.host in found]
    ingests = [each for each in membership.alive("ingest") if each.heartbeat.host in found]
    for worker in workers:
        _add_worker(found[worker.heartbeat.host], worker)
    if not records.of(StreamRecord) or not (workers or ingests):
        return found
    tenancy = Tenancy(Pool(records, membership), records, membership)
    covered = _covered_by_guarantees(tenancy)
    for stream, (name, demand) in tenancy.pool.placed.items():
        worker = tenancy.pool.workers[name].member
        if (here := found.get(worker.heartbeat.host)) is None:
            continue
        gpus = _gpus_of(worker)
        if job_of(stream):  # It would take any number of cores, and is no more urgent than a container.
            here.videos_gpus.update(gpus)
            continue
        cost, slots = tenancy.frame(demand, name).compute, sum(device.slots for device in worker.devices)
        share = min(cost * demand.expected_fps, 1.0)
        declared = min(cost * (demand.reserved_fps or demand.expected_fps), 1.0)
        part = covered[demand.tenant]
        here.present.add(share * slots, gpus)
        if demand.reserved_fps or part:
            here.admitted.add(declared * slots * (1.0 if demand.reserved_fps else part), gpus)
        sent = min(cost * demand.measured_fps, 1.0)
        here.by_tenant[demand.tenant].add(sent * slots, gpus if sent else ())
        if part:
            here.guaranteed.add(declared * slots * part, gpus)
        for device in worker.devices:
            here.used[demand.tenant, device.id] += share * (device.slots if device.id == CPU else 1)
    for ingest in ingests:
        _add_decoding(found[ingest.heartbeat.host], ingest, covered)
    return found


def _covered_by_guarantees(tenancy: Tenancy) -> defaultdict[str, float]:
    """The part of each tenant's streams, from 0 to 1."""
    asked, covered = defaultdict[str, float](float), defaultdict[str, float](float)
    for stream, (worker, demand) in tenancy.pool.placed.items():
        if not job_of(stream):
            share = tenancy.frame(demand, worker).compute * (demand.reserved_fps or demand.expected_fps)
            asked[demand.tenant] += min(share, 1.0) * tenancy.capacity.by_worker[worker]
    for tenant, share in asked.items():
        guaranteed = tenancy.guaranteed_share(tenant)
        covered[tenant] = guaranteed and guaranteed / max(share, guaranteed)
    return covered


def _gpus_of(worker: Member) -> list[str]:
    return [device.id for device in worker.devices if device.id != CPU]


def _add_worker(here: StreamsOnHost, worker: Member) -> None:
    """A stream is not placed until its model has loaded, which a job that fills the GPU would prevent."""
    here.workers_gpus.update(_gpus_of(worker))
    for report in worker.heartbeat.models:
        if report.state == "loading" or report.lacks_memory:
            here.present.add(0.0, _gpus_of(worker))
        if report.lacks_memory:
            here.admitted.add(0.0, _gpus_of(worker))


def _add_decoding(here: StreamsOnHost, ingest: Member, covered: defaultdict[str, float]) -> None:
    for report in ingest.heartbeat.streams:
        if report.decode_cores and not job_of(report.stream):
            here.present.add(report.decode_cores)
            here.admitted.add(report.decode_cores)
            here.by_tenant[tenant_of(report.stream)].add(report.decode_cores)
            here.guaranteed.add(report.decode_cores * covered[tenant_of(report.stream)])


@dataclass(eq=False)
class RunningJob:
    """A container job on a runner. It is `leaving` once it has been told to stop."""

    job: QueuedJob
    runner: str
    kind: str
    gpus: tuple[str, ...]
    started_at: float
    leaving: bool = False


@dataclass
class RunnerBox:
    """A runner, its jobs, and the room that it has for more."""

    name: str
    gpus: dict[str, str] = field(default_factory=dict)
    """The kind of each that works, by its id."""
    millicores: int = 0
    memory_bytes: int = 0
    streams: StreamsOnHost = field(default_factory=StreamsOnHost)
    closed: str | None = None
    """Why it is given no new job."""
    is_silent: bool = False
    """Then all that it is known to have is what its jobs hold."""
    running: list[RunningJob] = field(default_factory=list)

    @property
    def millicores_for_jobs(self) -> int:
        return max(self.millicores - math.ceil(self.streams.present.cores * _HEADROOM * MILLI), 0)

    def add(self, running: RunningJob) -> None:
        self.running.append(running)
        if self.is_silent:
            self.gpus |= dict.fromkeys(running.gpus, running.kind)
            self.millicores += running.job.needs.millicores

    def free_gpus(self, kind: str) -> list[str]:
        taken = self.streams.present.gpus.union(*(each.gpus for each in self.running))
        free = (gpu for gpu, its_kind in self.gpus.items() if its_kind == kind and gpu not in taken)
        return sorted(free, key=lambda gpu: gpu in self.streams.workers_gpus)  # Streams may yet want those.

    def gpus_for_jobs(self) -> dict[str, int]:
        """By kind: those that they hold, and those that they may take."""
        counts = Counter({kind: len(self.free_gpus(kind)) for kind in set(self.gpus.values())})
        for each in self.running:
            if each.gpus:
                counts[each.kind] += len(each.gpus)
        return dict(sorted(counts.items()))

    def could_hold(self, job: QueuedJob, kind: str) -> bool:
        """If it had no other job, and no streams."""
        gpus = sum(its_kind == kind for its_kind in self.gpus.values())
        asks = job.needs
        return asks.gpus <= gpus and asks.millicores <= self.millicores and asks.memory_bytes <= self.memory_bytes

    def streams_leave_room(self, job: QueuedJob, kind: str) -> bool:
        gpus = sum(its_kind == kind and gpu not in self.streams.present.gpus for gpu, its_kind in self.gpus.items())
        return job.needs.gpus <= gpus and job.needs.millicores <= self.millicores_for_jobs


def runner_boxes(records: Records, membership: Membership) -> dict[str, RunnerBox]:
    runners = membership.alive(RUNNER)
    streams = _streams_on({runner.heartbeat.host for runner in runners}, records, membership)
    boxes = {}
    for runner in runners:
        working = [device for device in runner.heartbeat.devices if device.slots and not device.fault]
        boxes[runner.name] = RunnerBox(
            runner.name,
            gpus={device.id: device.name for device in working if device.id != CPU},
            millicores=sum(device.slots for device in working if device.id == CPU) * MILLI,
            memory_bytes=runner.heartbeat.memory_bytes,
            streams=streams[runner.heartbeat.host],
            closed=_why_closed(runner, records),
        )
    return boxes


def _why_closed(runner: Member, records: Records) -> str | None:
    if runner.heartbeat.leaving:
        return "is shutting down; start it again"
    if runner.has_name_clash:
        return "has the name of another runner; rename one"
    if runner.heartbeat.link_down:
        return "cannot reach Docker; see `dualplane status`"
    # Which devices such a container holds is no longer on record.
    if orphan := next((report for report in orphans(runner, records) if report.state != "ended"), None):
        return f"still has a container of the former job {orphan.job}; wait for it to end, or remove it"
    return None


class RunnerPool:
    """The runners as the queue's hosts, which have one kind of GPU each.

    A runner with several kinds is several hosts, each without the cores and memory that the others' jobs hold. That
    is counted only once, so a pool with such runners serves for one round.
    """

    def __init__(self, boxes: Iterable[RunnerBox], now: float) -> None:
        self._boxes: dict[str, RunnerBox] = {}
        self._hosts_of = defaultdict[str, list[str]](list)
        self._rooms = defaultdict[str, list[tuple[RunnerBox, Needs]]](list)
        self._host_by_job: dict[str, str] = {}
        hosts = [host for box in boxes for host in self._add(box)]
        self._shut = {name for name, box in self._boxes.items() if box.closed}
        self._closed = self._shut.copy()
        """With the hosts that are kept for an owner, or have less room than `_cluster` knows."""
        self._is_settled = True
        self._cluster = ClusterState(hosts)
        for name, box in self._boxes.items():
            for each in (each for each in box.running if self._host_by_job[each.job.id] == name):
                self._cluster.occupy(each.job, name, each.started_at)
                if each.leaving:
                    self.note_leaving(each, now)

    def start(self, queue: Iterable[QueuedJob], may_use: MayUse, rules: Rules, now: float) -> Iterator[RunningJob]:
        """Each is on its box before `may_use` is asked about the next."""
        for job, host, *_ in QueuePass(self._cluster, now, rules, may_use, self._closed).starts(queue):
            box, kind = self._boxes[host.name], host.kind_for(job)
            box.running.append(RunningJob(job, box.name, kind, tuple(box.free_gpus(kind)[: job.needs.gpus]), now))
            self._host_by_job[job.id] = host.name
            if len(siblings := self._hosts_of[box.name]) > 1:
                self._closed.update(name for name in siblings if name != host.name)
                self._is_settled = False
            yield box.running[-1]

    def forecast(self, queue: Iterable[QueuedJob], may_use: MayUse, rules: Rules, now: float) -> dict[str, Booking]:
        return QueuePass(self._cluster, now, rules, may_use, self._shut).forecast(queue)

    def matched(self, queues: Mapping[str, Sequence[QueuedJob]]) -> Mapping[str, Sequence[QueuedJob]]:
        """Each tenant's queue, in the order that suits the kinds that have room now."""
        if len(speeds := self._cluster.speeds()) < 2 or self.is_full():
            return queues
        free_kinds = functools.cache(self._cluster.free_kinds)
        return {tenant: best_matched_first(queue, free_kinds, speeds) for tenant, queue in queues.items()}

    def note_leaving(self, running: RunningJob, now: float) -> None:
        self._cluster.release(running.job.id)
        self._cluster.occupy(running.job._replace(run_s={running.kind: 0.0}), self._host_by_job[running.job.id], now)

    def remove(self, running: RunningJob) -> None:
        self._boxes[self._host_by_job.pop(running.job.id)].running.remove(running)
        self._cluster.release(running.job.id)

    def rooms(self, kind: str) -> list[tuple[RunnerBox, Needs]]:
        """The open runners with that kind, and what each would have for jobs if it had none."""
        return self._rooms[kind]

    def close(self, box: RunnerBox) -> None:
        self._closed.update(self._hosts_of[box.name])

    def open_all(self) -> None:
        self._closed = self._shut.copy()

    def is_full(self) -> bool:
        return self._cluster.is_full()

    def is_settled(self) -> bool:
        """Otherwise a job may be waiting only because its room was last counted before this round's starts."""
        return self._is_settled

    def _add(self, box: RunnerBox) -> Iterator[Host]:
        kinds = box.gpus_for_jobs() or {CPU: 0}
        first = next(iter(kinds))
        for kind, gpus in ({CPU: 0} | kinds).items() if not box.closed else ():
            self._rooms[kind].append((box, Needs(gpus, box.millicores_for_jobs, box.memory_bytes)))
        for kind, gpus in kinds.items():
            name, millicores, memory_bytes = f"{box.name}/{kind}", box.millicores_for_jobs, box.memory_bytes
            for each in box.running:
                if kind == (each.kind if each.gpus else first):
                    self._host_by_job[each.job.id] = name
                else:
                    millicores -= each.job.needs.millicores
                    memory_bytes -= each.job.needs.memory_bytes
            self._boxes[name] = box
            self._hosts_of[box.name].append(name)
            yield Host(name, kind, gpus, millicores, memory_bytes, takes_cpu_jobs=kind == first)
