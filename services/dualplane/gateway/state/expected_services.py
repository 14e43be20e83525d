"""Which services should be there. One is missed until it returns, is replaced, or is forgotten by an admin. Pure."""

from typing import NamedTuple

from dualplane.policy.cluster.membership import GRACE_S, HEARTBEAT_PERIOD_S, Member, Membership, steady_period_s
from dualplane.policy.cluster.records import Records
from dualplane.schemas.records.cluster import ServiceRecord

_LATE_S = 0.05
_TIED_TO_A_BOX = ("worker", "runner")
"""Another of these is more capacity, and no replacement for one that died."""


class ServiceChanges(NamedTuple):
    """The services' records to write, and the names of those to delete."""

    write: list[ServiceRecord]
    delete: list[str]


def record_name(member: Member) -> str:
    return f"{member.heartbeat.role}/{member.name}"


def has_heard_all(records: Records, membership: Membership) -> bool:
    """Whether a gateway that starts has listened for long enough. A service that has no record yet is still quick."""
    awaited = (each for each in records.of(ServiceRecord).values() if not each.died_at)
    periods_s = [steady_period_s(each.role) for each in awaited if not membership.find(each.role, each.service)]
    return membership.listened_s >= max(periods_s, default=HEARTBEAT_PERIOD_S) + _LATE_S


def expected_services(records: Records, membership: Membership, now: float) -> dict[str, ServiceRecord]:
    """What the records should be. It does not wait for them, since the store may be what is broken."""
    stored = records.of(ServiceRecord)
    expected = {name: each for name, each in stored.items() if not membership.has_left(each.role, each.service)}
    newcomers = []
    for member in membership.members():
        name, is_dead = record_name(member), membership.is_dead(member.heartbeat.role, member.name)
        if is_dead and records.was_deleted(ServiceRecord, name):
            continue
        died_at = (name in stored and stored[name].died_at) or round(now - membership.silent_s(member), 1)
        expected[name] = ServiceRecord(name=name, host=member.heartbeat.host, died_at=died_at if is_dead else None)
        if records.revision(ServiceRecord, name) is None and not is_dead:  # One that returns replaces nobody.
            newcomers.append(expected[name])
    # A container that is made anew has a new name, and may have said goodbye while no gateway listened.
    for newcomer in newcomers:
        absent = [each for each in _absent(expected, membership) if each.role == newcomer.role]
        if replaced := next((each for each in absent if not each.died_at or each.role not in _TIED_TO_A_BOX), None):
            del expected[replaced.name]
    return expected


def missing_services(records: Records, membership: Membership, now: float) -> list[ServiceRecord]:
    return _absent(expected_services(records, membership, now), membership)


def plan_service_records(records: Records, membership: Membership, now: float) -> ServiceChanges:
    stored, expected = records.of(ServiceRecord), expected_services(records, membership, now)
    if membership.listened_s <= GRACE_S:  # Until then, nobody knows whom a newcomer replaces.
        heard = [record_name(member) for member in membership.members() if membership.is_heard(member)]
        # With its tombstone left in place, one that dies now would pass for forgotten.
        back = [expected[name] for name in heard if records.was_deleted(ServiceRecord, name)]
        gone = [name for name, each in stored.items() if membership.has_left(each.role, each.service)]
        return ServiceChanges(back, gone)
    return ServiceChanges(
        write=[each for name, each in expected.items() if stored.get(name) != each],
        delete=[name for name in stored if name not in expected],
    )


def _absent(expected: dict[str, ServiceRecord], membership: Membership) -> list[ServiceRecord]:
    def is_absent(each: ServiceRecord) -> bool:
        member = membership.find(each.role, each.service)
        is_heard = member is not None and membership.is_heard(member)
        return not is_heard and (each.died_at is not None or membership.is_dead(each.role, each.service))

    return [each for _, each in sorted(expected.items()) if is_absent(each)]
