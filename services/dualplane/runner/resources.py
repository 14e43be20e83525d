"""What of its box a runner offers to jobs."""

from collections.abc import Sequence
from typing import NamedTuple

from dualplane.inference.devices import choose_device, pick_devices
from dualplane.inference.gpu.nvml import Gpu
from dualplane.runtime.service.settings import Settings
from dualplane.schemas.control.heartbeat import DeviceReport
from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.limits import MIB


class OfferedResources(NamedTuple):
    devices: list[DeviceReport]
    memory_bytes: int
    gpu_uuids: dict[str, str]
    """By device id."""


def offered_resources(settings: Settings, cores: int, memory_bytes: int, gpus: Sequence[Gpu]) -> OfferedResources:
    """Of a box with these. A job brings its own CUDA, so the runner needs nothing but the driver."""
    if (settings.threads or 0) > cores:
        raise InvalidInput(f"Docker has only {cores} cores; lower DUALPLANE_THREADS")
    if (settings.job_memory or 0) > memory_bytes:
        raise InvalidInput(f"Docker has only {memory_bytes // MIB} MiB; lower DUALPLANE_JOB_MEMORY")
    cpu = choose_device("cpu")
    picked = pick_devices(settings.device.replace("tensorrt", "cuda"), cpu, gpus, lambda _: None)
    cards = [device for device in picked if device != cpu]
    devices = [
        DeviceReport(id=cpu.id, name=cpu.name, slots=settings.threads or cores),
        *(DeviceReport(id=card.id, name=card.name, slots=1) for card in cards),
    ]
    return OfferedResources(devices, settings.job_memory or memory_bytes // 2, {card.id: card.uuid for card in cards})
