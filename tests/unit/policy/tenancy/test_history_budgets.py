import pytest

from dualplane.policy.cluster.records import Records
from dualplane.policy.tenancy.history_budgets import history_caps
from dualplane.schemas.limits import MIB
from dualplane.schemas.records.cluster import BrokerCapacityRecord, StreamRecord, TenantRecord
from dualplane.schemas.site.spec import StreamSpec
from dualplane.schemas.wire.queues import history_queues

GIB = 1024 * MIB


def limits(disk_bytes, tenants=1, streams=0):
    """By tenant, for events, reports and pictures: what holds, whether it is a cap or the queue's own bound."""
    records = Records()
    records.assume(BrokerCapacityRecord(memory_bytes=2 * 10**9, disk_bytes=disk_bytes))
    for number in range(1, tenants):
        records.assume(TenantRecord(name=f"t{number}"))
    for number in range(streams):
        records.assume(StreamRecord(name=f"default/{number}", spec=StreamSpec(model="m")))
    caps = history_caps(records)
    return {tenant: [caps[tenant][each.group] or each for each in history_queues(tenant)] for tenant in caps}


@pytest.mark.parametrize("tenants", [1, 3, 200])
@pytest.mark.parametrize("disk_bytes", [4 * GIB, 100 * GIB, 20_000 * GIB])
def test_all_tenants_together_stay_within_a_part_of_the_broker(disk_bytes, tenants):
    queues = [each for own in limits(disk_bytes, tenants, streams=10).values() for each in own]
    assert sum(each.max_bytes for each in queues) <= disk_bytes / 8
    assert sum(each.max_messages for each in queues) * 64 <= 2 * 10**9 / 32


def test_a_small_disk_costs_pictures_before_events():
    assert [each.max_bytes for each in limits(100 * GIB)["default"]] == [GIB, GIB // 2, 4 * GIB]
    assert [each.max_bytes for each in limits(20 * GIB)["default"]] == [GIB, GIB // 2, GIB]


def test_idle_tenants_leave_a_busy_one_hours_of_events_and_keep_some_room():
    found = limits(50 * GIB, tenants=20, streams=500)
    assert found["default"][0].max_messages > 6 * 60 * 500
    assert found["default"][0].max_bytes == GIB
    assert found["t1"][0].max_bytes >= 64 * MIB
