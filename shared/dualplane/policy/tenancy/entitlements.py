"""What devices there are, what each tenant is entitled to, and what its streams ask of each worker.

On a worker, compute is a share of that worker. For a tenant as a whole, it is a share of the pool.
"""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dualplane.policy.batching.throughput import frames_per_s
from dualplane.policy.cluster.membership import Member, Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.placement.loads import Demand
from dualplane.policy.placement.pool import Pool
from dualplane.policy.tenancy import guarantees
from dualplane.policy.tenancy.guarantees import CPU
from dualplane.policy.tenancy.shares import Amounts, Claim, guaranteed_part
from dualplane.schemas.control.heartbeat import DeviceReport
from dualplane.schemas.control.messages import BANDWIDTH, COMPUTE, GPU_MEMORY
from dualplane.schemas.names import DEFAULT_TENANT, tenant_of
from dualplane.schemas.records.cluster import ModelRecord, ProfileRecord, StreamRecord, TenantRecord
from dualplane.schemas.site.spec import Share, TenantSpec

_WHOLE = 1 - 1e-9


class RelativeCapacity(NamedTuple):
    """The pool's capacity, split by worker and by kind of device. Each split adds up to 1."""

    by_worker: Mapping[str, float]
    by_kind: Mapping[str, float]


def all_devices(membership: Membership) -> dict[str, float]:
    """The workers', the runners', and the GPUs that are left to Kubernetes pods, which every extender lists."""
    members = (*membership.alive("worker"), *membership.alive("extender")[:1])
    listed = [*(device for member in members for device in member.heartbeat.devices), *_only_for_jobs(membership)]
    return guarantees.count_devices(device for device in listed if device.slots and not device.fault)


def _only_for_jobs(membership: Membership) -> Iterator[DeviceReport]:
    """The runners' GPUs and cores, without those that a worker on the same host lists too."""
    for runner in membership.alive("runner"):
        beside = (worker for worker in membership.alive("worker") if worker.heartbeat.host == runner.heartbeat.host)
        shared = [device for worker in beside for device in worker.heartbeat.devices]
        for device in runner.heartbeat.devices:
            slots = [each.slots for each in shared if each.id == device.id]
            if device.id == CPU:
                yield device.model_copy(update={"slots": max(device.slots - sum(slots), 0)})
            elif not slots:
                yield device


def overbooking_now(tenants: Mapping[str, TenantSpec], records: Records, membership: Membership) -> str | None:
    """While no device is known, only percentages can be judged."""
    if not (devices := all_devices(membership)):
        tenants = {name: spec for name, spec in tenants.items() if not isinstance(spec.guaranteed, dict)}
    capacity = relative_capacity(membership.alive("worker"), records, membership)
    return guarantees.overbooking(tenants, devices, capacity.by_kind)


def relative_capacity(workers: list[Member], records: Records, membership: Membership) -> RelativeCapacity:
    """A device's part of all the frames a second, on average over the models. Before any is measured, of the slots."""
    profiles, loaded = records.profiles(), {identity for worker in workers for identity in worker.models}
    identities = sorted({model.identity for model in records.of(ModelRecord).values()} & loaded)
    devices = [(worker.name, device) for worker in workers for device in worker.devices]
    by_model = [
        [rate for worker in workers for rate in _rates(identity, worker, membership, profiles[identity])]
        for identity in identities
    ]
    parts = defaultdict[int, list[float]](list)
    for rates in [each for each in by_model if all(each)] or [[float(device.slots) for _, device in devices]]:
        total = sum(rates)
        for number, rate in enumerate(rates):
            parts[number].append(rate / total)
    capacity = RelativeCapacity(by_worker := defaultdict[str, float](float), by_kind := defaultdict[str, float](float))
    for number, (worker, device) in enumerate(devices):
        by_worker[worker] += statistics.fmean(parts[number])
        by_kind[guarantees.kind_of(device)] += statistics.fmean(parts[number])
    return capacity


def _rates(identity: str, worker: Member, membership: Membership, profiles: Mapping[str, ProfileRecord]) -> list[float]:
    """The frames a second of each of its devices, or 0 if they are not known."""
    times_s = membership.service_s(identity, worker, profiles), membership.gpu_s(identity, worker, profiles)
    return [
        slot_s and frames_per_s(device.slots, slot_s, gpu_s)
        for device, slot_s, gpu_s in zip(worker.devices, *times_s, strict=True)
    ]


class Load(NamedTuple):
    """An amount of compute, and of bandwidth in bytes a second."""

    compute: float = 0.0
    bandwidth: float = 0.0

    def plus(self, other: "Load", times: float = 1.0) -> "Load":
        return Load(self.compute + times * other.compute, self.bandwidth + times * other.bandwidth)

    def times(self, factor: float) -> "Load":
        return Load(factor * self.compute, factor * self.bandwidth)

    def beyond(self, other: "Load") -> "Load":
        return Load(max(self.compute - other.compute, 0.0), max(self.bandwidth - other.bandwidth, 0.0))

    @property
    def amounts(self) -> dict[str, float]:
        """Without one that is unknown, and so without limit."""
        return {name: amount for name, amount in zip((COMPUTE, BANDWIDTH), self, strict=True) if amount < math.inf}


@dataclass
class TenantLoad:
    """What one tenant's streams ask of one worker."""

    declared: Load = field(default_factory=Load)
    undeclared: Load = field(default_factory=Load)
    """What those send that declare no rate."""
    expected: Load = field(default_factory=Load)
    """What placement counts on, also for streams that have yet to send."""
    wanted: Load = field(default_factory=Load)
    """What all would take."""
    wanted_by_jobs: Load = field(default_factory=Load)
    """Video jobs count in none of the loads above."""
    served: Load = field(default_factory=Load)
    streams: int = 0
    jobs: int = 0
    open_ended: int = 0
    """How many declare no rate."""
    models: Counter[str] = field(default_factory=Counter)
    jobs_models: Counter[str] = field(default_factory=Counter)
    """They are among `models`."""


def is_shared(records: Records) -> bool:
    """Whether several tenants have streams, or one has a limit. Otherwise there is nothing to enforce."""
    tenants = {tenant_of(stream) for stream in records.of(StreamRecord)}
    specs = (record.spec for name, record in records.of(TenantRecord).items() if name in tenants)
    return len(tenants) > 1 or any(spec.ceiling != 1 or spec.max_bandwidth for spec in specs)


def tenant_specs(records: Records) -> dict[str, TenantSpec]:
    return {DEFAULT_TENANT: TenantSpec()} | {name: record.spec for name, record in records.of(TenantRecord).items()}


class Tenancy:
    """The pool's supply, each tenant's guarantee and ceiling in it, and each tenant's load on each worker."""

    def __init__(self, pool: Pool, records: Records, membership: Membership) -> None:
        self.pool = pool
        self.loads = defaultdict[str, dict[str, TenantLoad]](dict)
        """By tenant, and then by worker."""
        self.capacity = relative_capacity([worker.member for worker in pool.workers.values()], records, membership)
        self.supply = self._measure_supply()
        self.model_bytes = {
            report.identity: max(usage.memory_bytes or 0 for usage in report.devices.values())
            for worker in pool.workers.values()
            for report in worker.member.heartbeat.models
            if any(usage.memory_bytes for usage in report.devices.values())
        }
        self._specs, devices = tenant_specs(records), all_devices(membership)
        parts = guarantees.guaranteed_parts(self._specs, devices, self.capacity.by_kind)
        self._guaranteed = {name: self._share_of(each.guaranteed, parts[name]) for name, each in self._specs.items()}
        self._ceilings = {
            name: self._share_of(each.ceiling, guarantees.ceiling_parts(each.ceiling, devices))
            for name, each in self._specs.items()
        }
        for worker, demand in pool.placed.values():
            self.add(worker, demand)

    def spec(self, tenant: str) -> TenantSpec:
        return self._specs.get(tenant) or TenantSpec()

    def guaranteed_share(self, tenant: str) -> float:
        return self._guaranteed.get(tenant, 0.0)

    def ceiling_share(self, tenant: str) -> float:
        return self._ceilings.get(tenant, 1.0)

    def claim(self, tenant: str, wants: Amounts, scale: float = 1.0) -> Claim:
        """`scale` applies to its shares."""
        spec, ceiling = self.spec(tenant), self.ceiling_share(tenant)
        guaranteed = {name: scale * self.guaranteed_share(tenant) * there for name, there in self.supply.items()}
        most = {name: scale * ceiling * there for name, there in self.supply.items() if ceiling < _WHOLE}
        if spec.max_bandwidth:
            most[BANDWIDTH] = min(most.get(BANDWIDTH, math.inf), spec.max_bandwidth)
        return Claim(wants, spec.weight, guaranteed, most)

    def covered(self, tenant: str, load: Load, scale: float = 1.0) -> float:
        """The part of a load on the pool that its guarantee covers. `scale` applies to the guarantee."""
        return guaranteed_part(self.claim(tenant, load.amounts, scale), self.supply)

    def covered_now(self, tenant: str) -> float:
        """The same, of what its streams are expected to take."""
        return self.covered(tenant, self.in_pool((name, held.expected) for name, held in self.loads[tenant].items()))

    def share_of_worker(self, worker: str, load: Load) -> float:
        """Of its devices or of its link, whichever is more."""
        return max(load.compute, load.bandwidth / self.pool.workers[worker].link_bytes_per_s)

    def frame(self, demand: Demand, worker: str) -> Load:
        """What one frame a second takes."""
        return Load(self.pool.frame_cost(demand, self.pool.workers[worker]), demand.frame_bytes)

    def in_pool(self, loads: Iterable[tuple[str, Load]]) -> Load:
        """The sum of loads on several workers."""
        total = Load()
        for worker, load in loads:
            total = total.plus(Load(load.compute * self.capacity.by_worker[worker], load.bandwidth))
        return total

    def declared(self, tenant: str) -> Load:
        return self.in_pool((worker, held.declared) for worker, held in self.loads[tenant].items())

    def served(self, tenant: str) -> Load:
        return self.in_pool((worker, held.served) for worker, held in self.loads[tenant].items())

    def gpu_memory(self, tenant: str, *, with_jobs: bool = True) -> float:
        """Tenants that use one model on one worker share its bytes."""
        return sum(
            self.model_memory(identity, worker) / len(self.users_of(identity, worker))
            for worker, held in (self.loads[tenant].items() if self.model_bytes else ())
            for identity in (+held.models if with_jobs else held.models - held.jobs_models)
        )

    def borrowed_memory(self, tenant: str) -> float:
        """The GPU memory that it has beyond its guarantee. Below 0 if it leaves some of that unused."""
        return self.gpu_memory(tenant) - self.claim(tenant, {}).guaranteed.get(GPU_MEMORY, 0.0)

    def model_memory(self, identity: str, worker: str) -> float:
        return self.gpus(worker) * self.model_bytes.get(identity, 0)

    def gpus(self, worker: str) -> int:
        return sum(device.id != CPU for device in self.pool.workers[worker].member.devices)

    def users_of(self, identity: str, worker: str) -> list[str]:
        return [tenant for tenant, own in self.loads.items() if worker in own and own[worker].models[identity]]

    def add(self, worker: str, demand: Demand, times: int = 1) -> None:
        held, frame = self.loads[demand.tenant].setdefault(worker, TenantLoad()), self.frame(demand, worker)
        wanted_fps = wanted_rate(demand, frame)
        held.served = held.served.plus(frame, times * demand.served_fps)
        for identity in demand.identities:
            held.models[identity] += times
            held.jobs_models[identity] += times * demand.is_job
        if demand.is_job:
            held.wanted_by_jobs = held.wanted_by_jobs.plus(frame, times * wanted_fps)
            held.jobs += times
            return
        held.wanted = held.wanted.plus(frame, times * wanted_fps)
        held.expected = held.expected.plus(frame, times * demand.expected_fps)
        held.streams += times
        if demand.reserved_fps:
            held.declared = held.declared.plus(frame, times * demand.reserved_fps)
        else:
            held.undeclared = held.undeclared.plus(frame, times * wanted_fps)
            held.open_ended += times

    def _measure_supply(self) -> dict[str, float]:
        """Of the workers that can take streams. A resource of which nothing is known is left out."""
        everyone = list(self.pool.workers.values())
        workers = [worker for worker in everyone if not worker.unschedulable] or everyone
        links = [worker.link_bytes_per_s for worker in workers if worker.link_bytes_per_s < math.inf]
        supply = {
            COMPUTE: sum(self.capacity.by_worker[worker.name] for worker in workers),
            BANDWIDTH: statistics.fmean(links) * len(workers) if links else 0.0,
            GPU_MEMORY: sum(gpu.health.memory_bytes or 0 for worker in workers for gpu in worker.member.devices),
        }
        return {name: amount for name, amount in supply.items() if amount}

    def _share_of(self, written: Share, parts: Amounts) -> float:
        if not self.capacity.by_kind and not isinstance(written, dict):
            return written  # With no worker, a percentage is still what it says.
        return sum(parts.get(kind, 0.0) * capacity for kind, capacity in self.capacity.by_kind.items())


def wanted_rate(demand: Demand, frame: Load) -> float:
    """No stream can have more than its whole worker, which is what a backlog would take."""
    whole_fps = 1 / frame.compute if frame.compute else demand.offered_fps
    return whole_fps if demand.has_backlog else min(demand.offered_fps, whole_fps)
