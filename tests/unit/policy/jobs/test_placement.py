"""Jobs beside other tenants' jobs, and beside streams."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dualplane.policy.jobs import placement
from dualplane.policy.migration.rebalancing import Rebalancer
from dualplane.policy.tenancy.entitlements import all_devices
from dualplane.schemas.names import job_stream
from dualplane.schemas.records.cluster import StreamRecord
from dualplane.schemas.records.jobs import JobRecord, PastJob
from tests.support.fakes.cluster import device, loaded
from tests.support.fakes.job_cluster import GIB, JobWorld

CORES = [device("cpu", slots=8)]
GPU = [device("cuda:0", "T4", slots=2)]


def test_a_job_takes_the_kind_that_is_predicted_to_suit_it():
    world = JobWorld()
    world.runner("r", "K80", "V100", "K80", "V100")
    world.submit("gains", gpus=1, run_s={"K80": 1000, "V100": 100})
    world.submit("named", gpus=2, gpu_types=["k80"])
    world.run()
    assert (world.run_of("gains").attempt.device, world.run_of("named").attempt.gpus) == ("V100", ("cuda:0", "cuda:2"))


def test_only_a_job_that_ends_in_time_passes_one_that_waits_for_a_whole_runner():
    world = JobWorld()
    world.runner("r", "T4", "T4")
    world.submit("first", gpus=1, run_s=100)
    world.run(1)
    world.submit("whole", gpus=2, run_s=100, priority=1)
    world.submit("long", gpus=1, run_s=1000)
    assert world.run() == {"first"}
    world.submit("short", gpus=1, run_s=20)
    assert world.run() == {"first", "short"}


@pytest.mark.parametrize(("tenant", "gpus"), [({"guaranteed": {"T4": 2}}, 2), ({"ceiling": {"gpu": 2}}, 4)])
def test_a_tenants_small_jobs_do_not_starve_its_wide_one(tenant, gpus):
    world = JobWorld(lab=tenant)
    world.runner("r", *["T4"] * gpus)
    world.submit("first", "lab", gpus=1, run_s=100)
    world.run(1)
    world.submit("wide", "lab", gpus=2, run_s=100, priority=1)
    world.submit("long", "lab", gpus=1, run_s=1000)
    world.submit("short", "lab", gpus=1, run_s=20)
    assert world.run() == {"first", "short"}
    world.exit("first")
    assert world.run() == {"short"}
    world.exit("short")
    assert world.run() == {"wide"}


@pytest.mark.parametrize("greed", [{"cpus": 0.1, "memory": 64 * GIB}, {"gpus": 1, "cpus": 8}])
def test_a_small_guarantee_does_not_cover_all_of_a_boxs_memory_or_cores(greed):
    world = JobWorld(small={"guaranteed": 0.5}, owner={"guaranteed": 0.5})
    world.runner("r", "T4", "T4")
    world.submit("greedy", "small", **greed)
    assert world.run() == {"greedy"}
    world.submit("own", "owner", gpus=1)
    assert world.run() == {"own"}


def test_an_owner_takes_back_only_what_it_needs_and_the_borrower_runs_again():
    world = JobWorld(owner={"guaranteed": {"T4": 2}}, guest={})
    world.runner("r", "T4", "T4")
    for name in ("old", "new"):
        world.submit(name, "guest", gpus=1)
        world.run(1)
    world.submit("own", "owner", gpus=1)
    world.stubborn.add("new")
    assert world.run() == {"old", "new"}
    assert "are leaving r" in world.run_of("own").reason
    world.stubborn.clear()
    assert world.run() == {"old", "own"}
    world.exit("own")
    assert world.run() == {"old", "new"}
    assert [(world.run_of(name).attempts, world.run_of(name).preemptions) for name in ("old", "new")] == [
        (1, 0),
        (2, 1),
    ]


def test_cores_are_taken_back_too_and_for_a_guaranteed_gpu():
    for guaranteed, asks in ((1.0, {"cpus": 1}), ({"T4": 1}, {"gpus": 1})):
        world = JobWorld(owner={"guaranteed": guaranteed}, guest={})
        world.runner("r", "T4", cores=1)
        world.submit("lent", "guest", cpus=0.5)
        world.run(1)
        world.submit("own", "owner", **asks)
        assert world.run() == {"own"}


def test_an_owner_borrows_an_idle_kind_rather_than_preempt():
    world = JobWorld(owner={"guaranteed": {"V100": 1}}, guest={})
    world.runner("fast", "V100")
    world.submit("lent", "guest", gpus=1)
    world.run(1)
    world.runner("slow", "K80")
    world.submit("own", "owner", gpus=1, run_s={"K80": 1e5, "V100": 10})
    assert world.run() == {"lent", "own"}


def test_idle_gpus_are_lent_by_weight_and_never_past_a_ceiling():
    world = JobWorld(a={"weight": 3}, b={}, c={"weight": 9, "ceiling": {"gpu": 2}})
    world.runner("r", *["T4"] * 10, cores=64)
    for tenant in "cba":
        for number in range(8):
            world.submit(f"{tenant}{number}", tenant, gpus=1)
    world.submit("large", "c", gpus=3)
    assert Counter(name[0] for name in world.run()) == {"a": 6, "b": 2, "c": 2}
    assert "at its ceiling" in world.run_of("c7").reason
    assert "ask for fewer GPUs, or raise the ceiling" in world.run_of("large").reason


def test_a_long_queue_is_worked_off_from_its_head_and_hides_no_other_tenant(monkeypatch):
    monkeypatch.setattr(placement, "MOST_CONSIDERED", 20)
    world = JobWorld(lab={})
    world.runner("r", cores=2)
    for number in range(30):
        world.submit(f"large{number}", cpus=3)
        world.submit(f"j{number}")
    world.submit("other", "lab")
    assert world.run() == {"j0", "other"}
    assert world.run_of("j5").predicted_start
    assert world.run_of("j29").reason == "many of tenant default's jobs are ahead of it"


def test_nobody_is_preempted_because_a_runner_restarts():
    world = JobWorld(a={"guaranteed": 0.5}, b={"guaranteed": 0.5}, guest={})
    world.runner("r", "T4", "T4")
    world.submit("a", "a", gpus=2)
    world.run(1)
    world.runner("s", "T4", "T4")
    world.submit("lent", "guest", gpus=1)
    world.run(1)
    del world.beating["s"]
    world.run(2)
    world.submit("b", "b", gpus=1)
    assert world.run(20) == {"a", "lent"}
    world.runner("s", "T4", "T4")
    assert world.run() == {"a", "b", "lent"}
    assert world.run_of("a").preemptions == 0


def test_jobs_on_a_silent_runner_still_count_against_the_ceiling():
    world = JobWorld(lab={"ceiling": {"gpu": 3}})
    world.runner("r", "T4", "T4")
    world.submit("first", "lab", gpus=2)
    world.run(1)
    del world.beating["r"]
    world.run(2)
    world.runner("s", "V100", "V100")
    world.submit("second", "lab", gpus=2)
    assert world.run() == {"first"}


def test_a_device_that_a_worker_and_a_runner_both_list_is_in_the_pool_once():
    world = JobWorld()
    world.box("w", [device("cpu", slots=6), *GPU], host="both")
    world.runner("r", "T4", "T4", host="both")
    world.runner("apart", "T4", cores=2)
    world.wait(1)
    assert all_devices(world.membership) == {"cpu": 10, "T4": 3}


def shared_host(devices, **tenants):
    """The worker does 100 frames a second."""
    world = JobWorld(**tenants)
    world.box("w", devices, loaded(devices, devices[0].slots / 100), host="both")
    world.runner("r", "T4", "T4", host="both")
    return world


def test_jobs_get_the_cores_that_streams_leave_and_the_newest_gives_them_back():
    world = shared_host(CORES, cameras={"guaranteed": 1.0})
    world.stream("cameras/1", fps=20)
    for name in "abcd":
        world.submit(name, cpus=2)
        world.run(1)
    assert world.running() == {"a", "b", "c"}
    world.stream("cameras/2", fps=20)
    assert world.run() == {"a", "b"}
    world.delete(StreamRecord, "cameras/2")
    assert world.run() == {"a", "b", "c"}


def test_a_workers_gpu_is_lent_last_and_given_back_to_any_declared_rate():
    world = shared_host(GPU, cameras={"guaranteed": {"T4": 1}}, lab={"guaranteed": {"T4": 1}}, guest={})
    world.submit("j", "lab", gpus=1)
    world.run(1)
    assert world.run_of("j").attempt.gpus == ("cuda:1",), "it leaves the worker's GPU for last"
    world.submit("lent", "guest", gpus=1)
    assert world.run(1) == {"j", "lent"}
    world.stream("default/declared", fps=5)
    assert world.run() == {"j"}


def test_a_job_within_a_guarantee_gives_way_to_guaranteed_streams_only():
    world = shared_host(GPU, cameras={"guaranteed": 0.5}, lab={"guaranteed": 0.5})
    world.runner("r", "T4", "K80", "T4", host="both")
    world.submit("first", gpus=1, gpu_types=["T4"])
    world.run(1)
    world.submit("j", "lab", gpus=1, gpu_types=["T4"])
    world.run(1)
    world.stream("default/declared", fps=5)
    assert world.run() == {"first", "j"}
    world.stream("cameras/undeclared")
    assert world.run(10) == {"j"}
    assert (world.run_of("j").attempt.gpus, world.run_of("j").preemptions) == (("cuda:2",), 1)


def test_a_video_job_keeps_borrowers_off_its_gpu_but_no_owner():
    world = shared_host(GPU, lab={"guaranteed": {"T4": 2}})
    world.stream(job_stream("default", "video"), delivery="lossless")
    world.run()
    world.submit("lent", gpus=2)
    assert world.run() == set()
    world.submit("own", "lab", gpus=2)
    assert world.run() == {"own"}


def test_streams_count_against_the_ceiling_of_their_tenants_jobs():
    world = shared_host(CORES, lab={"ceiling": 0.5})
    world.stream("lab/1", fps=25)
    world.submit("a", "lab", cpus=2)
    world.submit("b", "lab", cpus=2)
    assert world.run() == {"a"}


def test_a_job_gives_way_to_its_own_tenants_streams_even_undeclared_and_says_so():
    world = shared_host(CORES, lab={"ceiling": 0.9})
    world.submit("j", "lab", cpus=6)
    assert world.run(1) == {"j"}
    world.stream("lab/cam")
    world.box("w", CORES, loaded(CORES, CORES[0].slots / 100), host="both", running=["lab/cam"], fps=40)
    assert world.run() == set()
    assert "streams" in world.run_of("j").reason
    world.delete(StreamRecord, "lab/cam")
    assert world.run() == {"j"}


def test_a_job_that_waits_for_its_tenants_streams_under_the_ceiling_says_so():
    world = shared_host(CORES, lab={"ceiling": 0.5})
    world.stream("lab/cam", fps=40)
    world.submit("j", "lab", cpus=2)
    assert world.run() == set()
    assert world.run_of("j").reason == "it waits for the streams of tenant lab, which go first under its ceiling"


def test_streams_keep_off_a_lent_gpu_while_another_worker_has_room():
    world = shared_host(GPU)
    world.submit("j", gpus=2)
    world.run(1)
    names = [f"default/{number}" for number in range(4)]
    for name in names:
        world.stream(name, fps=10)
    world.box("x", GPU, loaded(GPU, 0.02))
    assert set(world.schedule().values()) == {"x"}
    world.box("x", GPU, loaded(GPU, 0.02), running=names, fps=10)
    rebalancer = Rebalancer()
    for _ in range(10):
        assert world.run(1) == {"j"}
        assert rebalancer.plan(world.records, world.membership, [], world.now_s) == []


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


def check_runners(world):
    """By what the runners hold, and not by the records."""
    held_by_tenant = Counter()
    for runner, held in world.containers.items():
        assignments = [assignment for assignment, report in held.values() if report.state != "ended"]
        gpus = [gpu for assignment in assignments for gpu in assignment.attempt.gpus]
        assert len(gpus) == len(set(gpus)) == sum(assignment.work.gpus for assignment in assignments), runner
        assert sum(assignment.work.cpus for assignment in assignments) <= 4
        assert sum(assignment.work.memory for assignment in assignments) <= 12 * GIB
        for assignment in assignments:
            held_by_tenant[assignment.tenant] += assignment.work.gpus
    assert all(held_by_tenant[tenant] <= most for tenant, most in CEILINGS.items())


def take_step(world, number, what, which, asks):
    live = sorted(world.records.of(JobRecord))
    if what == "submit":
        world.submit(f"j{number}", which, **asks)
    elif what == "restart":
        world.planner = type(world.planner)()
    elif what == "blink":
        beat = world.beating.pop("r0")
        world.run(3)
        world.beating["r0"] = beat
    elif live:
        {"exit": world.exit, "cancel": world.cancel, "linger": world.stubborn.add}[what](live[which % len(live)])


@settings(max_examples=25)
@given(
    st.lists(st.lists(st.sampled_from(["T4", "V100"]), max_size=4), max_size=2),
    st.lists(STEPS, min_size=20, max_size=40),
)
def test_no_device_is_given_twice_no_ceiling_passed_and_every_job_ends(other_runners, steps):
    world = JobWorld(a={"guaranteed": 0.5}, b={"guaranteed": {"T4": 1}, "ceiling": {"gpu": 3, "cpu": 2}}, c={})
    for number, gpus in enumerate([["T4", "T4"], *other_runners]):
        world.runner(f"r{number}", *gpus, cores=4, memory=12 * GIB)
    for number, step in enumerate(steps):
        take_step(world, number, *step)
        world.run(1)
        check_runners(world)
    world.stubborn.clear()
    world.run(15)
    attempts = {name: world.run_of(name).attempts for name in world.records.of(JobRecord)}
    world.run(5)
    assert attempts == {name: world.run_of(name).attempts for name in attempts}, "jobs go on preempting each other"
    while running := world.run(2):
        check_runners(world)
        world.exit(min(running))
    assert len(world.records.of(PastJob)) == sum(step[0] == "submit" for step in steps)
