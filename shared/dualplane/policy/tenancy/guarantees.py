"""What the tenants' guarantees and ceilings come to in the pool as it is now."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from dualplane.schemas.control.heartbeat import DeviceReport
from dualplane.schemas.site.spec import Share, TenantSpec

CPU = "cpu"

Devices = Mapping[str, float]
"""How many there are of each kind: `cpu` in cores, and GPUs by their name."""

_ROUNDING = 1e-9


class DeviceRequest(NamedTuple):
    """A tenant's guarantee of so many devices, of any of these kinds."""

    tenant: str
    kinds: frozenset[str]
    devices: float


def kind_of(device: DeviceReport) -> str:
    return CPU if device.id == CPU else device.name


def count_devices(devices: Iterable[DeviceReport]) -> dict[str, float]:
    counts = Counter[str]()
    for device in devices:
        counts[kind_of(device)] += device.slots if device.id == CPU else 1
    return dict(counts)


def has_any_type(devices: Iterable[DeviceReport], device_types: Collection[str]) -> bool:
    return any(is_of_type(kind_of(device), device_type) for device in devices for device_type in device_types)


@lru_cache(maxsize=1024)
def is_of_type(kind: str, device_type: str) -> bool:
    """Whole words count, so `A10` is not an `NVIDIA A100-SXM4-40GB`."""
    wanted = _words(device_type)
    return kind != CPU if wanted == {"gpu"} else wanted <= _words(kind)


def guaranteed_parts(
    tenants: Mapping[str, TenantSpec], devices: Devices, capacity: Devices | None = None
) -> dict[str, dict[str, float]]:
    """The part of each kind that is each tenant's. No device is promised twice: too much shrinks in proportion.

    `capacity` is the capacity of all the devices of each kind together. By default each device counts alike.
    """
    capacity = {kind: (capacity or devices).get(kind, 0.0) for kind, count in devices.items() if count}
    total = sum(capacity.values())
    asks, fractions = _asks(tenants, devices), _fractions(tenants)
    named = sum(ask.devices * _mean_capacity(ask.kinds, devices, capacity) for ask in asks)
    scale = 1 / max(1.0, sum(fractions.values()) + (named / total if total else 0.0))
    parts = {tenant: dict.fromkeys(capacity, 0.0) for tenant in tenants}
    left = dict.fromkeys(capacity, 1.0)

    def give(wants: list[tuple[str, float]], sizes: Devices) -> None:
        """From each of the kinds, in proportion to what is left of it."""
        room = max(sum(left[kind] * size for kind, size in sizes.items()), sum(want for _, want in wants))
        for kind in sizes if room else ():
            for tenant, want in wants:
                parts[tenant][kind] += left[kind] * want / room
            left[kind] *= 1 - sum(want for _, want in wants) / room

    for kinds, peers in _narrowest_first(asks):
        give([(ask.tenant, scale * ask.devices) for ask in peers], {kind: devices[kind] for kind in kinds})
    give([(tenant, scale * fraction * total) for tenant, fraction in fractions.items()], capacity)
    return parts


def ceiling_parts(ceiling: Share, devices: Devices) -> dict[str, float]:
    """The part of each kind that it comes to. A ceiling by type allows none of a kind that it does not name."""
    if not isinstance(ceiling, dict):
        return dict.fromkeys(devices, ceiling)
    parts = dict.fromkeys(devices, 0.0)
    for device_type, count in ceiling.items():
        kinds = _kinds(device_type, devices)
        for kind in kinds:
            parts[kind] = min(parts[kind] + count / sum(devices[each] for each in kinds), 1.0)
    return parts


def overbooking(tenants: Mapping[str, TenantSpec], devices: Devices, capacity: Devices | None = None) -> str | None:
    """Why the pool cannot meet every guarantee in full."""
    asks, capacity = _asks(tenants, devices), capacity or devices
    for device_type in (name for spec in tenants.values() for name in _counts(spec.guaranteed)):
        kinds = _kinds(device_type, devices)
        if not kinds:
            known = ", ".join(sorted(devices)) or "nothing"
            return f"{device_type} is guaranteed, but the pool has none; it has {known}"
        promised, there = sum(ask.devices for ask in asks if ask.kinds <= kinds), sum(devices[kind] for kind in kinds)
        if promised > there + _ROUNDING:
            return f"the guarantees add up to {promised:g} {device_type}, but the pool has {there:g}"
    named = sum(ask.devices * _mean_capacity(ask.kinds, devices, capacity) for ask in asks)
    promised = sum(_fractions(tenants).values()) + (named and named / sum(capacity.values()))
    return f"the guarantees add up to {promised:.0%} of the pool" if promised > 1 + _ROUNDING else None


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z0-9]+", name.lower()))


def _kinds(device_type: str, devices: Devices) -> frozenset[str]:
    return frozenset(kind for kind, count in devices.items() if count and is_of_type(kind, device_type))


def _counts(share: Share) -> dict[str, float]:
    return {name: count for name, count in share.items() if count} if isinstance(share, dict) else {}


def _fractions(tenants: Mapping[str, TenantSpec]) -> dict[str, float]:
    return {tenant: spec.guaranteed for tenant, spec in tenants.items() if not isinstance(spec.guaranteed, dict)}


def _asks(tenants: Mapping[str, TenantSpec], devices: Devices) -> list[DeviceRequest]:
    return [
        DeviceRequest(tenant, kinds, count)
        for tenant, spec in tenants.items()
        for device_type, count in _counts(spec.guaranteed).items()
        if (kinds := _kinds(device_type, devices))
    ]


def _mean_capacity(kinds: frozenset[str], devices: Devices, capacity: Devices) -> float:
    return sum(capacity.get(kind, 0.0) for kind in kinds) / sum(devices[kind] for kind in kinds)


def _narrowest_first(asks: Iterable[DeviceRequest]) -> list[tuple[frozenset[str], list[DeviceRequest]]]:
    groups = defaultdict[frozenset[str], list[DeviceRequest]](list)
    for ask in asks:
        groups[ask.kinds].append(ask)
    return sorted(groups.items(), key=lambda group: (len(group[0]), sorted(group[0])))
