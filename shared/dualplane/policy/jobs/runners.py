"""The runners: what each has, what streams on the same host take of that, and the room that is left for jobs."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from dualplane.policy.cluster.membership import Member, Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.jobs.active import MILLI, RUNNER, ContainerJob, RunningJob
from dualplane.policy.jobs.queue import Booking, ClusterState, Host, QueuedJob, Rules, forecast, starts
from dualplane.policy.jobs.reconciliation import orphans
from dualplane.policy.placement.pool import Pool
from dualplane.policy.tenancy.entitlements import Tenancy
from dualplane.policy.tenancy.guarantees import CPU
from dualplane.schemas.names import job_of, tenant_of
from dualplane.schemas.records.cluster import StreamRecord
from dualplane.schemas.records.jobs import Attempt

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
            self.gpus |= dict.fromkeys(running.attempt.gpus, running.kind)
            self.millicores += running.job.queued.millicores

    def free_gpus(self, kind: str) -> list[str]:
        taken = self.streams.present.gpus.union(*(each.attempt.gpus for each in self.running))
        free = (gpu for gpu, its_kind in self.gpus.items() if its_kind == kind and gpu not in taken)
        return sorted(free, key=lambda gpu: gpu in self.streams.workers_gpus)  # Streams may yet want those.

    def gpus_for_jobs(self) -> dict[str, int]:
        """By kind: those that they hold, and those that they may take."""
        counts = Counter({kind: len(self.free_gpus(kind)) for kind in set(self.gpus.values())})
        for each in self.running:
            if each.attempt.gpus:
                counts[each.kind] += len(each.attempt.gpus)
        return dict(sorted(counts.items()))

    def could_hold(self, job: ContainerJob, kind: str) -> bool:
        """If it had no other job, and no streams."""
        gpus = sum(its_kind == kind for its_kind in self.gpus.values())
        asks = job.queued
        return asks.gpus <= gpus and asks.millicores <= self.millicores and asks.memory_bytes <= self.memory_bytes

    def streams_leave_room(self, job: ContainerJob, kind: str) -> bool:
        gpus = sum(its_kind == kind and gpu not in self.streams.present.gpus for gpu, its_kind in self.gpus.items())
        return job.queued.gpus <= gpus and job.queued.millicores <= self.millicores_for_jobs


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


Allows = Callable[[ContainerJob, str, RunnerBox], bool]
"""Whether the job may have that kind there."""


class RunnerPool:
    """The runners as the queue's hosts, which have one kind of GPU each.

    A runner with several kinds is several hosts, each without the cores and memory that the others' jobs hold.
    """

    def __init__(self, boxes: Iterable[RunnerBox], now: float) -> None:
        self._now = now
        self._boxes: dict[str, RunnerBox] = {}
        self._stale: set[str] = set()
        """Hosts that have less room than `_cluster` knows, since a job has started on the same runner."""
        self._cpu_hosts: set[str] = set()
        """One host of each runner, for the jobs without GPUs."""
        hosts, allocations = [], []
        for box in boxes:
            kinds = box.gpus_for_jobs() or {CPU: 0}
            cpu_kind = next(iter(kinds))
            self._cpu_hosts.add(f"{box.name}/{cpu_kind}")
            for kind, gpus in kinds.items():
                name, millicores, memory_bytes = f"{box.name}/{kind}", box.millicores_for_jobs, box.memory_bytes
                for each in box.running:
                    if kind == (each.kind if each.attempt.gpus else cpu_kind):
                        allocations.append((each, name))
                    else:
                        millicores -= each.job.queued.millicores
                        memory_bytes -= each.job.queued.memory_bytes
                self._boxes[name] = box
                hosts.append(Host(name, kind, gpus, millicores, memory_bytes))
        self._cluster = ClusterState(hosts)
        for each, name in allocations:
            job = each.job.queued
            if each.leaving:
                self._cluster.occupy(job._replace(run_s={each.kind: 0.0}), name, now)
            else:
                self._cluster.occupy(job, name, each.attempt.started_at)

    def start(self, queue: Sequence[ContainerJob], allows: Allows, rules: Rules) -> Iterator[RunningJob]:
        """Each is on its box before `allows` is asked about the next."""
        jobs = {job.id: job for job in queue}
        may_use = self._as_filter(jobs, allows, self._stale)
        for booking in starts(self._cluster, (job.queued for job in queue), self._now, may_use, rules):
            job, box, kind = jobs[booking.job.id], self._boxes[booking.host.name], booking.job.kind_on(booking.host)
            gpus = tuple(box.free_gpus(kind)[: booking.job.gpus])
            number = job.active.run.attempts + 1
            attempt = Attempt(number=number, started_at=self._now, runner=box.name, device=kind, gpus=gpus)
            box.running.append(RunningJob(job, attempt, box.name, leaving=False))
            siblings = (name for name, other in self._boxes.items() if other is box)
            self._stale.update(name for name in siblings if name != booking.host.name)
            yield box.running[-1]

    def forecast(self, queue: Sequence[ContainerJob], allows: Allows) -> dict[str, Booking]:
        may_use = self._as_filter({job.id: job for job in queue}, allows, set())
        return forecast(self._cluster, (job.queued for job in queue), self._now, may_use)

    def _as_filter(
        self, jobs: dict[str, ContainerJob], allows: Allows, excluded: set[str]
    ) -> Callable[[QueuedJob, Host], bool]:
        def may_use(job: QueuedJob, host: Host) -> bool:
            box = self._boxes[host.name]
            if box.closed or host.name in excluded or not (job.gpus or host.name in self._cpu_hosts):
                return False
            return allows(jobs[job.id], job.kind_on(host), box)

        return may_use

    def is_settled(self) -> bool:
        """Otherwise a job may be waiting only because its room was last counted before this round's starts."""
        return not self._stale
