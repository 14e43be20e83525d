"""What streams take of the hosts that runners share with workers and ingest services."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from dualplane.policy.cluster.membership import Member, Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.placement.pool import Pool
from dualplane.policy.tenancy.entitlements import Tenancy
from dualplane.policy.tenancy.guarantees import CPU
from dualplane.schemas.names import job_of, tenant_of
from dualplane.schemas.records.cluster import StreamRecord


@dataclass
class Need:
    cores: float = 0.0
    gpus: set[str] = field(default_factory=set)
    """Their ids. A worker spreads a stream over all its GPUs, so one stream needs them all."""

    def add(self, cores: float, gpus: Collection[str] = ()) -> None:
        self.cores += cores
        self.gpus.update(gpus)


@dataclass
class Neighbours:
    """The streams on one host. Each of the first three needs includes the next."""

    present: Need = field(default_factory=Need)
    """No job is started in this."""
    admitted: Need = field(default_factory=Need)
    """Declared rates, which were promised. Jobs that borrow give way to this."""
    guaranteed: Need = field(default_factory=Need)
    """All jobs give way to this."""
    by_tenant: defaultdict[str, Need] = field(default_factory=lambda: defaultdict(Need))
    """What streams send, declared or not. A tenant's jobs also give way to its own."""
    workers_gpus: set[str] = field(default_factory=set)
    videos_gpus: set[str] = field(default_factory=set)
    used: defaultdict[tuple[str, str], float] = field(default_factory=lambda: defaultdict(float))
    """The part of each device that is in use, and of `cpu` the cores. By tenant and the device's id."""


def neighbours_on(hosts: Collection[str], records: Records, membership: Membership) -> dict[str, Neighbours]:
    found = {host: Neighbours() for host in hosts}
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
        firm = min(cost * (demand.reserved_fps or demand.expected_fps), 1.0)
        part = covered[demand.tenant]
        here.present.add(share * slots, gpus)
        if demand.reserved_fps or part:
            here.admitted.add(firm * slots * (1.0 if demand.reserved_fps else part), gpus)
        sent = min(cost * demand.measured_fps, 1.0)
        here.by_tenant[demand.tenant].add(sent * slots, gpus if sent else ())
        if part:
            here.guaranteed.add(firm * slots * part, gpus)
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
            asked[demand.tenant] += min(share, 1.0) * tenancy.worth.by_worker[worker]
    for tenant, share in asked.items():
        guaranteed = tenancy.guaranteed_share(tenant)
        covered[tenant] = guaranteed and guaranteed / max(share, guaranteed)
    return covered


def _gpus_of(worker: Member) -> list[str]:
    return [device.id for device in worker.devices if device.id != CPU]


def _add_worker(here: Neighbours, worker: Member) -> None:
    """A stream is not placed until its model has loaded, which a job that fills the GPU would prevent."""
    here.workers_gpus.update(_gpus_of(worker))
    for report in worker.heartbeat.models:
        if report.state == "loading" or report.lacks_memory:
            here.present.add(0.0, _gpus_of(worker))
        if report.lacks_memory:
            here.admitted.add(0.0, _gpus_of(worker))


def _add_decoding(here: Neighbours, ingest: Member, covered: defaultdict[str, float]) -> None:
    for report in ingest.heartbeat.streams:
        if report.decode_cores and not job_of(report.stream):
            here.present.add(report.decode_cores)
            here.admitted.add(report.decode_cores)
            here.by_tenant[tenant_of(report.stream)].add(report.decode_cores)
            here.guaranteed.add(report.decode_cores * covered[tenant_of(report.stream)])
