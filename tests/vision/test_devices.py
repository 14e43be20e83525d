import pytest

from dualplane.vision import devices
from dualplane.vision.devices import Device, Gpu, cgroup_quota_cores, choose_device, pick_gpu, visible_gpus
from dualplane.vision.errors import DeviceError

T4, L4 = GPUS = [Gpu("GPU-aa11", "T4"), Gpu("GPU-bb22", "L4")]


def test_the_cpu_is_always_there():
    assert choose_device("cpu").id == "cpu"
    assert choose_device("cpu").name
    assert devices.usable_cores() >= 1


@pytest.mark.parametrize(
    ("wanted", "gpus", "has_cuda", "chosen"),
    [
        ("auto", GPUS, True, Device("cuda", 0, "T4")),
        ("auto", GPUS, False, None),
        ("auto", [], True, None),
        ("cuda", GPUS, True, Device("cuda", 0, "T4")),
        ("cuda:1", GPUS, True, Device("cuda", 1, "L4")),
    ],
)
def test_a_gpu_needs_both_a_card_and_a_runtime(wanted, gpus, has_cuda, chosen):
    assert pick_gpu(wanted, gpus, runtime_has_cuda=has_cuda) == chosen


@pytest.mark.parametrize(
    ("wanted", "gpus", "has_cuda", "message"),
    [
        ("cuda", [], True, "no NVIDIA GPU is visible"),
        ("cuda", GPUS, False, r"install dualplane\[gpu\]"),
        ("cuda:2", GPUS, True, "choose from cuda:0, cuda:1"),
        ("gpu", GPUS, True, "write auto, cpu, cuda or cuda:N"),
    ],
)
def test_a_request_for_cuda_never_settles_for_the_cpu(wanted, gpus, has_cuda, message):
    with pytest.raises(DeviceError, match=message):
        pick_gpu(wanted, gpus, runtime_has_cuda=has_cuda)


@pytest.mark.parametrize(
    ("variable", "visible"),
    [(None, GPUS), ("", []), ("-1", []), ("1, 0", [L4, T4]), ("GPU-bb", [L4]), ("0,7,1", [T4])],
)
def test_gpus_are_numbered_as_cuda_sees_them(variable, visible):
    assert visible_gpus(GPUS, variable) == visible


def test_a_gpu_that_the_runtime_cannot_use_is_reported(monkeypatch):
    monkeypatch.setattr(devices, "_find_gpus", lambda: GPUS)
    monkeypatch.setattr(devices, "_runtime_has_cuda", lambda: False)
    assert "the T4 is not used" in devices.unused_gpu()
    monkeypatch.setattr(devices, "_runtime_has_cuda", lambda: True)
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
