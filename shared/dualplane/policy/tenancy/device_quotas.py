"""The tenants' guarantees and ceilings in whole devices, for work that cannot share one."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from dualplane.policy.tenancy.guarantees import Devices, ceiling_parts, guaranteed_parts, is_of_type
from dualplane.schemas.site.tenants import Share, TenantSpec

_ROUNDING = 1e-6


class Quota(NamedTuple):
    guaranteed: Mapping[str, int] = {}
    """By kind."""
    weight: float = 1.0
    ceilings: Mapping[frozenset[str], int] = {}
    """The most that it may hold of these kinds together."""


def device_quotas(
    tenants: Mapping[str, TenantSpec], whole: Mapping[str, int], pool: Devices, worth: Devices | None = None
) -> dict[str, Quota]:
    """`whole` are the devices that are given out whole. `pool` has those and the rest, which a share also spans."""
    parts = guaranteed_parts(tenants, pool, worth)
    exact = {name: {kind: parts[name].get(kind, 0.0) * count for kind, count in whole.items()} for name in tenants}
    guaranteed = _apportion(exact, whole)
    return {
        name: Quota(guaranteed[name], spec.weight, _ceilings(spec.ceiling, whole, pool))
        for name, spec in tenants.items()
    }


def _floor(amount: float) -> int:
    return math.floor(amount + _ROUNDING)


def _ceilings(ceiling: Share, whole: Mapping[str, int], pool: Devices) -> dict[frozenset[str], int]:
    parts, groups = ceiling_parts(ceiling, pool), [frozenset(whole)]
    if isinstance(ceiling, dict):
        groups += [frozenset(kind for kind in whole if is_of_type(kind, name)) for name in ceiling]
        groups.append(frozenset(kind for kind in whole if not parts.get(kind)))
    return {kinds: _floor(sum(parts.get(kind, 0.0) * whole[kind] for kind in kinds)) for kinds in groups if kinds}


def _apportion(exact: Mapping[str, Devices], whole: Mapping[str, int]) -> dict[str, dict[str, int]]:
    """Rounds each amount up or down, so that half of one kind and half of another still make a device."""
    counts = {name: {kind: _floor(amount) for kind, amount in exact[name].items()} for name in exact}
    spare = {kind: count - sum(each[kind] for each in counts.values()) for kind, count in whole.items()}

    def round_up(name: str, tried: set[str]) -> bool:
        """Where a kind has none to spare, another tenant may be able to round up elsewhere instead."""
        for kind in sorted(whole, key=lambda kind: (counts[name][kind] - exact[name][kind], kind)):
            if kind in tried or exact[name][kind] - counts[name][kind] < _ROUNDING:
                continue
            tried.add(kind)
            if spare[kind]:
                spare[kind] -= 1
            else:
                rivals = (other for other in sorted(exact) if counts[other][kind] > _floor(exact[other][kind]))
                if (rival := next((other for other in rivals if round_up(other, tried)), None)) is None:
                    continue
                counts[rival][kind] -= 1
            counts[name][kind] += 1
            return True
        return False

    for name in sorted(exact):
        for _ in range(_floor(sum(exact[name].values())) - sum(counts[name].values())):
            round_up(name, set())
    return counts
