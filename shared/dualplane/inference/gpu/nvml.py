"""Asks NVIDIA's driver which GPUs there are."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pynvml


@dataclass(frozen=True)
class Gpu:
    """A GPU as the driver reports it."""

    uuid: str
    name: str
    fault: str | None = None
    """Why it does not answer."""
    capability: tuple[int, int] | None = None


def find_gpus() -> list[Gpu]:
    """In CUDA's order. None if there is no driver."""
    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return []
    except pynvml.NVMLError as error:  # As after a driver's upgrade, until the next boot.
        return [Gpu("", "GPU", str(error))]
    try:
        gpus = [_identify(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError as error:
        gpus = [Gpu("", "GPU", str(error))]
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlShutdown()
    # CUDA would put the fastest card first. This makes its numbers those of NVML and nvidia-smi.
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    return visible_gpus(gpus, os.environ.get("CUDA_VISIBLE_DEVICES"))


def visible_gpus(gpus: Sequence[Gpu], cuda_visible_devices: str | None) -> list[Gpu]:
    """NVML lists every GPU. CUDA numbers those that the variable names, up to its first invalid entry."""
    if cuda_visible_devices is None:
        return list(gpus)
    visible = []
    for entry in map(str.strip, cuda_visible_devices.split(",")):
        if entry.isdecimal() and int(entry) < len(gpus):
            visible.append(gpus[int(entry)])
        elif entry.startswith("GPU-") and (named := [gpu for gpu in gpus if gpu.uuid.startswith(entry)]):
            visible.append(named[0])
        elif entry.startswith("MIG-") and gpus:
            visible.append(Gpu(entry, f"{gpus[0].name} (MIG)", capability=gpus[0].capability))
        else:
            break
    return visible


def _identify(index: int) -> Gpu:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        return Gpu(pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle), capability=_capability(handle))
    except pynvml.NVMLError as error:
        return Gpu("", f"GPU {index}", str(error))


def _capability(handle: Any) -> tuple[int, int] | None:
    try:
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    except pynvml.NVMLError:
        return None
    return major, minor
