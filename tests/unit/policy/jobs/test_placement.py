"""Jobs beside other tenants' jobs, and beside streams."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dualplane.policy.jobs import dispatch
from dualplane.policy.jobs.queue import PATIENCE_S
from dualplane.policy.migration.rebalancing import Rebalancer
from dualplane.policy.tenancy.entitlements import all_devices
from dualplane.schemas.names import job_stream
from dualplane.schemas.records.cluster import StreamRecord
from dualplane.schemas.records.jobs import JobRecord, PastJob
from tests.support.fakes.cluster import device, loaded
from tests.support.fakes.job_cluster import GIB, FakeJobCluster

CORES = [device("cpu", slots=8)]
GPU = [device("cuda:0", "T4", slots=2)]


def test_a_job_takes_the_kind_that_is_predicted_to_suit_it():
    cluster = FakeJobCluster()
    cluster.runner("r", "K80", "V100", "K80", "V100")
    cluster.submit("gains", gpus=1, run_s={"K80": 1000, "V100": 100})
    cluster.submit("named", gpus=2, gpu_types=["k80"])
    cluster.run()
    assert (cluster.run_of("gains").attempt.device, cluster.run_of("named").attempt.gpus) == (
        "V100",
        ("cuda:0", "cuda:2"),
    )


def test_the_stored_interval_decides_whether_a_job_waits_for_a_faster_gpu():
    cluster = FakeJobCluster()
    cluster.runner("fast", "V100")
    cluster.submit("first", gpus=1, run_s=3000)
    cluster.run(1)
    cluster.runner("slow", "K80", "K80")
    for name, high in (("sure", 1), ("unsure", 30)):
        cluster.submit(name, gpus=1, run_s={"K80": 5000, "V100": 1000}, high=high)
    assert cluster.run() == {"first", "sure"}
    assert cluster.run_of("unsure").reason == "it waits for a GPU of type V100, on which it should end sooner"


@pytest.mark.parametrize(
    ("priority", "later_s", "first"), [(0, 0, "indifferent"), (1, 0, "eager"), (0, PATIENCE_S, "eager")]
)
def test_a_slow_gpu_goes_to_the_job_that_loses_least_unless_another_has_priority_or_is_old(priority, later_s, first):
    cluster = FakeJobCluster()
    cluster.runner("fast", "V100")
    cluster.submit("lasting", gpus=1, run_s=1e7)
    cluster.run(1)
    cluster.runner("slow", "K80")
    cluster.submit("eager", gpus=1, run_s={"K80": 800, "V100": 100}, priority=priority)
    record = cluster.records.of(JobRecord)["eager"]
    cluster.put(record.model_copy(update={"submitted_at": record.submitted_at - later_s}))
    cluster.submit("indifferent", gpus=1, run_s={"K80": 900, "V100": 800})
    assert cluster.run() == {"lasting", first}


def test_the_only_fast_gpu_of_an_idle_cluster_is_used():
    cluster = FakeJobCluster()
    cluster.runner("r", "V100", *["K80"] * 7)
    cluster.submit("j", gpus=1, run_s={"K80": 120, "V100": 100})
    cluster.run()
    assert cluster.run_of("j").attempt.device == "V100"


def test_owners_preempt_the_borrowers_that_lose_least_work():
    cluster = FakeJobCluster(owner={"guaranteed": {"T4": 2}}, guest={})
    for name, gpus, runs_s in (("old", 1, 20), ("new", 2, 1)):
        cluster.runner(name, *["T4"] * gpus)
        cluster.submit(name, "guest", gpus=gpus)
        cluster.run(runs_s)
    for number in range(3):
        cluster.submit(f"own{number}", "owner", gpus=1)
    assert cluster.run() == {"old", "own0", "own1"}


def test_only_a_job_that_ends_in_time_passes_one_that_waits_for_a_whole_runner():
    cluster = FakeJobCluster()
    cluster.runner("r", "T4", "T4")
    cluster.submit("first", gpus=1, run_s=100)
    cluster.run(1)
    cluster.submit("whole", gpus=2, run_s=100, priority=1)
    cluster.submit("long", gpus=1, run_s=1000)
    assert cluster.run() == {"first"}
    cluster.submit("short", gpus=1, run_s=20)
    assert cluster.run() == {"first", "short"}


@pytest.mark.parametrize(("tenant", "gpus"), [({"guaranteed": {"T4": 2}}, 2), ({"ceiling": {"gpu": 2}}, 4)])
def test_a_tenants_small_jobs_do_not_starve_its_wide_one(tenant, gpus):
    cluster = FakeJobCluster(lab=tenant)
    cluster.runner("r", *["T4"] * gpus)
    cluster.submit("first", "lab", gpus=1, run_s=100)
    cluster.run(1)
    cluster.submit("wide", "lab", gpus=2, run_s=100, priority=1)
    cluster.submit("long", "lab", gpus=1, run_s=1000)
    cluster.submit("short", "lab", gpus=1, run_s=20)
    assert cluster.run() == {"first", "short"}
    cluster.exit("first")
    assert cluster.run() == {"short"}
    cluster.exit("short")
    assert cluster.run() == {"wide"}


@pytest.mark.parametrize("greed", [{"cpus": 0.1, "memory": 64 * GIB}, {"gpus": 1, "cpus": 8}])
def test_a_small_guarantee_does_not_cover_all_of_a_boxs_memory_or_cores(greed):
    cluster = FakeJobCluster(small={"guaranteed": 0.5}, owner={"guaranteed": 0.5})
    cluster.runner("r", "T4", "T4")
    cluster.submit("greedy", "small", **greed)
    assert cluster.run() == {"greedy"}
    cluster.submit("own", "owner", gpus=1)
    assert cluster.run() == {"own"}


def test_an_owner_takes_back_only_what_it_needs_and_the_borrower_runs_again():
    cluster = FakeJobCluster(owner={"guaranteed": {"T4": 2}}, guest={})
    cluster.runner("r", "T4", "T4")
    for name in ("old", "new"):
        cluster.submit(name, "guest", gpus=1)
        cluster.run(1)
    cluster.submit("own", "owner", gpus=1)
    cluster.stubborn.add("new")
    assert cluster.run() == {"old", "new"}
    assert "are leaving r" in cluster.run_of("own").reason
    cluster.stubborn.clear()
    assert cluster.run() == {"old", "own"}
    cluster.exit("own")
    assert cluster.run() == {"old", "new"}
    assert [(cluster.run_of(name).attempts, cluster.run_of(name).preemptions) for name in ("old", "new")] == [
        (1, 0),
        (2, 1),
    ]


def test_cores_are_taken_back_too_and_for_a_guaranteed_gpu():
    for guaranteed, asks in ((1.0, {"cpus": 1}), ({"T4": 1}, {"gpus": 1})):
        cluster = FakeJobCluster(owner={"guaranteed": guaranteed}, guest={})
        cluster.runner("r", "T4", cores=1)
        cluster.submit("lent", "guest", cpus=0.5)
        cluster.run(1)
        cluster.submit("own", "owner", **asks)
        assert cluster.run() == {"own"}


def test_an_owner_borrows_an_idle_kind_rather_than_preempt():
    cluster = FakeJobCluster(owner={"guaranteed": {"V100": 1}}, guest={})
    cluster.runner("fast", "V100")
    cluster.submit("lent", "guest", gpus=1)
    cluster.run(1)
    cluster.runner("slow", "K80")
    cluster.submit("own", "owner", gpus=1, run_s={"K80": 1e5, "V100": 10})
    assert cluster.run() == {"lent", "own"}


def test_an_owner_that_has_lost_its_work_takes_its_guarantee_back_and_does_not_borrow_again():
    cluster = FakeJobCluster(owner={"guaranteed": {"T4": 1}}, other={"guaranteed": {"L4": 1}}, guest={})
    for kind in ("T4", "L4"):
        cluster.runner(kind, kind)
    cluster.submit("lent", "guest", gpus=1, gpu_types=["t4"])
    cluster.run()
    cluster.submit("own", "owner", gpus=1)
    assert cluster.run() == {"lent", "own"}
    cluster.runner("spare", "K80")
    cluster.submit("others", "other", gpus=1, gpu_types=["l4"])
    cluster.run(10)
    assert (cluster.run_of("own").preemptions, cluster.run_of("own").attempt.device) == (1, "T4")


def test_idle_gpus_are_lent_by_weight_and_never_past_a_ceiling():
    cluster = FakeJobCluster(a={"weight": 3}, b={}, c={"weight": 9, "ceiling": {"gpu": 2}})
    cluster.runner("r", *["T4"] * 10, cores=64)
    for tenant in "cba":
        for number in range(8):
            cluster.submit(f"{tenant}{number}", tenant, gpus=1)
    cluster.submit("large", "c", gpus=3)
    assert Counter(name[0] for name in cluster.run()) == {"a": 6, "b": 2, "c": 2}
    assert "at its ceiling" in cluster.run_of("c7").reason
    assert "ask for fewer GPUs, or raise the ceiling" in cluster.run_of("large").reason


def test_a_long_queue_is_worked_off_from_its_head_and_hides_no_other_tenant(monkeypatch):
    monkeypatch.setattr(dispatch, "MOST_CONSIDERED", 20)
    cluster = FakeJobCluster(lab={})
    cluster.runner("r", cores=2)
    for number in range(30):
        cluster.submit(f"large{number}", cpus=3)
        cluster.submit(f"j{number}")
    cluster.submit("other", "lab")
    assert cluster.run() == {"j0", "other"}
    assert cluster.run_of("j5").predicted_start
    assert cluster.run_of("j29").reason == "many of tenant default's jobs are ahead of it"


def test_nobody_is_preempted_because_a_runner_restarts():
    cluster = FakeJobCluster(a={"guaranteed": 0.5}, b={"guaranteed": 0.5}, guest={})
    cluster.runner("r", "T4", "T4")
    cluster.submit("a", "a", gpus=2)
    cluster.run(1)
    cluster.runner("s", "T4", "T4")
    cluster.submit("lent", "guest", gpus=1)
    cluster.run(1)
    del cluster.beating["s"]
    cluster.run(2)
    cluster.submit("b", "b", gpus=1)
    assert cluster.run(20) == {"a", "lent"}
    cluster.runner("s", "T4", "T4")
    assert cluster.run() == {"a", "b", "lent"}
    assert cluster.run_of("a").preemptions == 0


def test_jobs_on_a_silent_runner_still_count_against_the_ceiling():
    cluster = FakeJobCluster(lab={"ceiling": {"gpu": 3}})
    cluster.runner("r", "T4", "T4")
    cluster.submit("first", "lab", gpus=2)
    cluster.run(1)
    del cluster.beating["r"]
    cluster.run(2)
    cluster.runner("s", "V100", "V100")
    cluster.submit("second", "lab", gpus=2)
    assert cluster.run() == {"first"}


def test_a_device_that_a_worker_and_a_runner_both_list_is_in_the_pool_once():
    cluster = FakeJobCluster()
    cluster.box("w", [device("cpu", slots=6), *GPU], host="both")
    cluster.runner("r", "T4", "T4", host="both")
    cluster.runner("apart", "T4", cores=2)
    cluster.wait(1)
    assert all_devices(cluster.membership) == {"cpu": 10, "T4": 3}


def shared_host(devices, **tenants):
    """The worker does 100 frames a second."""
    cluster = FakeJobCluster(**tenants)
    cluster.box("w", devices, loaded(devices, devices[0].slots / 100), host="both")
    cluster.runner("r", "T4", "T4", host="both")
    return cluster


def test_jobs_get_the_cores_that_streams_leave_and_the_newest_gives_them_back():
    cluster = shared_host(CORES, cameras={"guaranteed": 1.0})
    cluster.stream("cameras/1", fps=20)
    for name in "abcd":
        cluster.submit(name, cpus=2)
        cluster.run(1)
    assert cluster.running() == {"a", "b", "c"}
    cluster.stream("cameras/2", fps=20)
    assert cluster.run() == {"a", "b"}
    cluster.delete(StreamRecord, "cameras/2")
    assert cluster.run() == {"a", "b", "c"}


def test_a_workers_gpu_is_lent_last_and_given_back_to_any_declared_rate():
    cluster = shared_host(GPU, cameras={"guaranteed": {"T4": 1}}, lab={"guaranteed": {"T4": 1}}, guest={})
    cluster.submit("j", "lab", gpus=1)
    cluster.run(1)
    assert cluster.run_of("j").attempt.gpus == ("cuda:1",), "it leaves the worker's GPU for last"
    cluster.submit("lent", "guest", gpus=1)
    assert cluster.run(1) == {"j", "lent"}
    cluster.stream("default/declared", fps=5)
    assert cluster.run() == {"j"}


def test_a_job_within_a_guarantee_gives_way_to_guaranteed_streams_only():
    cluster = shared_host(GPU, cameras={"guaranteed": 0.5}, lab={"guaranteed": 0.5})
    cluster.runner("r", "T4", "K80", "T4", host="both")
    cluster.submit("first", gpus=1, gpu_types=["T4"])
    cluster.run(1)
    cluster.submit("j", "lab", gpus=1, gpu_types=["T4"])
    cluster.run(1)
    cluster.stream("default/declared", fps=5)
    assert cluster.run() == {"first", "j"}
    cluster.stream("cameras/undeclared")
    assert cluster.run(10) == {"j"}
    assert (cluster.run_of("j").attempt.gpus, cluster.run_of("j").preemptions) == (("cuda:2",), 1)


def test_a_video_job_keeps_borrowers_off_its_gpu_but_no_owner():
    cluster = shared_host(GPU, lab={"guaranteed": {"T4": 2}})
    cluster.stream(job_stream("default", "video"), delivery="lossless")
    cluster.run()
    cluster.submit("lent", gpus=2)
    assert cluster.run() == set()
    cluster.submit("own", "lab", gpus=2)
    assert cluster.run() == {"own"}


def test_streams_count_against_the_ceiling_of_their_tenants_jobs():
    cluster = shared_host(CORES, lab={"ceiling": 0.5})
    cluster.stream("lab/1", fps=25)
    cluster.submit("a", "lab", cpus=2)
    cluster.submit("b", "lab", cpus=2)
    assert cluster.run() == {"a"}


def test_a_job_gives_way_to_its_own_tenants_streams_even_undeclared_and_says_so():
    cluster = shared_host(CORES, lab={"ceiling": 0.9})
    cluster.submit("j", "lab", cpus=6)
    assert cluster.run(1) == {"j"}
    cluster.stream("lab/cam")
    cluster.box("w", CORES, loaded(CORES, CORES[0].slots / 100), host="both", running=["lab/cam"], fps=40)
    assert cluster.run() == set()
    assert "streams" in cluster.run_of("j").reason
    cluster.delete(StreamRecord, "lab/cam")
    assert cluster.run() == {"j"}


def test_a_job_that_waits_for_its_tenants_streams_under_the_ceiling_says_so():
    cluster = shared_host(CORES, lab={"ceiling": 0.5})
    cluster.stream("lab/cam", fps=40)
    cluster.submit("j", "lab", cpus=2)
    assert cluster.run() == set()
    assert cluster.run_of("j").reason == "it waits for the streams of tenant lab, which go first under its ceiling"


def test_streams_keep_off_a_lent_gpu_while_another_worker_has_room():
    cluster = shared_host(GPU)
    cluster.submit("j", gpus=2)
    cluster.run(1)
    names = [f"default/{number}" for number in range(4)]
    for name in names:
        cluster.stream(name, fps=10)
    cluster.box("x", GPU, loaded(GPU, 0.01))
    assert set(cluster.schedule().values()) == {"x"}
    cluster.box("x", GPU, loaded(GPU, 0.01), running=names, fps=10)
    rebalancer = Rebalancer()
    for _ in range(10):
        assert cluster.run(1) == {"j"}
        assert rebalancer.plan(cluster.records, cluster.membership, [], cluster.now_s) == []


CEILINGS = {"a": 99, "b": 3, "c": 99}
ASKS = st.fixed_dictionaries(
    {
        "gpus": st.integers(0, 2),
        "cpus": st.sampled_from([0.5, 1, 2]),
        "memory": st.sampled_from([GIB, 5 * GIB]),
        "priority": st.integers(0, 1),
        "run_s": st.sampled_from([None, 5, 500, {"T4": 900, "V100": 30}]),
    }
)
STEPS = st.one_of(
    st.tuples(st.just("submit"), st.sampled_from("abc"), ASKS),
    st.tuples(st.just("submit"), st.sampled_from("abc"), ASKS),
    st.tuples(st.sampled_from(["exit", "cancel", "linger", "blink", "restart"]), st.integers(0, 20), st.none()),
)


def check_runners(cluster):
    """By what the runners hold, and not by the records."""
    held_by_tenant = Counter()
    for runner, held in cluster.containers.items():
        assignments = [assignment for assignment, report in held.values() if report.state != "ended"]
        gpus = [gpu for assignment in assignments for gpu in assignment.attempt.gpus]
        assert len(gpus) == len(set(gpus)) == sum(assignment.work.gpus for assignment in assignments), runner
        assert sum(assignment.work.cpus for assignment in assignments) <= 4
        assert sum(assignment.work.memory for assignment in assignments) <= 12 * GIB
        for assignment in assignments:
            held_by_tenant[assignment.tenant] += assignment.work.gpus
    assert all(held_by_tenant[tenant] <= most for tenant, most in CEILINGS.items())


def take_step(cluster, number, what, which, asks):
    live = sorted(cluster.records.of(JobRecord))
    if what == "submit":
        cluster.submit(f"j{number}", which, **asks)
    elif what == "restart":
        cluster.planner = type(cluster.planner)()
    elif what == "blink":
        beat = cluster.beating.pop("r0")
        cluster.run(3)
        cluster.beating["r0"] = beat
    elif live:
        {"exit": cluster.exit, "cancel": cluster.cancel, "linger": cluster.stubborn.add}[what](live[which % len(live)])


@settings(max_examples=25)
@given(
    st.lists(st.lists(st.sampled_from(["T4", "V100"]), max_size=4), max_size=2),
    st.lists(STEPS, min_size=20, max_size=40),
)
def test_no_device_is_given_twice_no_ceiling_passed_and_every_job_ends(other_runners, steps):
    cluster = FakeJobCluster(a={"guaranteed": 0.5}, b={"guaranteed": {"T4": 1}, "ceiling": {"gpu": 3, "cpu": 2}}, c={})
    for number, gpus in enumerate([["T4", "T4"], *other_runners]):
        cluster.runner(f"r{number}", *gpus, cores=4, memory=12 * GIB)
    for number, step in enumerate(steps):
        take_step(cluster, number, *step)
        cluster.run(1)
        check_runners(cluster)
    cluster.stubborn.clear()
    cluster.run(15)
    attempts = {name: cluster.run_of(name).attempts for name in cluster.records.of(JobRecord)}
    cluster.run(5)
    assert attempts == {name: cluster.run_of(name).attempts for name in attempts}, "jobs go on preempting each other"
    while running := cluster.run(2):
        check_runners(cluster)
        cluster.exit(min(running))
    assert len(cluster.records.of(PastJob)) == sum(step[0] == "submit" for step in steps)
