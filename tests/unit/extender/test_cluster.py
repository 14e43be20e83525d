from dualplane.extender.pending_pods import PoolView
from dualplane.policy.tenancy.entitlements import overbooking_now
from dualplane.schemas.site.tenants import TenantSpec
from tests.support.fakes.cluster import World, device, loaded


def test_guarantees_that_the_gateway_accepts_are_met_in_full():
    world = World()
    world.worker("w", 0.01, slots=4)
    world.member("extender", "e", devices=[device("gpu", "A100")] * 10)
    world.wait(1)
    tenants = {"a": TenantSpec(guaranteed={"A100": 8}), "b": TenantSpec(guaranteed=0.5)}
    assert overbooking_now(tenants, world.records, world.membership) is None
    quotas = PoolView(tenants).with_workers(world.records, world.membership).quotas({"A100": 10})
    assert (quotas["a"].guaranteed, quotas["b"].guaranteed) == ({"A100": 8}, {"A100": 1})


def test_a_wobble_in_the_workers_speed_changes_no_guarantee():
    world, devices, cluster, seen = World(), [device("cpu"), device("cuda:0", "T4")], PoolView(), []
    for gpu_s in (0.010, 0.011, 0.030):
        world.box("w", devices, loaded(devices, 0.03, gpu_s))
        world.wait(1)
        cluster = cluster.with_workers(world.records, world.membership)
        seen.append(round(cluster.capacity["T4"], 2))
    assert seen == [0.75, 0.75, 0.5]
