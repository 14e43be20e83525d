"""What a runner offers, and what it asks Docker for. tests/system shows that Docker keeps to it."""

import pytest

from dualplane.inference.gpu.nvml import Gpu
from dualplane.runner.confinement import ASSIGNMENT_LABEL, container_config
from dualplane.runner.setup import offered_resources
from dualplane.runtime.service.settings import Settings
from dualplane.schemas.control.jobs import JobAssignment
from dualplane.schemas.errors import DualplaneError, Refused
from dualplane.schemas.limits import MIB
from tests.support.services.runner import assignment

GPUS = [Gpu("GPU-a", "Tesla T4"), Gpu("GPU-b", "NVIDIA A100")]
UUIDS = {"cuda:0": "GPU-a", "cuda:1": "GPU-b"}


def offer(**settings):
    return offered_resources(Settings(**settings), 8, 4096 * MIB, GPUS)


def config(of, image_volumes=()):
    return container_config("box", of, UUIDS, image_volumes, networked=False)


def test_by_default_it_offers_every_core_and_gpu_and_half_the_memory():
    devices, memory_bytes, uuids = offer()
    assert [(each.id, each.slots) for each in devices] == [("cpu", 8), ("cuda:0", 1), ("cuda:1", 1)]
    assert (devices[2].name, memory_bytes, uuids) == ("NVIDIA A100", 2048 * MIB, UUIDS)


def test_the_admin_can_keep_some_of_the_box_back():
    devices, memory_bytes, _ = offer(device="cuda:1", threads=2, job_memory="1GiB")
    assert ([(each.id, each.slots) for each in devices], memory_bytes) == ([("cpu", 2), ("cuda:1", 1)], 1024 * MIB)


@pytest.mark.parametrize(
    ("settings", "error"),
    [({"threads": 9}, "only 8 cores"), ({"job_memory": "5GiB"}, "only 4096 MiB"), ({"device": "cuda:2"}, "no cuda:2")],
)
def test_it_cannot_offer_what_the_box_lacks(settings, error):
    with pytest.raises(DualplaneError, match=error):
        offer(**settings)


@pytest.mark.parametrize(("gpus", "asked", "visible"), [((), [], "void"), (("cuda:1",), [["GPU-b"]], "GPU-b")])
def test_a_job_gets_exactly_its_gpus_whatever_its_variables_say(gpus, asked, visible):
    made = config(assignment(gpus=gpus, env={"NVIDIA_VISIBLE_DEVICES": "all"}))
    assert [request["DeviceIDs"] for request in made["HostConfig"]["DeviceRequests"]] == asked
    assert [each for each in made["Env"] if each.startswith("NVIDIA")] == [f"NVIDIA_VISIBLE_DEVICES={visible}"]


def test_a_gpu_that_has_gone_fails_the_job():
    with pytest.raises(Refused, match="no longer has cuda:2"):
        config(assignment(gpus=("cuda:2",)))


def test_an_image_s_own_volumes_are_scratch_space():
    made = config(assignment(), ["/cache/", "tmp", "/tenant", "/tenant/data"])
    assert list(made["HostConfig"]["Tmpfs"]) == ["/cache", "/tmp"]


def test_the_label_has_all_that_adoption_needs_and_no_secret():
    labels = config(assignment(cpus=2, gpus=("cuda:0",), command=["hush"], env={"KEY": "hush"}))["Labels"]
    assert JobAssignment.model_validate_json(labels[ASSIGNMENT_LABEL]) == assignment(cpus=2, gpus=("cuda:0",))
    assert "hush" not in str(labels)


def test_an_intel_gpu_that_the_workers_use_is_not_offered_to_jobs():
    assert [device.id for device in offer(device="intel").devices] == ["cpu"]
    assert [device.id for device in offer(device="intel:0, cuda:0").devices] == ["cpu", "cuda:0"]
