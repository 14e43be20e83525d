"""A tenant's `max_streams` and `max_queued`: what they refuse, and each queue's part of the bytes. Pure.

A broker bounds single queues, so `max_queued` is divided. Temporary subscribers come and go, and share a fixed
part of it, so that they never shrink a stream's queue. A tenant that sets none gets a budget from `queue_budgets`.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dualplane.policy.cluster.records import Records
from dualplane.policy.tenancy.entitlements import tenant_specs
from dualplane.policy.tenancy.queue_budgets import (
    ASSUMED_ROOM,
    READER_BYTES,
    WITH_QUEUE,
    QueueBudget,
    budgets_in_force,
    queue_budgets,
    stored_room,
)
from dualplane.schemas.errors import KeyPath, Refused
from dualplane.schemas.limits import KIB, MIB
from dualplane.schemas.names import DEFAULT_TENANT, is_internal, job_of, tenant_of
from dualplane.schemas.records.base import DesiredRecord
from dualplane.schemas.records.cluster import StreamRecord, TenantRecord
from dualplane.schemas.site.spec import TenantSpec
from dualplane.schemas.wire.queues import QueueGroup, QueueLimit

# The broker knows permanent queues as "standing", and those of temporary subscribers as "passing".
_PART: dict[QueueGroup, float] = {"standing": 7 / 8, "passing": 1 / 8}
_MIN_BYTES: dict[QueueGroup, int] = {"standing": 512 * KIB, "passing": 16 * KIB}
_SUBGROUPS: tuple[QueueGroup, ...] = ("live", "lossless", "subscriptions")
_RAISE_DEFAULT = "give RabbitMQ more memory, or have an admin set the tenant's max_queued in the site file"


class BacklogCap(NamedTuple):
    """The cap on the backlog of each output of a tenant."""

    cap: QueueLimit
    is_default: bool


class QueueLimits:
    """The `max_queued` that is in force for each tenant, and the caps that follow from it."""

    def __init__(self, records: Records) -> None:
        self.explicit = {tenant: spec.max_queued for tenant, spec in tenant_specs(records).items() if spec.max_queued}
        self.budgets = budgets_in_force(records)
        """Of the other tenants."""
        self._counts = Counter(tenant_of(name) for kind in WITH_QUEUE for name in records.of(kind))

    def permanent_caps(self, tenant: str) -> dict[QueueGroup, QueueLimit | None]:
        """The caps to set come before those to lift, so that no queue is without one in between."""
        if budget := self.budgets.get(tenant):
            return {**{group: budget.cap(group) for group in _SUBGROUPS}, "standing": None}
        return {"standing": self._part(tenant, "standing", self._counts[tenant]), **dict.fromkeys(_SUBGROUPS)}

    def temporary_cap(self, tenant: str, readers: int) -> QueueLimit | None:
        budget = self.budgets.get(tenant)
        return budget.passing_cap(readers) if budget else self._part(tenant, "passing", readers)

    def backlog_cap(self, tenant: str) -> BacklogCap | None:
        budget = self.budgets.get(tenant)
        cap = budget.cap("backlogs") if budget else self._part(tenant, "standing", self._counts[tenant])
        return BacklogCap(cap, is_default=budget is not None) if cap else None

    def check_room_for_reader(self, tenant: str, readers: int) -> None:
        """`readers` includes the new one."""
        if budget := self.budgets.get(tenant):
            is_full = budget.passing_bytes // readers < READER_BYTES
            limit, fix = _default_of(tenant, budget), _RAISE_DEFAULT
        else:
            cap = self._part(tenant, "passing", readers)
            is_full = cap is not None and cap.max_bytes < _MIN_BYTES["passing"]
            limit, fix = f"the max_queued of tenant {tenant}", "or raise max_queued in the site file"
        if is_full:
            raise Refused(
                f"{limit} has no room for more than {readers - 1} subscribers; close one and wait a minute, {fix}"
            )

    def _part(self, tenant: str, group: QueueGroup, queues: int) -> QueueLimit | None:
        """None for a tenant that is gone."""
        limit_bytes = self.explicit.get(tenant)
        return QueueLimit(max(int(limit_bytes * _PART[group]) // max(queues, 1), 1)) if limit_bytes else None


def check_limits(records: Records, put: Iterable[DesiredRecord], removed: Iterable[DesiredRecord] = ()) -> None:
    """Refuses only additions, so that a tenant above a lowered limit keeps what it has, and can change it."""
    kinds: tuple[type[DesiredRecord], ...] = (TenantRecord, *WITH_QUEUE)
    after = {(kind, name): record for kind in kinds for name, record in records.of(kind).items()}
    after |= {(type(record), record.name): record for record in put}
    for record in removed:
        after.pop((type(record), record.name), None)
    owned: defaultdict[str, list[DesiredRecord]] = defaultdict(list)
    for record in after.values():
        is_running_job = job_of(record.name) and record.name in records.of(type(record))  # It keeps nothing out.
        if isinstance(record, WITH_QUEUE) and not is_running_job:
            owned[tenant_of(record.name)].append(record)
    specs = {DEFAULT_TENANT: TenantSpec()}
    for tenant in after.values():
        if isinstance(tenant, TenantRecord):
            specs[tenant.name] = tenant.spec
            _check_streams(tenant, owned[tenant.name], records)
            _check_queues(tenant, owned[tenant.name], records)
    queues = (record for own in owned.values() for record in own)
    for name, budget in queue_budgets(stored_room(records) or ASSUMED_ROOM, specs, queues).items():
        _check_budget(name, budget, owned[name], records)


def check_not_overtaken(records: Records, stream: str) -> None:
    """For a stream that was just stored: another gateway may have given the last place away meanwhile."""
    tenant = records.of(TenantRecord).get(tenant_of(stream))
    if tenant is None or tenant.spec.max_streams is None or is_internal(stream):
        return
    written = records.revision(StreamRecord, stream) or 0
    count = sum(
        tenant_of(name) == tenant.name and (records.revision(StreamRecord, name) or 0) <= written
        for name in records.of(StreamRecord)
        if not is_internal(name)
    )
    if count > tenant.spec.max_streams:
        raise _too_many_streams(tenant, records.of(StreamRecord)[stream], count)


def _check_streams(tenant: TenantRecord, owned: list[DesiredRecord], records: Records) -> None:
    streams = [each for each in owned if isinstance(each, StreamRecord) and not is_internal(each.name)]
    if tenant.spec.max_streams is not None and (excess := _first_past(tenant.spec.max_streams, streams, records)):
        raise _too_many_streams(tenant, excess, len(streams))


def _check_queues(tenant: TenantRecord, owned: list[DesiredRecord], records: Records) -> None:
    if tenant.spec.max_queued is None:
        return
    each_takes_bytes = _MIN_BYTES["standing"] / _PART["standing"]
    if excess := _first_past(int(tenant.spec.max_queued / each_takes_bytes), owned, records):
        raise Refused(
            f"the max_queued of tenant {tenant.name} is too small for {len(owned)} streams, subscriptions and outputs; "
            "remove one with `dualplane stream delete` or `dualplane subscription delete`, "
            f"or raise max_queued to {math.ceil(len(owned) * each_takes_bytes / MIB)}MiB in the site file",
            _path(excess),
        )


def _check_budget(tenant: str, budget: QueueBudget, owned: list[DesiredRecord], records: Records) -> None:
    if excess := _first_past(budget.most_queues, owned, records):
        raise Refused(
            f"{_default_of(tenant, budget)} has room for {budget.most_queues} streams, subscriptions and outputs, "
            f"and not for {len(owned)}; remove one with `dualplane stream delete` or `dualplane subscription delete`, "
            f"{_RAISE_DEFAULT}",
            _path(excess),
        )


def _default_of(tenant: str, budget: QueueBudget) -> str:
    return f"the default max_queued of tenant {tenant}, {budget.memory_bytes / MIB:.0f}MiB of RabbitMQ's memory,"


def _first_past(limit: int, owned: Sequence[DesiredRecord], records: Records) -> DesiredRecord | None:
    """Of the new ones, which come last."""
    return next((each for each in owned[limit:] if each.name not in records.of(type(each))), None)


def _too_many_streams(tenant: TenantRecord, stream: DesiredRecord, count: int) -> Refused:
    return Refused(
        f"{stream.name} is past its tenant's max_streams of {tenant.spec.max_streams}; "
        f"delete another stream, or raise max_streams to {count} in the site file. "
        "`dualplane stream delete` deletes one",
        _path(stream),
    )


def _path(record: DesiredRecord) -> KeyPath:
    return (f"{record.kind}s", record.name) if record.from_site else ()
