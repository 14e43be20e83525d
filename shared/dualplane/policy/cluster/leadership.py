"""Which scheduler decides. Two at once would do no harm, since every write is a compare-and-set."""

from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.schemas.records.cluster import LeaderRecord

LEADER_KEY = "scheduler"


def leader(records: Records) -> str | None:
    record = records.of(LeaderRecord).get(LEADER_KEY)
    return record.holder if record else None


def needs_new_leader(records: Records, membership: Membership) -> bool:
    holder = leader(records)
    if holder is None or membership.is_dead("scheduler", holder):
        return True
    member = membership.find("scheduler", holder)
    return member is not None and member.heartbeat.store_outage is not None
