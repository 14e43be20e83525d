"""What dualplane's own services say about the tenants and the workers."""

from collections.abc import Mapping
from typing import NamedTuple

from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.placement.inventory import measure_worth
from dualplane.policy.placement.pool import Pool
from dualplane.policy.tenancy.device_quotas import Quota, device_quotas
from dualplane.policy.tenancy.guarantees import Devices, count_devices
from dualplane.schemas.site.tenants import TenantSpec

_WORTH_NOISE = 0.05
"""A smaller change is ignored, or a guarantee on the edge of a whole GPU would evict a pod with each wobble."""


class PoolView(NamedTuple):
    tenants: Mapping[str, TenantSpec] = {}
    worker_devices: Devices = {}
    worth: Devices = {}
    """Of the workers' devices, as the scheduler measures it."""
    host_loads: Mapping[str, float] = {}
    """Of each host's busiest worker."""

    def quotas(self, gpus: Mapping[str, int]) -> dict[str, Quota]:
        """Of the GPUs that are left to pods."""
        pool = {kind: gpus.get(kind, 0) + self.worker_devices.get(kind, 0.0) for kind in (*gpus, *self.worker_devices)}
        return device_quotas(self.tenants, gpus, pool, self.worth)

    def with_workers(self, records: Records, membership: Membership) -> "PoolView":
        workers, loads = membership.alive("worker"), dict[str, float]()
        for worker in Pool(records, membership).workers.values():
            host = worker.member.heartbeat.host
            loads[host] = max(loads.get(host, 0.0), round(min(worker.busiest, 1.0), 2))
        working = (each for worker in workers for each in worker.heartbeat.devices if each.slots and not each.fault)
        devices, worth = count_devices(working), dict(measure_worth(workers, records, membership).by_kind)
        is_noise = all(abs(part - self.worth.get(kind, 0.0)) < _WORTH_NOISE for kind, part in worth.items())
        return PoolView(
            self.tenants, devices, self.worth if is_noise and devices == self.worker_devices else worth, loads
        )
