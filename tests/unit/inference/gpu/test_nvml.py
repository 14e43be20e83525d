from types import SimpleNamespace

import pynvml
import pytest

from dualplane.inference.devices import Device, choose_device, choose_devices, unused_gpu
from dualplane.inference.errors import DeviceError
from dualplane.inference.gpu import architectures, cuda, health
from dualplane.inference.gpu.health import read_health
from dualplane.inference.gpu.nvml import find_gpus
from dualplane.schemas.control.heartbeat import DeviceHealth

UNSUPPORTED, LOST = pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED), pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
HEALTHY = DeviceHealth(memory_bytes=16_000, memory_used_bytes=900, temperature_c=61, power_w=70.5, throttled=False)


@pytest.fixture
def cards(monkeypatch):
    """Two GPUs behind a fake driver. A card is its own handle, and holds its answers."""
    cards = [
        {
            "UUID": f"GPU-{name}",
            "Name": name,
            "CudaComputeCapability": (7, 5),
            "MemoryInfo": SimpleNamespace(total=16_000, used=900),
            "TemperatureV": temperature_c,
            "PowerUsage": 70_500,
            "CurrentClocksEventReasons": 0,
        }
        for name, temperature_c in (("T4", 61), ("L4", 48))
    ]

    def answerer(question):
        def answer(card, *_):
            if isinstance(card[question], Exception):
                raise card[question]
            return card[question]

        return answer

    calls = {f"nvmlDeviceGet{question}": answerer(question) for question in cards[0]} | {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: len(cards),
        "nvmlDeviceGetHandleByIndex": cards.__getitem__,
        "nvmlDeviceGetHandleByUUID": lambda uuid: next(card for card in cards if card["UUID"] == uuid),
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, name, call)
    monkeypatch.setattr(cuda, "why_unavailable", lambda kind: None)
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    health._handle.cache_clear()
    yield cards
    health._handle.cache_clear()


def test_a_gpu_tells_its_health_and_the_cpu_none(cards):
    first, _, cpu = choose_devices("auto")
    assert read_health(first) == HEALTHY
    assert read_health(cpu) == DeviceHealth()


def test_auto_skips_and_reports_a_card_that_the_runtime_has_no_code_for(cards, monkeypatch):
    monkeypatch.setattr(architectures, "installed_codes", lambda: {architectures.GpuCode((7, 5), (7, 9))})
    cards[0] |= {"Name": "P40", "CudaComputeCapability": (6, 1)}
    reason = "ONNX Runtime has no code for its compute capability 6.1, only for 7.5"
    assert [device.id for device in choose_devices("auto")] == ["cuda:1", "cpu"]
    assert unused_gpu().startswith(f"the P40 is not used, because {reason}; name the other devices")
    assert choose_device("tensorrt:1").uuid == "GPU-L4"
    for wanted in ("cuda", "cuda:0", "cpu,tensorrt:0"):
        with pytest.raises(DeviceError, match=f":0, the P40, was asked for, but {reason}"):
            choose_devices(wanted)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert [device.id for device in choose_devices("auto")] == ["cpu"]
    cards[0]["CudaComputeCapability"] = UNSUPPORTED
    assert (choose_device("auto").id, unused_gpu()) == ("cuda:0", None)


def test_health_is_of_the_gpu_that_cuda_means(cards, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert read_health(choose_device("tensorrt:0")).temperature_c == 48


@pytest.mark.parametrize(
    ("question", "fields"),
    [
        ("MemoryInfo", ["memory_bytes", "memory_used_bytes"]),
        ("TemperatureV", ["temperature_c"]),
        ("PowerUsage", ["power_w"]),
        ("CurrentClocksEventReasons", ["throttled"]),
    ],
)
def test_each_reading_is_optional(cards, question, fields):
    cards[0][question] = UNSUPPORTED
    assert read_health(choose_device("cuda")) == HEALTHY.model_copy(update=dict.fromkeys(fields))


@pytest.mark.parametrize(
    ("reason", "throttled"),
    [
        ("GpuIdle", False),
        ("ApplicationsClocksSetting", False),
        ("SyncBoost", False),
        ("SwPowerCap", True),
        ("HwSlowdown", True),
        ("SwThermalSlowdown", True),
    ],
)
def test_only_overload_counts_as_throttling(cards, reason, throttled):
    cards[0]["CurrentClocksEventReasons"] = getattr(pynvml, f"nvmlClocksEventReason{reason}")
    assert read_health(choose_device("cuda")).throttled is throttled


def test_a_lost_gpu_is_an_error(cards):
    device = choose_device("cuda:1")
    cards[1]["PowerUsage"] = LOST
    with pytest.raises(DeviceError, match="cuda:1 is lost"):
        read_health(device)


def test_a_gpu_that_nvml_does_not_know_tells_nothing():
    assert read_health(Device("cuda", 0, "T4", "GPU-none")) == DeviceHealth()


def test_a_silent_gpu_stops_a_worker_until_the_others_are_named(cards, monkeypatch):
    cards[0]["UUID"] = LOST
    with pytest.raises(DeviceError, match=r"GPU 0 does not answer .* by UUID"):
        choose_devices("auto")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-L4")
    assert choose_devices("cuda") == [Device("cuda", 0, "L4", "GPU-L4")]


@pytest.mark.parametrize(
    ("code", "found"), [(pynvml.NVML_ERROR_DRIVER_NOT_LOADED, 0), (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, 1)]
)
def test_a_driver_that_is_broken_is_told_from_none_at_all(monkeypatch, code, found):
    def start():
        raise pynvml.NVMLError(code)

    monkeypatch.setattr(pynvml, "nvmlInit", start)
    assert len([gpu for gpu in find_gpus() if gpu.fault]) == found
