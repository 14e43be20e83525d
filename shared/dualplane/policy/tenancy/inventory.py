"""The devices that there are, and what part of the pool's measured capacity each is worth."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from dualplane.policy.cluster.membership import Member, Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.tenancy.guarantees import CPU, count_devices, kind_of, overbooking
from dualplane.schemas.control.heartbeat import DeviceReport
from dualplane.schemas.records.cluster import ModelRecord
from dualplane.schemas.site.tenants import TenantSpec


class RelativeCapacity(NamedTuple):
    """Shares of the workers' capacity. Each adds up to 1."""

    by_worker: Mapping[str, float]
    by_kind: Mapping[str, float]


def all_devices(membership: Membership) -> dict[str, float]:
    """The workers', the runners', and the GPUs that are left to Kubernetes pods, which every extender lists."""
    members = (*membership.alive("worker"), *membership.alive("extender")[:1])
    listed = [*(device for member in members for device in member.heartbeat.devices), *_only_for_jobs(membership)]
    return count_devices(device for device in listed if device.slots and not device.fault)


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
    return overbooking(tenants, devices, relative_capacity(membership.alive("worker"), records, membership).by_kind)


def relative_capacity(workers: list[Member], records: Records, membership: Membership) -> RelativeCapacity:
    """A device's part of all the frames a second, on average over the models. Before any is measured, of the slots."""
    profiles, loaded = records.profiles(), {identity for worker in workers for identity in worker.models}
    identities = sorted({model.identity for model in records.of(ModelRecord).values()} & loaded)
    devices = [(worker.name, device) for worker in workers for device in worker.devices]
    timings = [
        [taken_s for worker in workers for taken_s in membership.service_s(identity, worker, profiles[identity])]
        for identity in identities
    ]
    parts = defaultdict[int, list[float]](list)
    for times_s in [each for each in timings if all(each)] or [[1.0] * len(devices)]:
        rates = [device.slots / taken_s for (_, device), taken_s in zip(devices, times_s, strict=True)]
        total = sum(rates)
        for number, rate in enumerate(rates):
            parts[number].append(rate / total)
    worth = RelativeCapacity(by_worker := defaultdict[str, float](float), by_kind := defaultdict[str, float](float))
    for number, (worker, device) in enumerate(devices):
        by_worker[worker] += statistics.fmean(parts[number])
        by_kind[kind_of(device)] += statistics.fmean(parts[number])
    return worth
