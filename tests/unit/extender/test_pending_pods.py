import pytest

from dualplane.extender.cache import KubernetesCache, NamespaceFacts, NodeFacts, PodFacts
from dualplane.extender.pending_pods import FRESH_S, PATIENCE_S, STUCK_S, Evict, PendingPods, PoolView, Wake
from dualplane.policy.tenancy.device_allocation import DEVICES
from dualplane.policy.tenancy.entitlements import overbooking_now
from dualplane.schemas.errors import Refused
from dualplane.schemas.site.spec import TenantSpec
from tests.support.fakes.cluster import FakeCluster, device, loaded

TENANTS = {"owner": TenantSpec(guaranteed={"gpu": 2}), "guest": TenantSpec(), "capped": TenantSpec(ceiling={"gpu": 1})}
NODES = ["x", "y"]


@pytest.fixture
def pending():
    cache = KubernetesCache()
    cache.nodes |= {name: NodeFacts(name, "T4", {DEVICES: 1}) for name in NODES}
    cache.namespaces |= {name: NamespaceFacts(name, name) for name in TENANTS}
    cache.namespaces["house"] = NamespaceFacts("house", exempt=True)
    pending = PendingPods(cache)
    pending.note_cluster(PoolView(TENANTS))
    return pending


def seen(pending, path, node=None):
    pod = pending.cache.pods[path] = PodFacts(path, *path.split("/"), {DEVICES: 1}, node, queued=node is None)
    pending.note_change()
    pending.note_pod(path)
    return pod


def gone(pending, path):
    del pending.cache.pods[path]
    pending.note_pod(path)


def refusal(pending, pod, now_s=0.0, nodes=NODES):
    with pytest.raises(Refused) as caught:
        pending.filter_nodes(pod, nodes, now_s)
    return str(caught.value)


def test_a_pod_counts_once_from_its_clearing_until_it_is_seen_bound(pending):
    first, second = seen(pending, "capped/1"), seen(pending, "capped/2")
    pending.filter_nodes(first, NODES, 0)
    assert "ceiling of 1" in refusal(pending, second)
    pending.begin_binding(first.uid, "y")
    assert "ceiling of 1" in refusal(pending, second)
    pending.end_binding(first.uid, 0, bound=True)
    assert pending.next_actions(100 * PATIENCE_S) == []
    assert "ceiling of 1" in refusal(pending, second)
    seen(pending, first.uid, "y")
    assert [job.box for job in pending.view().running] == ["y"]


def test_a_binding_that_failed_counts_until_the_watch_has_had_time_to_tell(pending):
    first, second = seen(pending, "capped/1"), seen(pending, "capped/2")
    pending.filter_nodes(first, NODES, 0)
    pending.begin_binding(first.uid, "x")
    pending.end_binding(first.uid, 0, bound=False)
    assert "being bound" in refusal(pending, first)
    assert "ceiling" in refusal(pending, second)
    assert pending.next_actions(PATIENCE_S) == [Wake(first)]


def test_two_pods_that_are_sent_to_one_gpu_do_not_both_get_it(pending):
    first, second = seen(pending, "guest/1"), seen(pending, "guest/2")
    assert pending.filter_nodes(first, NODES, 0) == ["x", "y"]
    assert pending.filter_nodes(second, NODES, 0) == ["y"]
    with pytest.raises(Refused, match="gone to another"):
        pending.begin_binding(first.uid, "y")
    assert pending.begin_binding(second.uid, "y") == second


def test_a_pod_that_passed_the_filter_before_a_restart_is_not_bound(pending):
    with pytest.raises(Refused, match="no longer kept"):
        pending.begin_binding(seen(pending, "guest/1").uid, "x")


def test_a_place_is_not_kept_for_a_pod_that_never_comes(pending):
    seen(pending, "guest/running", "x")
    owner, entry = seen(pending, "owner/1"), seen(pending, "guest/1")
    pending.expect_queued()
    assert "nothing that fits is idle" in refusal(pending, entry)
    assert pending.next_actions(0) == [Wake(owner)]
    assert pending.next_actions(PATIENCE_S) == [Wake(entry)]


def test_nobody_is_evicted_on_an_old_list_of_nodes(pending):
    running = [seen(pending, f"guest/{node}", node) for node in NODES]
    owner = seen(pending, "owner/1")
    assert "taken back on y" in refusal(pending, owner, nodes=["y"])
    assert pending.next_actions(FRESH_S) == [Wake(owner)]
    refusal(pending, owner, FRESH_S, nodes=["x"])
    assert pending.next_actions(FRESH_S) == [Evict(running[0], owner, despite_budget=False)]
    pending.note_evicted(running[0])
    assert pending.next_actions(FRESH_S) == []


def test_nobody_is_evicted_for_an_owner_that_has_gone_meanwhile(pending):
    entry, owner = seen(pending, "guest/1", "x"), seen(pending, "owner/1")
    refusal(pending, owner, nodes=["x"])
    assert pending.is_victim(entry)
    gone(pending, owner.uid)
    assert not pending.is_victim(entry)


def test_an_owner_stops_waiting_for_a_victim_that_never_ends(pending):
    first, second = (seen(pending, f"guest/{node}", node) for node in NODES)
    owner = seen(pending, "owner/1")
    pending.note_evicted(first)
    refusal(pending, owner)
    assert pending.next_actions(0) == []
    refusal(pending, owner, STUCK_S)
    assert pending.next_actions(STUCK_S) == [Evict(second, owner, despite_budget=False)]


def test_a_new_worker_waits_for_the_gpu_of_the_one_that_it_replaces(pending):
    seen(pending, "guest/1", "x")
    pending.cache.pods["house/old"] = seen(pending, "house/old", "y")._replace(draining=True)
    assert "taken back on y" in refusal(pending, seen(pending, "house/new"))
    assert pending.next_actions(0) == []


def test_a_borrower_that_is_not_yet_bound_loses_its_place_and_not_its_life(pending):
    entry, owner = seen(pending, "guest/1"), seen(pending, "owner/1")
    pending.filter_nodes(entry, ["x"], 0)
    refusal(pending, owner, nodes=["x"])
    assert pending.next_actions(0) == []
    assert pending.filter_nodes(owner, ["x"], 0) == ["x"]


def test_pods_of_a_tenant_that_the_store_has_lost_are_left_alone(pending):
    for node in NODES:
        seen(pending, f"guest/{node}", node)
    pending.note_cluster(PoolView({"owner": TENANTS["owner"]}))
    refusal(pending, seen(pending, "owner/1"))
    assert (pending.next_actions(0), pending.view().gpus()) == ([], {})
    assert "there is no tenant 'guest'" in refusal(pending, seen(pending, "guest/new"))


def test_a_new_list_drops_only_the_pods_that_it_should_have_had(pending):
    early, late = seen(pending, "guest/early"), seen(pending, "guest/late")
    pending.filter_nodes(early, NODES, 1)
    pending.filter_nodes(late, NODES, 3)
    pending.cache.pods.clear()
    pending.note_all_pods(listed_s=2)
    assert [job.id for job in pending.view().running] == [late.uid]


def test_a_node_that_is_not_ready_leaves_the_pool(pending):
    pending.cache.nodes["x"] = pending.cache.nodes["x"]._replace(ready=False)
    assert pending.filter_nodes(seen(pending, "guest/1"), NODES, 0) == ["y"]
    gone(pending, "guest/1")
    assert (pending.view().gpus(), pending.view().running) == ({"T4": 1}, [])


def test_a_workers_load_is_its_own_pods_and_not_a_namesakes(pending):
    seen(pending, "house/worker-1", "x")
    seen(pending, "guest/worker-1", "y")
    pending.note_cluster(PoolView(TENANTS, host_loads={"worker-1": 0.7, "elsewhere": 0.9}))
    assert {box.name: box.load for box in pending.view().boxes} == {"x": 0.7, "y": 0.0}


def test_guarantees_that_the_gateway_accepts_are_met_in_full():
    fake = FakeCluster()
    fake.worker("w", 0.01, slots=4)
    fake.member("extender", "e", devices=[device("gpu", "A100")] * 10)
    fake.wait(1)
    tenants = {"a": TenantSpec(guaranteed={"A100": 8}), "b": TenantSpec(guaranteed=0.5)}
    assert overbooking_now(tenants, fake.records, fake.membership) is None
    quotas = PoolView(tenants).with_workers(fake.records, fake.membership).quotas({"A100": 10})
    assert (quotas["a"].guaranteed, quotas["b"].guaranteed) == ({"A100": 8}, {"A100": 1})


def test_a_wobble_in_the_workers_speed_changes_no_guarantee():
    fake, devices, cluster, seen = FakeCluster(), [device("cpu"), device("cuda:0", "T4")], PoolView(), []
    for gpu_s in (0.010, 0.011, 0.030):
        fake.box("w", devices, loaded(devices, 0.03, gpu_s))
        fake.wait(1)
        cluster = cluster.with_workers(fake.records, fake.membership)
        seen.append(round(cluster.capacity["T4"], 2))
    assert seen == [0.75, 0.75, 0.5]
