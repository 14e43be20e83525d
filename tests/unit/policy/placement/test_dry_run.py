"""Whether a load would fit, from records and heartbeats."""

import pytest

from dualplane.cli.commands.apply import describe_fit
from dualplane.policy.placement.dry_run import predict_fit
from dualplane.schemas.control.heartbeat import LaneReport
from dualplane.schemas.records.cluster import DrainRecord, TenantRecord
from dualplane.schemas.site.spec import TenantSpec
from tests.support.fakes.cluster import FakeCluster, device, loaded

CPU = [device("cpu")]


def boxes(*names, frame_s=0.01):
    """Each takes 90 frames/s, and runs every service."""
    cluster = FakeCluster()
    for name in names:
        cluster.box(name, CPU, loaded(CPU, frame_s))
        for role in ("gateway", "scheduler"):
            service(cluster, role, name)
    return cluster


def service(cluster, role, box, **fields):
    cluster.member(role, name := f"{role}-{box}", **fields)
    cluster.beating[name] = cluster.beating[name].model_copy(update={"host": box})


def fit_of(cluster, streams, **spec):
    for number in range(streams):
        cluster.stream(f"t/{number}", **{"fps": 10} | spec)
    cluster.wait(1)
    return predict_fit(cluster.records, cluster.membership)


def test_a_load_that_one_box_could_carry_survives_the_loss_of_either():
    fit = fit_of(boxes("a", "b"), 8)
    assert (fit.fits, fit.survives_any_box, fit.first_to_run_out) == (True, True, "compute")
    assert fit.use == {"compute": pytest.approx(80 / 180, abs=0.001)}


def test_a_load_that_needs_both_boxes_fits_but_survives_the_loss_of_neither():
    fit = fit_of(boxes("a", "b"), 12, fps=11)
    assert (fit.fits, fit.survives_any_box, sorted(fit.vital_boxes)) == (True, False, ["a", "b"])
    assert fit.vital_boxes["a"].startswith("4 of 12 streams would find no room: b has room for 2 of the 11 frames/s")


@pytest.mark.parametrize("streams", [3, 16, 17, 40])
def test_as_many_streams_find_no_room_as_the_scheduler_then_refuses(streams):
    fit = fit_of(cluster := boxes("a", "b"), streams, fps=11)
    refused = sum(worker is None for worker in cluster.schedule().values())
    assert fit.fits == (refused == 0)
    assert fit.fits or fit.reason.startswith(f"{refused} of {streams} streams")
    assert fit.use["compute"] == pytest.approx(11 * streams / 180, abs=0.001)


def test_the_box_with_the_only_gateway_is_vital():
    cluster = boxes("a", "b")
    del cluster.beating["gateway-b"]
    assert fit_of(cluster, 1).vital_boxes == {"a": "it has the only gateway"}


def test_a_thin_link_runs_out_before_the_devices():
    cluster = boxes("a")
    lane = LaneReport(broker="x", address="x", capacity_bytes_per_s=1e6, capacity_from="learned")
    cluster.beating["a"] = cluster.beating["a"].model_copy(update={"lanes": [lane]})
    fit = fit_of(cluster, 3)
    assert (fit.fits, fit.first_to_run_out, fit.use["network"]) == (False, "network", 1.5)
    assert list(describe_fit(fit)) == [
        "the load does not fit: the streams would need 150% of the network",
        "  fix: lower fps, shrink the frames, or add a lane",
        "  network     150%  runs out first",
        "  compute      33%",
    ]


def test_cameras_need_an_ingest_service_and_take_cores_from_a_worker_beside_it():
    cluster = boxes("a")
    assert "no ingest service" in fit_of(cluster, 10, fps=1, source="rtsp://camera.example/").reason
    service(cluster, "ingest", "a", cores=1)
    assert fit_of(cluster, 0).use == pytest.approx({"decoding": 0.3, "compute": 0.4 / 0.9}, abs=0.001)


def test_a_gpu_must_hold_its_workers_models():
    cluster, gpus = boxes(), [device("cuda:0", memory_bytes=1000)]
    cluster.box("a", gpus, loaded(gpus, 0.001, memory_bytes=800))
    fit = fit_of(cluster, 1)
    assert (fit.first_to_run_out, fit.use["gpu_memory"]) == ("gpu_memory", 0.8)


def test_a_deadline_that_no_device_can_meet_does_not_fit():
    fit = fit_of(boxes("a", frame_s=0.3), 1, fps=1, deadline=0.2)
    assert "a cannot run m within 0.2 s; raise the deadline" in fit.reason


def test_a_ceiling_and_a_drained_worker_count():
    cluster = boxes("a", "b")
    cluster.put(DrainRecord(name="b"))
    assert fit_of(cluster, 4).use["compute"] == pytest.approx(40 / 90, abs=0.001)
    cluster.put(TenantRecord(name="t", spec=TenantSpec(ceiling=0.25)))
    assert "tenant t has a ceiling of 25%" in fit_of(cluster, 4).reason


def test_a_model_that_nobody_has_timed_gets_no_answer_but_a_profile_is_enough():
    cluster = boxes()
    cluster.box("a", CPU)
    assert fit_of(cluster, 1).fits is None
    cluster.profile("cpu", 0.2)
    assert "a has room for 4." in fit_of(cluster, 1).reason


def test_a_rate_that_is_raised_is_judged_in_place_of_the_one_that_was_admitted():
    fit_of(cluster := boxes("a"), 1)
    cluster.schedule()
    assert [fit_of(cluster, 1, fps=fps).fits for fps in (80, 100)] == [True, False]
