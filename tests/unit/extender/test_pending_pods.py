import pytest

from dualplane.extender.cache import KubernetesCache, NamespaceFacts, NodeFacts, PodFacts
from dualplane.extender.pending_pods import FRESH_S, PATIENCE_S, STUCK_S, Evict, PendingPods, PoolView, Wake
from dualplane.policy.tenancy.device_allocation import DEVICES
from dualplane.policy.tenancy.entitlements import overbooking_now
from dualplane.schemas.errors import Refused
from dualplane.schemas.site.spec import TenantSpec
from tests.support.fakes.cluster import World, device, loaded

TENANTS = {"owner": TenantSpec(guaranteed={"gpu": 2}), "guest": TenantSpec(), "capped": TenantSpec(ceiling={"gpu": 1})}
NODES = ["x", "y"]


@pytest.fixture
def room():
    cache = KubernetesCache()
    cache.nodes |= {name: NodeFacts(name, "T4", {DEVICES: 1}) for name in NODES}
    cache.namespaces |= {name: NamespaceFacts(name, name) for name in TENANTS}
    cache.namespaces["house"] = NamespaceFacts("house", exempt=True)
    room = PendingPods(cache)
    room.note_cluster(PoolView(TENANTS))
    return room


def seen(room, path, node=None):
    pod = room.cache.pods[path] = PodFacts(path, *path.split("/"), {DEVICES: 1}, node, queued=node is None)
    room.note_change()
    room.note_pod(path)
    return pod


def gone(room, path):
    del room.cache.pods[path]
    room.note_pod(path)


def refusal(room, pod, now_s=0.0, nodes=NODES):
    with pytest.raises(Refused) as caught:
        room.filter_nodes(pod, nodes, now_s)
    return str(caught.value)


def test_a_pod_counts_once_from_its_clearing_until_it_is_seen_bound(room):
    first, second = seen(room, "capped/1"), seen(room, "capped/2")
    room.filter_nodes(first, NODES, 0)
    assert "ceiling of 1" in refusal(room, second)
    room.begin_binding(first.uid, "y")
    assert "ceiling of 1" in refusal(room, second)
    room.end_binding(first.uid, 0, bound=True)
    assert room.next_actions(100 * PATIENCE_S) == []
    assert "ceiling of 1" in refusal(room, second)
    seen(room, first.uid, "y")
    assert [job.box for job in room.view().running] == ["y"]


def test_a_binding_that_failed_counts_until_the_watch_has_had_time_to_tell(room):
    first, second = seen(room, "capped/1"), seen(room, "capped/2")
    room.filter_nodes(first, NODES, 0)
    room.begin_binding(first.uid, "x")
    room.end_binding(first.uid, 0, bound=False)
    assert "being bound" in refusal(room, first)
    assert "ceiling" in refusal(room, second)
    assert room.next_actions(PATIENCE_S) == [Wake(first)]


def test_two_pods_that_are_sent_to_one_gpu_do_not_both_get_it(room):
    first, second = seen(room, "guest/1"), seen(room, "guest/2")
    assert room.filter_nodes(first, NODES, 0) == ["x", "y"]
    assert room.filter_nodes(second, NODES, 0) == ["y"]
    with pytest.raises(Refused, match="gone to another"):
        room.begin_binding(first.uid, "y")
    assert room.begin_binding(second.uid, "y") == second


def test_a_pod_that_was_cleared_before_a_restart_is_not_bound(room):
    with pytest.raises(Refused, match="no longer kept"):
        room.begin_binding(seen(room, "guest/1").uid, "x")


def test_a_place_is_not_kept_for_a_pod_that_never_comes(room):
    seen(room, "guest/running", "x")
    owner, entry = seen(room, "owner/1"), seen(room, "guest/1")
    room.expect_queued()
    assert "nothing that fits is idle" in refusal(room, entry)
    assert room.next_actions(0) == [Wake(owner)]
    assert room.next_actions(PATIENCE_S) == [Wake(entry)]


def test_nobody_is_evicted_on_an_old_list_of_nodes(room):
    running = [seen(room, f"guest/{node}", node) for node in NODES]
    owner = seen(room, "owner/1")
    assert "taken back on y" in refusal(room, owner, nodes=["y"])
    assert room.next_actions(FRESH_S) == [Wake(owner)]
    refusal(room, owner, FRESH_S, nodes=["x"])
    assert room.next_actions(FRESH_S) == [Evict(running[0], owner, despite_budget=False)]
    room.note_evicted(running[0])
    assert room.next_actions(FRESH_S) == []


def test_nobody_is_evicted_for_an_owner_that_has_gone_meanwhile(room):
    entry, owner = seen(room, "guest/1", "x"), seen(room, "owner/1")
    refusal(room, owner, nodes=["x"])
    assert room.is_victim(entry)
    gone(room, owner.uid)
    assert not room.is_victim(entry)


def test_an_owner_stops_waiting_for_a_victim_that_never_ends(room):
    first, second = (seen(room, f"guest/{node}", node) for node in NODES)
    owner = seen(room, "owner/1")
    room.note_evicted(first)
    refusal(room, owner)
    assert room.next_actions(0) == []
    refusal(room, owner, STUCK_S)
    assert room.next_actions(STUCK_S) == [Evict(second, owner, despite_budget=False)]


def test_a_new_worker_waits_for_the_gpu_of_the_one_that_it_replaces(room):
    seen(room, "guest/1", "x")
    room.cache.pods["house/old"] = seen(room, "house/old", "y")._replace(draining=True)
    assert "taken back on y" in refusal(room, seen(room, "house/new"))
    assert room.next_actions(0) == []


def test_a_borrower_that_is_not_yet_bound_loses_its_place_and_not_its_life(room):
    entry, owner = seen(room, "guest/1"), seen(room, "owner/1")
    room.filter_nodes(entry, ["x"], 0)
    refusal(room, owner, nodes=["x"])
    assert room.next_actions(0) == []
    assert room.filter_nodes(owner, ["x"], 0) == ["x"]


def test_pods_of_a_tenant_that_the_store_has_lost_are_left_alone(room):
    for node in NODES:
        seen(room, f"guest/{node}", node)
    room.note_cluster(PoolView({"owner": TENANTS["owner"]}))
    refusal(room, seen(room, "owner/1"))
    assert (room.next_actions(0), room.view().gpus()) == ([], {})
    assert "there is no tenant 'guest'" in refusal(room, seen(room, "guest/new"))


def test_a_new_list_drops_only_the_pods_that_it_should_have_had(room):
    early, late = seen(room, "guest/early"), seen(room, "guest/late")
    room.filter_nodes(early, NODES, 1)
    room.filter_nodes(late, NODES, 3)
    room.cache.pods.clear()
    room.note_all_pods(listed_s=2)
    assert [job.id for job in room.view().running] == [late.uid]


def test_a_node_that_is_not_ready_leaves_the_pool(room):
    room.cache.nodes["x"] = room.cache.nodes["x"]._replace(ready=False)
    assert room.filter_nodes(seen(room, "guest/1"), NODES, 0) == ["y"]
    gone(room, "guest/1")
    assert (room.view().gpus(), room.view().running) == ({"T4": 1}, [])


def test_a_workers_load_is_its_own_pods_and_not_a_namesakes(room):
    seen(room, "house/worker-1", "x")
    seen(room, "guest/worker-1", "y")
    room.note_cluster(PoolView(TENANTS, host_loads={"worker-1": 0.7, "elsewhere": 0.9}))
    assert {box.name: box.load for box in room.view().boxes} == {"x": 0.7, "y": 0.0}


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
