"""What a change of the site would erase of the tenants' history. Pure."""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from dualplane.gateway.state.site_plan import Step
from dualplane.schemas.api.history import END_OF_TIME
from dualplane.schemas.names import DEFAULT_TENANT, tenant_of
from dualplane.schemas.records.cluster import TenantRecord
from dualplane.schemas.site.spec import Retention

_AGES = ("events", "counts", "pictures", "outcomes")


class Erasure(NamedTuple):
    """A tenant would lose what it has from before `until`."""

    tenant: str
    until: float
    loss: str
    remedy: str


def erasures(steps: Iterable[Step], streams: Collection[str], now: float) -> Iterator[Erasure]:
    """A file that leaves out a tenant's `history` shortens it too, since the defaults then hold."""
    for step in steps:
        if not isinstance(tenant := step.old or step.new, TenantRecord):
            continue
        name = tenant.name
        if step.old is None and name not in map(tenant_of, streams):
            continue  # A first site file must not have to wait for the history service.
        if step.new is None and name != DEFAULT_TENANT:
            loss = f"pruning tenant {name} would erase its events, pictures, counts and uptime"
            yield Erasure(name, END_OF_TIME, loss, "keep it in the site file")
            continue
        old, new = (
            each.spec.history if isinstance(each, TenantRecord) else Retention() for each in (step.old, step.new)
        )
        if old.max_size and not new.max_size:
            loss = f"tenant {name} would fall back to the default size of its history, and may lose the oldest"
            yield Erasure(name, END_OF_TIME, loss, "give it a `history: {max_size: ...}` in the site file")
        for kind in _AGES:
            if (age_s := getattr(new, kind)) < getattr(old, kind):
                loss = f"tenant {name} would keep its {kind} for less time than now, and lose the oldest"
                yield Erasure(
                    name, now - age_s, loss, f"give it its present `history: {{{kind}: ...}}` in the site file"
                )
