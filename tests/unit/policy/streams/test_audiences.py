from dualplane.policy.cluster.records import Records
from dualplane.policy.streams.audiences import audiences, readers_by_tenant
from dualplane.schemas.records.cluster import SubscriptionRecord


def test_a_tenant_with_too_many_patterns_ends_batching_for_itself_alone():
    records = Records()
    for tenant, count in (("big", 257), ("shop", 200), ("yard", 200)):
        for number in range(count):
            records.assume(SubscriptionRecord(name=f"{tenant}/s{number}", pattern=f"{tenant}/{number}-*"))
    audience_of = audiences(readers_by_tenant(records))
    assert audience_of("big/1-a") != audience_of("big/1-b")
    assert audience_of("big/1-a").queues is None
    assert audience_of("shop/1-a") == audience_of("shop/1-b") != audience_of("shop/2-a")
    assert audience_of("shop/1-a").queues == {"subscription.s1.1"}
    assert audience_of("other/a") == audience_of("other/b")
