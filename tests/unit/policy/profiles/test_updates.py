"""The predictor's decisions."""

import itertools

import pytest

from dualplane.policy.profiles import profiling_plan, updates
from dualplane.policy.profiles.profiling_plan import ProfilingPlanner
from dualplane.policy.profiles.updates import ModelOnDevice, amended_profiles, next_estimate, stale_profiles
from dualplane.schemas.control.heartbeat import ModelReport
from dualplane.schemas.records.cluster import DrainRecord, ModelRecord
from tests.support.fakes.cluster import MODEL, FakeCluster, device, loaded

CPU, GPU = device("cpu", "xeon"), device("cuda:0", "t4")
OTHER = ModelRecord(name="other", source="", sha256="1", options=MODEL.options)
DAY_S = 24 * 3600


@pytest.fixture
def cluster():
    return FakeCluster()


def asked(cluster, plan, seconds=profiling_plan.IDLE_S + 1):
    """Each request that is made in so many seconds."""
    tasks = []
    for _ in range(round(seconds)):
        cluster.wait(1)
        tasks.append(plan.next_request(cluster.records, cluster.membership, cluster.now_s))
    return [f"{task.model.name} on {task.worker} {task.device}" for task in tasks if task]


def run(cluster, worker, fps, **box):
    cluster.stream(f"t/{worker}")
    cluster.box(worker, [CPU], loaded([CPU], 0.01), running=[f"t/{worker}"], fps=fps, **box)
    cluster.schedule()


def test_each_model_is_timed_once_on_each_kind_of_device_and_one_at_a_time(cluster):
    cluster.put(OTHER)
    cluster.box("a", [CPU, GPU])
    cluster.box("b", [CPU])
    plan, seen = ProfilingPlanner(), []
    while requests := asked(cluster, plan):
        seen += requests
        cluster.profile(plan.task.pair.device, 0.01, model=plan.task.model)
        plan.close(cluster.now_s)
    assert sorted(seen) == ["m on a cpu", "m on a cuda:0", "other on a cpu", "other on a cuda:0"]


def test_the_least_busy_worker_is_asked_once_it_has_been_calm_for_a_while(cluster):
    run(cluster, "a", fps=30)
    run(cluster, "b", fps=10)
    plan = ProfilingPlanner()
    assert asked(cluster, plan, profiling_plan.IDLE_S) == []
    assert asked(cluster, plan, 1) == ["m on b cpu"]


def beside_a_busy_one(cluster):
    run(cluster, "busy", fps=80, host="a")


HINDRANCES = {
    "is busy": lambda cluster: run(cluster, "a", fps=50),
    "shares its host with one that is busy": beside_a_busy_one,
    "is draining": lambda cluster: cluster.put(DrainRecord(name="a")),
    "is loading a model": lambda cluster: cluster.box("a", [CPU], ModelReport(identity="x", state="loading")),
    "cannot load it": lambda cluster: cluster.box("a", [CPU], ModelReport(identity=MODEL.identity, state="failed")),
    "is about to be given a stream": lambda cluster: cluster.stream("t/new"),
    "is short of memory": lambda cluster: cluster.box("a", [device("cuda:0", memory_bytes=10, memory_used_bytes=9)]),
    "is throttled": lambda cluster: cluster.box("a", [device("cuda:0", throttled=True)]),
}


@pytest.mark.parametrize("hindrance", HINDRANCES)
def test_a_worker_is_left_alone_while_it(cluster, hindrance):
    cluster.box("a", [CPU])
    assert asked(cluster, ProfilingPlanner()) == ["m on a cpu"]
    HINDRANCES[hindrance](cluster)
    assert asked(cluster, ProfilingPlanner(), 60) == []


def test_a_request_is_repeated_until_its_deadline_but_not_to_a_worker_that_has_become_busy(cluster):
    cluster.box("a", [CPU])
    plan = ProfilingPlanner()
    assert asked(cluster, plan, profiling_plan.IDLE_S + 2 * profiling_plan.REPEAT_S + 1) == ["m on a cpu"] * 3
    assert plan.why_abandoned(cluster.membership, cluster.now_s) is None
    run(cluster, "a", fps=90)
    assert asked(cluster, plan, profiling_plan.DEADLINE_S) == []
    assert "no answer" in plan.why_abandoned(cluster.membership, cluster.now_s)


def test_a_worker_that_dies_is_not_waited_for(cluster):
    cluster.box("a", [CPU])
    plan = ProfilingPlanner()
    asked(cluster, plan)
    del cluster.beating["a"]
    cluster.wait(2)
    assert plan.why_abandoned(cluster.membership, cluster.now_s) == "the worker is gone"


def test_the_pause_after_a_failure_doubles_and_holds_up_no_other_model(cluster):
    cluster.box("a", [CPU])
    plan, times_s = ProfilingPlanner(), []
    for _ in range(220):
        if asked(cluster, plan, 1):
            times_s.append(cluster.now_s)
            plan.close(cluster.now_s)
    assert [later - earlier for earlier, later in itertools.pairwise(times_s)] == [30, 60, 120]
    cluster.put(OTHER)
    assert asked(cluster, plan) == ["other on a cpu"]


@pytest.mark.parametrize(("change", "again"), [(-1, True), (0, False), (1, False)])
def test_only_a_profile_of_an_earlier_method_is_measured_again(cluster, change, again):
    cluster.box("a", [CPU])
    cluster.profile("xeon", 0.01, method=updates.METHOD + change)
    assert bool(asked(cluster, ProfilingPlanner())) == again


def estimate(cluster):
    cluster.wait(1)
    if found := next_estimate(cluster.records, cluster.membership, now=0.0):
        cluster.put(found)
    return found


def test_an_estimate_follows_the_devices_other_models_and_how_this_one_does_elsewhere(cluster):
    cluster.box("a", [CPU, GPU])
    cluster.profile("t4", 0.001, model=OTHER, operations=1e9)
    assert estimate(cluster) is None

    cluster.profile("xeon", 0.12, operations=4e9)
    first = estimate(cluster)
    assert (first.name, first.samples) == (ModelOnDevice(MODEL.identity, "t4").name, [])
    assert first.service_s == pytest.approx(4 * 0.001, rel=0.05)
    assert estimate(cluster) is None

    # On the CPU it takes three times what its operations would suggest.
    cluster.profile("xeon", 0.01, model=OTHER, operations=1e9)
    cluster.profile("xeon", 0.12, operations=4e9, at=1)
    assert estimate(cluster).service_s == pytest.approx(3 * 4 * 0.001, rel=0.05)
    assert asked(cluster, ProfilingPlanner()) == ["m on a cuda:0"]


def amend(cluster, now):
    cluster.wait(1)
    amended = list(amended_profiles(cluster.records, cluster.membership, now))
    for profile in amended:
        cluster.put(profile)
    return [round(profile.service_s, 3) for profile in amended]


def test_live_frames_correct_a_profile_but_seldom_and_only_if_it_is_notably_off(cluster):
    cluster.profile("xeon", 0.02)
    for now, service_s, frames, written in [
        (100, 0.04, 10, []),
        (100, 0.021, 1000, []),
        (100, 0.04, 1000, [0.04]),
        (130, 0.08, 2000, []),
        (170, 0.08, 3000, [0.08]),
        (900, 0.083, 9000, []),
    ]:
        cluster.box("a", [CPU], loaded([CPU], service_s, frames=frames))
        assert amend(cluster, now) == written


def test_large_batches_are_not_taken_for_a_faster_device(cluster):
    cluster.profile("t4", 0.001, fixed_s=0.016)
    cluster.box("a", [GPU], loaded([GPU], 0.003, batch=8, frames=9000))
    assert amend(cluster, 100) == [0.003]
    assert cluster.records.profiles()[MODEL.identity]["t4"].cost.of(1) == pytest.approx(0.017, rel=0.03)


def test_one_slow_worker_does_not_spoil_the_profile_of_its_kind(cluster):
    cluster.profile("xeon", 0.02)
    for name, service_s in (("a", 0.02), ("b", 0.2), ("c", 0.021)):
        cluster.box(name, [CPU], loaded([CPU], service_s, frames=1000))
    assert amend(cluster, 100) == []


def stale(cluster, now):
    return list(stale_profiles(cluster.records, cluster.membership, now))


def test_a_profile_goes_a_month_after_its_last_use_but_not_while_workers_may_still_be_starting(cluster):
    cluster.box("a", [CPU])
    cluster.profile("xeon", 0.02)
    assert (amend(cluster, 20 * DAY_S), amend(cluster, 20.5 * DAY_S)) == ([0.02], [])
    cluster.delete(ModelRecord, "m")
    assert stale(cluster, 51 * DAY_S) == []
    cluster.wait(601)
    assert (stale(cluster, 49 * DAY_S), stale(cluster, 51 * DAY_S)) == ([], [f"{MODEL.identity}/xeon"])


def test_past_the_limit_the_profiles_that_were_used_longest_ago_go(cluster, monkeypatch):
    monkeypatch.setattr(updates, "MAX_PROFILES", 2)
    cluster.box("a", [CPU])
    for at, name in enumerate(("xeon", "oldest", "old", "recent")):
        cluster.profile(name, 0.02, at=at)
    cluster.wait(1)
    assert stale(cluster, 10) == [f"{MODEL.identity}/{name}" for name in ("oldest", "old")]
