"""Which processors this machine offers, and which of them runs the models."""

import math
import os
import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

from dualplane.vision.errors import DeviceError

CUDA_PROVIDER = "CUDAExecutionProvider"
_INSTALL_GPU = "uninstall onnxruntime and onnxruntime-gpu, then install dualplane[gpu]"


@dataclass(frozen=True)
class Device:
    kind: Literal["cpu", "cuda"]
    index: int
    name: str
    """The maker's name for the CPU or GPU."""

    @property
    def id(self) -> str:
        return "cpu" if self.kind == "cpu" else f"cuda:{self.index}"


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str


def choose_device(wanted: str) -> Device:
    """Resolves `auto`, `cpu`, `cuda` or `cuda:N`. Only `auto` may settle for the CPU."""
    if wanted == "cpu":
        return _cpu()
    gpus = _find_gpus()
    return pick_gpu(wanted, gpus, runtime_has_cuda=bool(gpus) and _runtime_has_cuda()) or _cpu()


def unused_gpu() -> str | None:
    """A warning for the operator, if there is a GPU that the installed runtime cannot use."""
    gpus = _find_gpus()
    if not gpus or _runtime_has_cuda():
        return None
    return f"the {gpus[0].name} is not used, because this ONNX Runtime has no CUDA support; {_INSTALL_GPU}"


def pick_gpu(wanted: str, gpus: Sequence[Gpu], *, runtime_has_cuda: bool) -> Device | None:
    if wanted == "auto":
        return Device("cuda", 0, gpus[0].name) if gpus and runtime_has_cuda else None
    match = re.fullmatch(r"cuda(?::(\d{1,4}))?", wanted)
    if not match:
        raise DeviceError(f"{wanted!r} is not a device; write auto, cpu, cuda or cuda:N")
    if not gpus:
        raise DeviceError(
            f"{wanted} was asked for, but no NVIDIA GPU is visible; "
            "check nvidia-smi and CUDA_VISIBLE_DEVICES, or use the device cpu"
        )
    if not runtime_has_cuda:
        raise DeviceError(f"{wanted} was asked for, but ONNX Runtime has no CUDA support; {_INSTALL_GPU}")
    index = int(match[1] or 0)
    if index >= len(gpus):
        choices = ", ".join(f"cuda:{number}" for number in range(len(gpus)))
        raise DeviceError(f"there is no {wanted}; choose from {choices}")
    return Device("cuda", index, gpus[index].name)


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
            visible.append(Gpu(entry, f"{gpus[0].name} (MIG)"))
        else:
            break
    return visible


def usable_cores() -> int:
    """The cores that this process may keep busy, given its affinity and its container's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = cgroup_quota_cores(Path("/sys/fs/cgroup"), _read(Path("/proc/self/cgroup")))
    return allowed if quota is None else min(allowed, math.ceil(quota))


def cgroup_quota_cores(root: Path, memberships: str) -> float | None:
    """The tightest CPU quota on the groups in `memberships` (a /proc/PID/cgroup) and on their ancestors."""
    quotas = []
    for controllers, group in re.findall(r"^\d+:([^:]*):/(.*)$", memberships, re.MULTILINE):
        # A container sees its own group as the root, so the deeper folders may not exist.
        for level in (PurePosixPath(group), *PurePosixPath(group).parents):
            if not controllers:
                quotas.append(_read(root / level / "cpu.max"))
            elif "cpu" in controllers.split(","):
                for folder in (root / controllers / level, root / "cpu" / level):
                    quotas.append(f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}")
    limits = (re.fullmatch(r"([1-9]\d*) ([1-9]\d*)", quota) for quota in quotas)
    return min((int(limit[1]) / int(limit[2]) for limit in limits if limit), default=None)


def _cpu() -> Device:
    named = re.search(r"^model name\s*:\s*(.+)$", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    return Device("cpu", 0, " ".join(named[1].split()) if named else platform.machine() or "CPU")


def _find_gpus() -> list[Gpu]:
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        gpus = [Gpu(pynvml.nvmlDeviceGetUUID(each), pynvml.nvmlDeviceGetName(each)) for each in handles]
    except pynvml.NVMLError as error:
        raise DeviceError(f"a GPU does not answer ({error}); check nvidia-smi, or use the device cpu") from None
    finally:
        pynvml.nvmlShutdown()
    # CUDA would put the fastest card first. This makes its numbers those of NVML and nvidia-smi.
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    return visible_gpus(gpus, os.environ.get("CUDA_VISIBLE_DEVICES"))


def _runtime_has_cuda() -> bool:
    import onnxruntime

    return CUDA_PROVIDER in onnxruntime.get_available_providers()


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
