import pytest
from hypothesis import given
from hypothesis import strategies as st

from dualplane.inference import devices
from dualplane.inference.devices import Device, cgroup_quota_cores, choose_device, pick_devices, share_cores
from dualplane.inference.errors import DeviceError
from dualplane.inference.gpu.nvml import Gpu, visible_gpus

T4, L4 = GPUS = [Gpu("GPU-aa11", "T4"), Gpu("GPU-bb22", "L4")]
CPU = Device("cpu", 0, "test")
BOTH, NO_CUDA, NO_TENSORRT = {}.get, {"cuda": "CUDA is missing"}.get, {"tensorrt": "TensorRT is missing"}.get


def test_the_cpu_is_always_there():
    assert choose_device("cpu").id == "cpu"
    assert choose_device("cpu").name
    assert devices.usable_cores() >= 1


@pytest.mark.parametrize(
    ("wanted", "gpus", "why_unavailable", "ids"),
    [
        ("auto", GPUS, BOTH, "cuda:0 cuda:1 cpu"),
        ("auto", GPUS, NO_CUDA, "cpu"),
        ("auto", [], BOTH, "cpu"),
        ("cuda", GPUS, BOTH, "cuda:0 cuda:1"),
        ("tensorrt", GPUS, BOTH, "tensorrt:0 tensorrt:1"),
        ("cpu, tensorrt:1,cuda:0", GPUS, BOTH, "tensorrt:1 cuda:0 cpu"),
    ],
)
def test_a_gpu_needs_both_a_card_and_a_runtime(wanted, gpus, why_unavailable, ids):
    assert [device.id for device in pick_devices(wanted, CPU, gpus, why_unavailable)] == ids.split()


def test_one_card_has_another_name_under_tensorrt():
    assert pick_devices("cuda:1", CPU, GPUS, BOTH) == [Device("cuda", 1, "L4", "GPU-bb22")]
    assert pick_devices("tensorrt:1", CPU, GPUS, BOTH) == [Device("tensorrt", 1, "L4 (TensorRT)", "GPU-bb22")]


@pytest.mark.parametrize(
    ("wanted", "gpus", "why_unavailable", "message"),
    [
        ("cpu,cuda", [], BOTH, "no NVIDIA GPU is visible"),
        ("cuda", GPUS, NO_CUDA, "cuda was asked for, but CUDA is missing"),
        ("tensorrt", GPUS, NO_TENSORRT, "TensorRT is missing"),
        ("cuda:2", GPUS, BOTH, "choose from cuda:0, cuda:1"),
        ("cuda:0", [T4, Gpu("", "GPU 1", "GPU is lost")], BOTH, r"GPU 1 does not answer \(GPU is lost\)"),
        ("cuda,tensorrt:1", GPUS, BOTH, "names GPU 1 twice"),
        ("cpu,cpu", GPUS, BOTH, "names the CPU twice"),
        ("gpu", GPUS, BOTH, "'gpu' is not a device"),
        ("auto,cpu", GPUS, BOTH, "write auto alone"),
        ("cuda:0,1", GPUS, BOTH, "'1' is not a device"),
        ("", GPUS, BOTH, "'' is not a device"),
    ],
)
def test_a_request_for_a_gpu_never_settles_for_less(wanted, gpus, why_unavailable, message):
    with pytest.raises(DeviceError, match=message):
        pick_devices(wanted, CPU, gpus, why_unavailable)


@pytest.mark.parametrize(
    ("wanted", "cores", "slots"),
    [
        ("cpu", 6, [6]),
        ("cuda:0,cpu", 2, [2, 0]),
        ("cuda:0,cpu", 8, [4, 4]),
        ("cuda:0", 6, [6]),
        ("cuda", 1, [2, 2]),
        ("auto", 14, [3, 3, 8]),
        ("auto", 64, [8, 8, 48]),
    ],
)
def test_cores_go_to_the_gpus_first(wanted, cores, slots):
    assert list(share_cores(pick_devices(wanted, CPU, GPUS, BOTH), cores).values()) == slots


@given(gpus=st.integers(0, 16), cores=st.integers(1, 256))
def test_no_core_is_left_idle_and_only_the_gpus_minimum_overbooks_them(gpus, cores):
    slots = share_cores([*(Device("cuda", index, "T4") for index in range(gpus)), CPU], cores)
    assert sum(slots.values()) == max(cores, 2 * gpus)


@pytest.mark.parametrize(
    ("variable", "visible"),
    [(None, GPUS), ("", []), ("-1", []), ("1, 0", [L4, T4]), ("GPU-bb", [L4]), ("0,7,1", [T4])],
)
def test_gpus_are_numbered_as_cuda_sees_them(variable, visible):
    assert visible_gpus(GPUS, variable) == visible


def test_a_gpu_that_the_runtime_cannot_use_is_reported(monkeypatch):
    monkeypatch.setattr(devices, "_find_gpus", lambda: GPUS)
    monkeypatch.setattr(devices, "_why_unavailable", NO_CUDA)
    assert devices.unused_gpu() == "the T4 is not used, because CUDA is missing"
    monkeypatch.setattr(devices, "_why_unavailable", BOTH)
    assert devices.unused_gpu() is None


@pytest.mark.parametrize(
    ("memberships", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "400000 100000"}, 1.5),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        (
            "4:cpuset:/\n3:cpu,cpuacct:/docker/f00",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            0.5,
        ),
        ("", {}, None),
    ],
)
def test_the_tightest_cgroup_quota_counts(tmp_path, memberships, files, cores):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cgroup_quota_cores(tmp_path, memberships) == cores
