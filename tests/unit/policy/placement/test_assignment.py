from collections import Counter

import pytest

from dualplane.policy.cluster.reconciliation import HeldAssignments
from dualplane.policy.placement.assignment import plan_assignments
from dualplane.schemas.control.messages import AssignmentUpdate
from dualplane.schemas.records.cluster import StreamRecord, TenantRecord
from dualplane.schemas.site.spec import TenantSpec
from tests.support.fakes.cluster import MODEL, World


@pytest.fixture
def world():
    return World()


def test_streams_spread_by_measured_service_time(world):
    world.worker("quick", 0.01, device="new")
    world.worker("slow", 0.03, device="old")
    for number in range(8):
        world.stream(f"t/{number}", fps=10)
    assert Counter(world.schedule().values()) == {"quick": 6, "slow": 2}


def test_light_streams_spread_evenly_despite_noise(world):
    world.worker("a", 0.0010)
    world.worker("b", 0.0017)
    for number in range(8):
        world.stream(f"t/{number}")
    assert Counter(world.schedule().values()) == {"a": 4, "b": 4}


def test_a_stream_that_does_not_fit_is_refused_with_the_figures_and_admitted_when_room_appears(world):
    world.worker("a", 0.1, slots=2)
    world.stream("t/first", fps=12)
    world.stream("t/second", fps=12)
    assert world.schedule() == {"t/first": "a", "t/second": None}
    refusal = world.records.assignment("t/second")
    assert refusal.refused
    assert "a has room for 6 of the 12 frames/s" in refusal.reason

    world.worker("b", slots=2)
    assert world.schedule()["t/second"] == "b"


def test_a_refusal_is_not_written_again_for_every_new_measurement(world):
    world.worker("a", 0.1)
    world.stream("t/big", fps=50)
    world.schedule()
    world.worker("a", 0.11)
    world.wait(1)
    assert plan_assignments(world.records, world.membership, [], now=0.0).write == []


def test_a_backlog_being_worked_off_keeps_nobody_out(world):
    world.stream("t/batch", delivery="lossless")
    world.worker("a", 0.01, running=["t/batch"], fps=100)
    world.schedule()
    world.stream("t/camera", fps=50)
    assert world.schedule()["t/camera"] == "a"


def test_scarce_room_goes_first_to_the_tenant_furthest_below_its_guarantee(world):
    world.put(TenantRecord(name="big", spec=TenantSpec(guaranteed=0.6)))
    world.put(TenantRecord(name="small", spec=TenantSpec(guaranteed=0.2)))
    world.worker("a", 0.01)
    for tenant in ("small", "default", "big"):
        for number in range(4):
            world.stream(f"{tenant}/{number}", fps=21)
    admitted = Counter(name.split("/")[0] for name, worker in world.schedule().items() if worker)
    assert admitted == {"big": 3, "small": 1}


def test_an_unmeasured_model_is_tried_on_one_worker_of_each_kind_before_any_placement(world):
    world.worker("a")
    world.worker("b")
    world.worker("c", device="gpu")
    world.stream("t/cam")
    assert world.schedule() == {"t/cam": None}
    assert "being loaded and measured" in world.records.assignment("t/cam").reason
    assert world.orders() == {"a": AssignmentUpdate(warm=[MODEL]), "c": AssignmentUpdate(warm=[MODEL])}


def test_a_model_that_no_worker_can_load_is_a_refusal_with_their_reasons(world):
    world.worker("a", model={"state": "failed", "reason": "out of memory"})
    world.stream("t/cam")
    world.schedule()
    assert world.records.assignment("t/cam").reason.startswith("a cannot load model m: out of memory; add a worker")


def test_the_streams_of_a_dead_worker_go_to_another_even_if_it_is_busy(world):
    world.worker("a", 0.1)
    world.worker("b", 0.1)
    world.stream("t/1", fps=8)
    world.stream("t/2", fps=8)
    world.schedule()
    del world.beating["a"]
    assert world.schedule(after_s=1)["t/1"] == "a"
    assert world.schedule(after_s=0.5) == {"t/1": "b", "t/2": "b"}


@pytest.mark.parametrize(("others", "heir"), [(["b"], "b"), ([], "a")])
def test_a_worker_that_restarts_before_it_is_missed_keeps_only_what_no_other_can_take(world, others, heir):
    world.worker("a", 0.1)
    world.stream("t/1")
    assert world.schedule() == {"t/1": "a"}
    for name in others:
        world.worker(name, 0.1)
    world.worker("a")
    world.beating["a"] = world.beating["a"].model_copy(update={"pid": 2})
    assert world.schedule(after_s=0.25) == {"t/1": heir}


def test_nobody_dies_of_an_outage_of_the_control_plane(world):
    world.worker("a", 0.1)
    world.worker("b", 0.1)
    world.stream("t/1")
    world.schedule()
    world.now_s += 600
    slow_to_reconnect = world.beating.pop("a")
    assert world.schedule(after_s=3) == {"t/1": "a"}
    world.beating["a"] = slow_to_reconnect
    assert world.schedule(after_s=10) == {"t/1": "a"}


def test_a_worker_that_was_only_cut_off_keeps_its_stream(world):
    world.stream("t/1")
    world.worker("a", 0.1, running=["t/1"])
    world.worker("b", 0.1)
    world.schedule()
    cut_off = world.beating.pop("a")
    assert world.schedule(after_s=2) == {"t/1": "b"}
    world.member("worker", "b", {"t/1": "starting"})
    world.beating["a"] = cut_off
    assert world.schedule() == {"t/1": "a"}
    assert list(world.orders()["b"].stop) == ["t/1"]


def test_an_empty_store_stops_nothing_but_a_deletion_does(world):
    world.stream("t/deleted")
    world.worker("a", 0.1, running=["t/unknown", "t/deleted"])
    world.schedule()
    world.delete(StreamRecord, "t/deleted")
    assert world.schedule() == {}
    assert list(world.orders()["a"].stop) == ["t/deleted"]


def test_a_source_starts_once_its_worker_is_ready_and_a_finished_one_is_not_played_again(world):
    world.stream("t/file", source="/clip.mp4", delivery="lossless")
    world.worker("a", 0.1)
    world.member("ingest", "i")
    world.schedule()
    assert list(world.orders()) == ["a"]
    world.worker("a", 0.1, running=["t/file"])
    world.schedule()
    assert [assignment.stream for assignment in world.orders()["i"].start] == ["t/file"]
    world.member("ingest", "i", {"t/file": "finished"})
    world.schedule()
    world.member("ingest", "i")
    world.schedule()
    assert "i" not in world.orders()


def test_late_and_repeated_updates_change_nothing(world):
    world.stream("t/1")
    assignments, start = HeldAssignments(), AssignmentUpdate(start=[world.records.stream_assignment("t/1")])
    epoch = start.start[0].epoch
    assert assignments.apply(start) == ["t/1"]
    assert assignments.apply(start) == assignments.apply(AssignmentUpdate(stop={"t/1": epoch - 1})) == []
    assert assignments.apply(AssignmentUpdate(stop={"t/1": epoch + 1})) == ["t/1"]
    assert (assignments.apply(start), assignments.held) == ([], {})


def test_a_higher_rate_is_admitted_again_and_the_stream_keeps_running_if_it_does_not_fit(world):
    world.worker("a", 0.01)
    for fps, reserved, refused in [(5, 5, False), (900, 5, True), (80, 80, False), (1, 1, False)]:
        world.stream("t/cam", fps=fps)
        assert world.schedule() == {"t/cam": "a"}
        assignment = world.records.assignment("t/cam")
        assert (assignment.admitted_fps, assignment.refused) == (reserved, refused)


def test_two_processes_with_one_name_are_noticed_but_a_restart_is_not(world):
    world.worker("a")
    twins = []
    for pid in (1, 2, 2, 1):
        world.membership.hear(world.beating["a"].model_copy(update={"pid": pid}), world.now_s)
        twins.append(world.membership.find("worker", "a").has_name_clash)
    assert twins == [False, False, False, True]


def test_decoding_is_a_cost_to_the_ingest_service_and_to_cpu_workers_on_its_host(world):
    world.stream("t/heavy", source="/clip.mp4", fps=1)
    world.worker("a", 0.01, running=["t/heavy"])
    world.member("ingest", "busy", {"t/heavy": "running"}, {"decode_cores": 0.6}, cores=4)
    world.member("ingest", "small", cores=1)
    world.stream("t/pushed", fps=50)
    assert world.schedule()["t/pushed"] is None
    assert "room for 29 of the 50" in world.records.assignment("t/pushed").reason
    world.stream("t/new", source="/clip.mp4", fps=1)
    world.worker("a", 0.01, running=["t/heavy", "t/new"])
    world.schedule()
    assert world.records.assignment("t/new").ingest == "small"


def test_only_the_ingest_service_is_given_a_cameras_password(world):
    world.stream("t/cam", source="rtsp://camera.example/", username="u", password="secret")
    assert [world.records.stream_assignment("t/cam", role).spec.password for role in ("worker", "ingest")] == [
        None,
        "secret",
    ]
