"""Whether a load would fit, from records and heartbeats."""

import pytest

from dualplane.cli.commands.apply import describe_fit
from dualplane.policy.placement.dry_run import predict_fit
from dualplane.schemas.control.heartbeat import LaneReport
from dualplane.schemas.records.cluster import DrainRecord, TenantRecord
from dualplane.schemas.site.spec import TenantSpec
from tests.support.fakes.cluster import World, device, loaded

CPU = [device("cpu")]


def boxes(*names, frame_s=0.01):
    """Each takes 90 frames/s, and runs every service."""
    world = World()
    for name in names:
        world.box(name, CPU, loaded(CPU, frame_s))
        for role in ("gateway", "scheduler"):
            service(world, role, name)
    return world


def service(world, role, box, **fields):
    world.member(role, name := f"{role}-{box}", **fields)
    world.beating[name] = world.beating[name].model_copy(update={"host": box})


def fit_of(world, streams, **spec):
    for number in range(streams):
        world.stream(f"t/{number}", **{"fps": 10} | spec)
    world.wait(1)
    return predict_fit(world.records, world.membership)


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
    fit = fit_of(world := boxes("a", "b"), streams, fps=11)
    refused = sum(worker is None for worker in world.schedule().values())
    assert fit.fits == (refused == 0)
    assert fit.fits or fit.reason.startswith(f"{refused} of {streams} streams")
    assert fit.use["compute"] == pytest.approx(11 * streams / 180, abs=0.001)


def test_the_box_with_the_only_gateway_is_vital():
    world = boxes("a", "b")
    del world.beating["gateway-b"]
    assert fit_of(world, 1).vital_boxes == {"a": "it has the only gateway"}


def test_a_thin_link_runs_out_before_the_devices():
    world = boxes("a")
    lane = LaneReport(broker="x", address="x", capacity_bytes_per_s=1e6, capacity_from="learned")
    world.beating["a"] = world.beating["a"].model_copy(update={"lanes": [lane]})
    fit = fit_of(world, 3)
    assert (fit.fits, fit.first_to_run_out, fit.use["network"]) == (False, "network", 1.5)
    assert list(describe_fit(fit)) == [
        "the load does not fit: the streams would need 150% of the network",
        "  fix: lower fps, shrink the frames, or add a lane",
        "  network     150%  runs out first",
        "  compute      33%",
    ]


def test_cameras_need_an_ingest_service_and_take_cores_from_a_worker_beside_it():
    world = boxes("a")
    assert "no ingest service" in fit_of(world, 10, fps=1, source="rtsp://camera.example/").reason
    service(world, "ingest", "a", cores=1)
    assert fit_of(world, 0).use == pytest.approx({"decoding": 0.3, "compute": 0.4 / 0.9}, abs=0.001)


def test_a_gpu_must_hold_its_workers_models():
    world, gpus = boxes(), [device("cuda:0", memory_bytes=1000)]
    world.box("a", gpus, loaded(gpus, 0.001, memory_bytes=800))
    fit = fit_of(world, 1)
    assert (fit.first_to_run_out, fit.use["gpu_memory"]) == ("gpu_memory", 0.8)


def test_a_deadline_that_no_device_can_meet_does_not_fit():
    fit = fit_of(boxes("a", frame_s=0.3), 1, fps=1, deadline=0.2)
    assert "a cannot run m within 0.2 s; raise the deadline" in fit.reason


def test_a_ceiling_and_a_drained_worker_count():
    world = boxes("a", "b")
    world.put(DrainRecord(name="b"))
    assert fit_of(world, 4).use["compute"] == pytest.approx(40 / 90, abs=0.001)
    world.put(TenantRecord(name="t", spec=TenantSpec(ceiling=0.25)))
    assert "tenant t has a ceiling of 25%" in fit_of(world, 4).reason


def test_a_model_that_nobody_has_timed_gets_no_answer_but_a_profile_is_enough():
    world = boxes()
    world.box("a", CPU)
    assert fit_of(world, 1).fits is None
    world.profile("cpu", 0.2)
    assert "a has room for 4." in fit_of(world, 1).reason


def test_a_rate_that_is_raised_is_judged_in_place_of_the_one_that_was_admitted():
    fit_of(world := boxes("a"), 1)
    world.schedule()
    assert [fit_of(world, 1, fps=fps).fits for fps in (80, 100)] == [True, False]
