from collections import Counter

import pytest

from dualplane.policy.cluster.reconciliation import HeldAssignments
from dualplane.policy.placement.assignment import plan_assignments
from dualplane.schemas.control.messages import AssignmentUpdate
from dualplane.schemas.records.cluster import StreamRecord, TenantRecord
from dualplane.schemas.site.spec import TenantSpec
from tests.support.fakes.cluster import MODEL, FakeCluster


@pytest.fixture
def cluster():
    return FakeCluster()


def test_streams_spread_by_measured_service_time(cluster):
    cluster.worker("quick", 0.01, device="new")
    cluster.worker("slow", 0.03, device="old")
    for number in range(8):
        cluster.stream(f"t/{number}", fps=10)
    assert Counter(cluster.schedule().values()) == {"quick": 6, "slow": 2}


def test_light_streams_spread_evenly_despite_noise(cluster):
    cluster.worker("a", 0.0010)
    cluster.worker("b", 0.0017)
    for number in range(8):
        cluster.stream(f"t/{number}")
    assert Counter(cluster.schedule().values()) == {"a": 4, "b": 4}


def test_a_stream_that_does_not_fit_is_refused_with_the_figures_and_admitted_when_room_appears(cluster):
    cluster.worker("a", 0.1, slots=2)
    cluster.stream("t/first", fps=12)
    cluster.stream("t/second", fps=12)
    assert cluster.schedule() == {"t/first": "a", "t/second": None}
    refusal = cluster.records.assignment("t/second")
    assert refusal.refused
    assert "a has room for 6 of the 12 frames/s" in refusal.reason

    cluster.worker("b", slots=2)
    assert cluster.schedule()["t/second"] == "b"


def test_a_refusal_is_not_written_again_for_every_new_measurement(cluster):
    cluster.worker("a", 0.1)
    cluster.stream("t/big", fps=50)
    cluster.schedule()
    cluster.worker("a", 0.11)
    cluster.wait(1)
    assert plan_assignments(cluster.records, cluster.membership, [], now=0.0).write == []


def test_a_backlog_being_worked_off_keeps_nobody_out(cluster):
    cluster.stream("t/batch", delivery="lossless")
    cluster.worker("a", 0.01, running=["t/batch"], fps=100)
    cluster.schedule()
    cluster.stream("t/camera", fps=50)
    assert cluster.schedule()["t/camera"] == "a"


def test_scarce_room_goes_first_to_the_tenant_furthest_below_its_guarantee(cluster):
    cluster.put(TenantRecord(name="big", spec=TenantSpec(guaranteed=0.6)))
    cluster.put(TenantRecord(name="small", spec=TenantSpec(guaranteed=0.2)))
    cluster.worker("a", 0.01)
    for tenant in ("small", "default", "big"):
        for number in range(4):
            cluster.stream(f"{tenant}/{number}", fps=21)
    admitted = Counter(name.split("/")[0] for name, worker in cluster.schedule().items() if worker)
    assert admitted == {"big": 3, "small": 1}


def test_an_unmeasured_model_is_tried_on_one_worker_of_each_kind_before_any_placement(cluster):
    cluster.worker("a")
    cluster.worker("b")
    cluster.worker("c", device="gpu")
    cluster.stream("t/cam")
    assert cluster.schedule() == {"t/cam": None}
    assert "being loaded and measured" in cluster.records.assignment("t/cam").reason
    assert cluster.orders() == {"a": AssignmentUpdate(warm=[MODEL]), "c": AssignmentUpdate(warm=[MODEL])}


def test_a_model_that_no_worker_can_load_is_a_refusal_with_their_reasons(cluster):
    cluster.worker("a", model={"state": "failed", "reason": "out of memory"})
    cluster.stream("t/cam")
    cluster.schedule()
    assert cluster.records.assignment("t/cam").reason.startswith("a cannot load model m: out of memory; add a worker")


def test_the_streams_of_a_dead_worker_go_to_another_even_if_it_is_busy(cluster):
    cluster.worker("a", 0.1)
    cluster.worker("b", 0.1)
    cluster.stream("t/1", fps=8)
    cluster.stream("t/2", fps=8)
    cluster.schedule()
    del cluster.beating["a"]
    assert cluster.schedule(after_s=1)["t/1"] == "a"
    assert cluster.schedule(after_s=0.5) == {"t/1": "b", "t/2": "b"}


@pytest.mark.parametrize(("others", "heir"), [(["b"], "b"), ([], "a")])
def test_a_worker_that_restarts_before_it_is_missed_keeps_only_what_no_other_can_take(cluster, others, heir):
    cluster.worker("a", 0.1)
    cluster.stream("t/1")
    assert cluster.schedule() == {"t/1": "a"}
    for name in others:
        cluster.worker(name, 0.1)
    cluster.worker("a")
    cluster.beating["a"] = cluster.beating["a"].model_copy(update={"pid": 2})
    assert cluster.schedule(after_s=0.25) == {"t/1": heir}


def test_nobody_dies_of_an_outage_of_the_control_plane(cluster):
    cluster.worker("a", 0.1)
    cluster.worker("b", 0.1)
    cluster.stream("t/1")
    cluster.schedule()
    cluster.now_s += 600
    slow_to_reconnect = cluster.beating.pop("a")
    assert cluster.schedule(after_s=3) == {"t/1": "a"}
    cluster.beating["a"] = slow_to_reconnect
    assert cluster.schedule(after_s=10) == {"t/1": "a"}


def test_a_worker_that_was_only_cut_off_keeps_its_stream(cluster):
    cluster.stream("t/1")
    cluster.worker("a", 0.1, running=["t/1"])
    cluster.worker("b", 0.1)
    cluster.schedule()
    cut_off = cluster.beating.pop("a")
    assert cluster.schedule(after_s=2) == {"t/1": "b"}
    cluster.member("worker", "b", {"t/1": "starting"})
    cluster.beating["a"] = cut_off
    assert cluster.schedule() == {"t/1": "a"}
    assert list(cluster.orders()["b"].stop) == ["t/1"]


def test_an_empty_store_stops_nothing_but_a_deletion_does(cluster):
    cluster.stream("t/deleted")
    cluster.worker("a", 0.1, running=["t/unknown", "t/deleted"])
    cluster.schedule()
    cluster.delete(StreamRecord, "t/deleted")
    assert cluster.schedule() == {}
    assert list(cluster.orders()["a"].stop) == ["t/deleted"]


def test_a_source_starts_once_its_worker_is_ready_and_a_finished_one_is_not_played_again(cluster):
    cluster.stream("t/file", source="/clip.mp4", delivery="lossless")
    cluster.worker("a", 0.1)
    cluster.member("ingest", "i")
    cluster.schedule()
    assert list(cluster.orders()) == ["a"]
    cluster.worker("a", 0.1, running=["t/file"])
    cluster.schedule()
    assert [assignment.stream for assignment in cluster.orders()["i"].start] == ["t/file"]
    cluster.member("ingest", "i", {"t/file": "finished"})
    cluster.schedule()
    cluster.member("ingest", "i")
    cluster.schedule()
    assert "i" not in cluster.orders()


def test_late_and_repeated_updates_change_nothing(cluster):
    cluster.stream("t/1")
    assignments, start = HeldAssignments(), AssignmentUpdate(start=[cluster.records.stream_assignment("t/1")])
    epoch = start.start[0].epoch
    assert assignments.apply(start) == ["t/1"]
    assert assignments.apply(start) == assignments.apply(AssignmentUpdate(stop={"t/1": epoch - 1})) == []
    assert assignments.apply(AssignmentUpdate(stop={"t/1": epoch + 1})) == ["t/1"]
    assert (assignments.apply(start), assignments.held) == ([], {})


def test_a_higher_rate_is_admitted_again_and_the_stream_keeps_running_if_it_does_not_fit(cluster):
    cluster.worker("a", 0.01)
    for fps, reserved, refused in [(5, 5, False), (900, 5, True), (80, 80, False), (1, 1, False)]:
        cluster.stream("t/cam", fps=fps)
        assert cluster.schedule() == {"t/cam": "a"}
        assignment = cluster.records.assignment("t/cam")
        assert (assignment.admitted_fps, assignment.refused) == (reserved, refused)


def test_two_processes_with_one_name_are_noticed_but_a_restart_is_not(cluster):
    cluster.worker("a")
    twins = []
    for pid in (1, 2, 2, 1):
        cluster.membership.hear(cluster.beating["a"].model_copy(update={"pid": pid}), cluster.now_s)
        twins.append(cluster.membership.find("worker", "a").has_name_clash)
    assert twins == [False, False, False, True]


def test_decoding_is_a_cost_to_the_ingest_service_and_to_cpu_workers_on_its_host(cluster):
    cluster.stream("t/heavy", source="/clip.mp4", fps=1)
    cluster.worker("a", 0.01, running=["t/heavy"])
    cluster.member("ingest", "busy", {"t/heavy": "running"}, {"decode_cores": 0.6}, cores=4)
    cluster.member("ingest", "small", cores=1)
    cluster.stream("t/pushed", fps=50)
    assert cluster.schedule()["t/pushed"] is None
    assert "room for 29 of the 50" in cluster.records.assignment("t/pushed").reason
    cluster.stream("t/new", source="/clip.mp4", fps=1)
    cluster.worker("a", 0.01, running=["t/heavy", "t/new"])
    cluster.schedule()
    assert cluster.records.assignment("t/new").ingest == "small"


def test_only_the_ingest_service_is_given_a_cameras_password(cluster):
    cluster.stream("t/cam", source="rtsp://camera.example/", username="u", password="secret")
    assert [cluster.records.stream_assignment("t/cam", role).spec.password for role in ("worker", "ingest")] == [
        None,
        "secret",
    ]
