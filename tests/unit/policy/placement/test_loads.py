"""How the scheduler and the migrator see mixed boxes, profiles and heat."""

from collections import Counter

import pytest

from dualplane.policy.migration.rebalancing import PATIENCE_S, Rebalancer
from dualplane.policy.placement.pool import Pool
from dualplane.policy.tenancy.entitlements import relative_capacity
from dualplane.schemas.control.heartbeat import ModelReport
from dualplane.schemas.records.cluster import DrainRecord, ModelRecord, StreamRecord
from tests.support.fakes.cluster import MODEL, FakeCluster, device, loaded

CPU, GPU = device("cpu", "xeon", slots=4), device("cuda:0", "t4", slots=2)
MIXED = [CPU, GPU]


@pytest.fixture
def cluster():
    return FakeCluster()


def most_fps(cluster, worker, **spec):
    cluster.stream("t/asked", **spec)
    cluster.wait(1)
    pool = Pool(cluster.records, cluster.membership)
    return 1 / pool.frame_cost(pool.demand(cluster.records.of(StreamRecord)["t/asked"]), pool.workers[worker])


def moves(cluster):
    rebalancer = Rebalancer()
    cluster.schedule()
    rebalancer.plan(cluster.records, cluster.membership, (), cluster.now_s)
    cluster.wait(PATIENCE_S)
    return [
        (move.source, move.target) for move in rebalancer.plan(cluster.records, cluster.membership, (), cluster.now_s)
    ]


def run(cluster, worker, devices, *times_s, streams, **spec):
    names = [f"t/{worker}{number}" for number in range(streams)]
    for name in names:
        cluster.stream(name, **spec)
    cluster.box(worker, devices, loaded(devices, *times_s), running=names, fps=10)


def test_each_better_source_of_a_service_time_replaces_the_last(cluster):
    cluster.box("a", [CPU])
    cluster.box("other kind", [GPU], loaded([GPU], 0.5))
    assert most_fps(cluster, "a") == pytest.approx(4 / 0.5)
    cluster.profile("xeon", 0.4, samples=[])
    assert most_fps(cluster, "a") == pytest.approx(4 / 0.4, rel=0.03)
    cluster.box("same kind", [CPU], loaded([CPU], 0.3))
    assert most_fps(cluster, "a") == pytest.approx(4 / 0.3)
    cluster.profile("xeon", 0.1, correction=2)
    assert most_fps(cluster, "a") == pytest.approx(4 / 0.2, rel=0.03)
    cluster.box("a", [CPU], loaded([CPU], 0.1))
    assert most_fps(cluster, "a") == pytest.approx(4 / 0.1)


def test_with_profiles_streams_are_shared_out_before_any_worker_has_loaded_the_model(cluster):
    cluster.box("quick", [device("cpu", "new")])
    cluster.box("slow", [device("cpu", "old")])
    for number in range(8):
        cluster.stream(f"t/{number}", fps=10)
    assert set(cluster.schedule().values()) == {None}
    cluster.profile("new", 0.01)
    cluster.profile("old", 0.03)
    assert Counter(cluster.schedule().values()) == {"quick": 6, "slow": 2}


def test_a_profile_alone_refuses_nothing(cluster):
    cluster.box("a", [CPU])
    cluster.profile("xeon", 0.5)
    cluster.stream("t/cam", fps=50)
    assert cluster.schedule() == {"t/cam": None}
    assert (cluster.records.assignment("t/cam").refused, cluster.orders()["a"].warm) == (False, [MODEL])
    cluster.box("a", [CPU], loaded([CPU], 0.05))
    assert cluster.schedule() == {"t/cam": "a"}


def test_the_migrator_moves_more_to_a_new_worker_that_its_profile_shows_to_be_quick(cluster):
    run(cluster, "a", [CPU], 0.08, streams=4)
    cluster.box("new", [GPU])
    assert moves(cluster) == [("a", "new")]
    cluster.profile("t4", 0.005)
    assert moves(cluster) == [("a", "new")] * 3


def test_a_mixed_box_can_do_the_sum_of_its_devices_that_are_in_time(cluster):
    cluster.box("a", MIXED, loaded(MIXED, 0.4, 0.02))
    assert most_fps(cluster, "a", deadline=1) == pytest.approx(10 + 50)
    assert most_fps(cluster, "a", deadline=0.25) == pytest.approx(50)
    assert most_fps(cluster, "a", deadline=0.25, delivery="lossless") == pytest.approx(10 + 50)


def test_a_device_with_a_fault_is_no_capacity(cluster):
    cluster.box("a", [CPU, GPU.model_copy(update={"fault": "it fell off the bus"})], loaded(MIXED, 0.4, 0.02))
    assert most_fps(cluster, "a") == pytest.approx(10)


def test_another_mix_of_the_same_devices_is_reckoned_device_by_device(cluster):
    cluster.box("a", MIXED, loaded(MIXED, 0.4, 0.02))
    cluster.box("b", [*MIXED, device("cuda:1", "t4", slots=2)])
    cluster.box("c", [CPU])
    assert [most_fps(cluster, name) for name in "bc"] == pytest.approx([110, 10])
    assert len({cluster.membership.find("worker", name).device for name in "abc"}) == 3


def test_a_live_stream_goes_to_a_worker_that_is_too_slow_only_if_all_are(cluster):
    cluster.box("slow", [CPU], loaded([CPU], 0.4))
    cluster.stream("t/first", fps=1, deadline=0.25)
    assert cluster.schedule() == {"t/first": "slow"}
    run(cluster, "quick", [GPU], 0.01, streams=8, fps=10)
    cluster.stream("t/second", fps=1, deadline=0.25)
    assert cluster.schedule()["t/second"] == "quick"


@pytest.mark.parametrize(("deadline", "expected"), [(1, True), (0.25, False)])
def test_nothing_moves_to_where_it_would_be_late(cluster, deadline, expected):
    many_cores = [device("cpu", "xeon", slots=32)]
    run(cluster, "quick", [GPU], 0.08, streams=2, deadline=deadline)
    cluster.box("slow", many_cores, loaded(many_cores, 0.4))
    assert bool(moves(cluster)) == expected


@pytest.mark.parametrize(("cores", "share"), [(2, 0.05), (40, 0.1)])
def test_decoding_takes_only_from_the_cpu_part_of_a_mixed_box(cluster, cores, share):
    cluster.box("a", MIXED, loaded(MIXED, 0.36, 0.01), host="h")
    cluster.member("ingest", "i", {"t/cam": "running"}, {"decode_cores": cores})
    cluster.wait(1)
    assert Pool(cluster.records, cluster.membership).workers["a"].reserved == pytest.approx(share)


def gpus(cluster, **health_by_worker):
    for name, health in health_by_worker.items():
        devices = [device("cuda:0", "t4", **health)]
        cluster.box(name, devices, loaded(devices, 0.001))


def test_equal_workers_fill_from_the_coolest_and_an_unknown_one_is_in_the_middle(cluster):
    throttled = {"temperature_c": 50, "throttled": True}
    gpus(cluster, a=throttled, b={"temperature_c": 85}, c={}, d={"temperature_c": 55})
    for number in range(5):
        cluster.stream(f"t/{number}")
    assert list(cluster.schedule().values()) == ["d", "c", "b", "a", "d"]


@pytest.mark.parametrize("drained", [False, True])
def test_a_stream_that_has_to_move_goes_to_the_cooler_worker(cluster, drained):
    gpus(cluster, hot={"temperature_c": 85}, mild={"temperature_c": 55})
    run(cluster, "busy", [GPU], 0.001, streams=2 - drained)
    if drained:
        cluster.put(DrainRecord(name="busy"))
    assert moves(cluster) == [("busy", "mild")]


def test_heat_alone_moves_nothing(cluster):
    run(cluster, "hot", [device("cuda:0", temperature_c=95, throttled=True)], 0.01, streams=3)
    run(cluster, "cool", [device("cuda:0", temperature_c=40)], 0.01, streams=2)
    assert moves(cluster) == []


def test_a_start_carries_the_costs_of_both_stages_for_the_devices_that_were_timed(cluster):
    second = ModelRecord(name="second", source="", sha256="1", options=MODEL.options)
    cluster.put(second)
    cluster.box("a", MIXED)
    cluster.profile("xeon", 0.1, correction=2)
    cluster.profile("t4", 0.01, samples=[])
    cluster.profile("t4", 0.01, model=second)
    cluster.stream("t/cam", classify={"model": "second"})
    cluster.schedule()
    costs = cluster.orders()["a"].costs
    assert {identity: list(each) for identity, each in costs.items()} == {
        MODEL.identity: ["cpu"],
        second.identity: ["cuda:0"],
    }
    assert costs[MODEL.identity]["cpu"].of(4) == pytest.approx(0.8, rel=0.03)


def test_a_worker_is_told_its_costs_once_they_are_whole_and_until_it_has_them(cluster):
    def told(report):
        cluster.box("a", MIXED, report)
        cluster.wait(1)
        return [list(costs) for orders in cluster.orders().values() for costs in orders.costs.values()]

    assert told(loaded(MIXED, 0.1, 0.01)) == []
    cluster.profile("xeon", 0.1)
    assert told(loaded(MIXED, 0.1, 0.01)) == []
    cluster.profile("t4", 0.01)
    assert told(ModelReport(identity=MODEL.identity, state="loading")) == []
    assert told(loaded(MIXED, 0.1, 0.01)) == [["cpu", "cuda:0"]]
    assert told(loaded(MIXED, 0.1, 0.01, profiled=True)) == []


@pytest.mark.parametrize(
    ("slot_s", "gpu_s", "fps"),
    [(0.02, 0.02, 50), (0.16, 0.02, 50), (0.02, 0.001, 400), (0.02, None, 50)],
    ids=["idle", "slots wait for each other", "decoding is the limit", "not reported"],
)
def test_a_gpus_time_counts_once_and_not_for_each_slot(cluster, slot_s, gpu_s, fps):
    devices = [device("cuda:0", "t4", slots=8)]
    cluster.box("a", devices, loaded(devices, slot_s, gpu_s=gpu_s))
    cluster.box("cold", devices)
    assert (most_fps(cluster, "a"), most_fps(cluster, "cold")) == pytest.approx((fps, fps))


def test_so_does_its_time_in_a_profile_and_in_the_pools_shares(cluster):
    cluster.box("a", [device("cuda:0", "t4", slots=8)])
    cluster.box("b", [CPU], loaded([CPU], 0.08))
    cluster.profile("t4", 0.02, correction=8)
    assert most_fps(cluster, "a") == pytest.approx(50, rel=0.05)
    shares = relative_capacity(cluster.membership.alive("worker"), cluster.records, cluster.membership)
    assert shares.by_worker == pytest.approx({"a": 0.5, "b": 0.5}, rel=0.05)


def test_and_its_time_in_later_stages(cluster):
    devices = [device("cuda:0", "t4", slots=8)]
    cluster.box("a", devices, loaded(devices, 0.02, gpu_s=0.02))
    cluster.stream("t/asked")
    cluster.schedule()
    cluster.box(
        "a", devices, loaded(devices, 0.02, gpu_s=0.02), running=["t/asked"], stage_s={"classify": 0.1}, gpu_s=0.03
    )
    assert most_fps(cluster, "a") == pytest.approx(20)
