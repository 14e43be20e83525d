from dualplane.policy.cluster.leadership import LEADER_KEY, needs_new_leader
from dualplane.schemas.records.cluster import LeaderRecord
from tests.support.fakes.cluster import World


def test_a_standby_scheduler_takes_over_only_from_a_leader_that_is_dead_or_helpless():
    world = World()
    world.put(LeaderRecord(name=LEADER_KEY, holder="other"))
    world.member("scheduler", "other")
    world.wait(10)
    assert not needs_new_leader(world.records, world.membership)
    world.member("scheduler", "other", store_outage="the store did not answer")
    world.wait(0.25)
    assert needs_new_leader(world.records, world.membership)
    world.member("scheduler", "other")
    world.wait(0.25)
    del world.beating["other"]
    world.wait(1.5)
    assert needs_new_leader(world.records, world.membership)
