from dualplane.policy.cluster.leadership import LEADER_KEY, needs_new_leader
from dualplane.schemas.records.cluster import LeaderRecord
from tests.support.fakes.cluster import FakeCluster


def test_a_standby_scheduler_takes_over_only_from_a_leader_that_is_dead_or_helpless():
    cluster = FakeCluster()
    cluster.put(LeaderRecord(name=LEADER_KEY, holder="other"))
    cluster.member("scheduler", "other")
    cluster.wait(10)
    assert not needs_new_leader(cluster.records, cluster.membership)
    cluster.member("scheduler", "other", store_outage="the store did not answer")
    cluster.wait(0.25)
    assert needs_new_leader(cluster.records, cluster.membership)
    cluster.member("scheduler", "other")
    cluster.wait(0.25)
    del cluster.beating["other"]
    cluster.wait(1.5)
    assert needs_new_leader(cluster.records, cluster.membership)
