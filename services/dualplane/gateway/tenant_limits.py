"""A tenant's `max_streams` and `max_queued`: what they refuse, and each queue's part of the bytes. Pure.

A broker bounds single queues, so `max_queued` is divided. Passing subscribers come and go, and share a fixed
part of it, so that they never shrink a stream's queue.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from dualplane.policy.records import Records
from dualplane.schemas.errors import KeyPath, Refused
from dualplane.schemas.limits import KIB, MIB
from dualplane.schemas.names import is_internal, tenant_of
from dualplane.schemas.queues import Group
from dualplane.schemas.records import DesiredRecord, OutputRecord, StreamRecord, SubscriptionRecord, TenantRecord

_WITH_QUEUE: tuple[type[DesiredRecord], ...] = (SubscriptionRecord, OutputRecord, StreamRecord)
_PART: dict[Group, float] = {"standing": 7 / 8, "passing": 1 / 8}
_LEAST_BYTES: dict[Group, int] = {"standing": 512 * KIB, "passing": 16 * KIB}


def max_queued(records: Records, tenant: str) -> int | None:
    record = records.of(TenantRecord).get(tenant)
    return record.spec.max_queued if record else None


def cap_bytes(limit_bytes: int, group: Group, queues: int) -> int:
    """For each of a group's queues."""
    return max(int(limit_bytes * _PART[group]) // max(queues, 1), 1)


def standing_cap_bytes(records: Records, tenant: str) -> int | None:
    if (limit_bytes := max_queued(records, tenant)) is None:
        return None
    queues = sum(tenant_of(name) == tenant for kind in _WITH_QUEUE for name in records.of(kind))
    return cap_bytes(limit_bytes, "standing", queues)


def check_room_for_reader(tenant: str, limit_bytes: int, readers: int) -> None:
    """`readers` includes the new one."""
    if cap_bytes(limit_bytes, "passing", readers) < _LEAST_BYTES["passing"]:
        raise Refused(
            f"the max_queued of tenant {tenant} has no room for more than {readers - 1} subscribers; "
            "close one and wait a minute, or raise max_queued in the site file"
        )


def check_limits(records: Records, put: Iterable[DesiredRecord], removed: Iterable[DesiredRecord] = ()) -> None:
    """Refuses only additions, so that a tenant above a lowered limit keeps what it has, and can change it."""
    kinds: tuple[type[DesiredRecord], ...] = (TenantRecord, *_WITH_QUEUE)
    after = {(kind, name): record for kind in kinds for name, record in records.of(kind).items()}
    after |= {(type(record), record.name): record for record in put}
    for record in removed:
        after.pop((type(record), record.name), None)
    owned: defaultdict[str, list[DesiredRecord]] = defaultdict(list)
    for record in after.values():
        if isinstance(record, _WITH_QUEUE):
            owned[tenant_of(record.name)].append(record)
    for tenant in after.values():
        if isinstance(tenant, TenantRecord):
            _check_streams(tenant, owned[tenant.name], records)
            _check_queues(tenant, owned[tenant.name], records)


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
    each_takes_bytes = _LEAST_BYTES["standing"] / _PART["standing"]
    if excess := _first_past(int(tenant.spec.max_queued / each_takes_bytes), owned, records):
        raise Refused(
            f"the max_queued of tenant {tenant.name} is too small for {len(owned)} streams, subscriptions and outputs; "
            "remove one with `dualplane stream delete` or `dualplane subscription delete`, "
            f"or raise max_queued to {math.ceil(len(owned) * each_takes_bytes / MIB)}MiB in the site file",
            _path(excess),
        )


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
