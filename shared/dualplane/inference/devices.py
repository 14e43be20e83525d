"""Which processors this machine offers, and which of them run the models."""

import math
import os
import platform
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Literal

from dualplane.inference.errors import DeviceError
from dualplane.vision.errors import ModelError

if TYPE_CHECKING:
    from dualplane.inference.gpu.nvml import Gpu

_FEWEST_GPU_SLOTS = 2  # One batch is decoded and copied while the other computes.
_MOST_GPU_SLOTS = 8

WhyUnavailable = Callable[[str], str | None]
"""From `cuda` or `tensorrt` to what keeps it from starting, if anything."""
WhyUnsupported = Callable[["Gpu"], str | None]
"""What keeps the runtime from using one card, if anything."""


@dataclass(frozen=True)
class Device:
    """The CPU, or one GPU with the runtime that drives it."""

    kind: Literal["cpu", "cuda", "tensorrt", "intel"]
    index: int
    name: str
    """The maker's name for the CPU or GPU, and TensorRT if that drives it."""
    uuid: str = ""
    """How NVML knows a GPU, whatever number CUDA gives it. For one of Intel's, how OpenVINO does."""

    @property
    def is_nvidia(self) -> bool:
        return self.kind in ("cuda", "tensorrt")

    @property
    def id(self) -> str:
        return "cpu" if self.kind == "cpu" else f"{self.kind}:{self.index}"


def choose_devices(wanted: str) -> list[Device]:
    """Resolves `auto`, or a list such as `tensorrt:0,cuda:1,cpu`. GPUs come first. Only `auto` may do without them."""
    gpus = [] if wanted.strip() == "cpu" else _find_gpus()
    return pick_devices(wanted, _cpu(), gpus, _why_unavailable, _why_unsupported)


def choose_device(wanted: str) -> Device:
    return choose_devices(wanted)[0]


def unused_gpu() -> str | None:
    """A warning for the operator, if there are GPUs that the installed runtime cannot use."""
    gpus = _find_gpus()
    reasons = [(gpu, _why_unsupported(gpu)) for gpu in gpus]
    fix = "name the other devices in DUALPLANE_DEVICE to end this warning"
    warnings = [f"the {gpu.name} is not used, because {reason}; {fix}" for gpu, reason in reasons if reason]
    others = [gpu for gpu, reason in reasons if not reason]
    if others and (reason := _why_unavailable("cuda")):
        warnings.append(f"the {others[0].name} is not used, because {reason}")
    return "; ".join(dict.fromkeys(warnings)) or None


def pick_devices(
    wanted: str,
    cpu: Device,
    gpus: Sequence["Gpu"],
    why_unavailable: WhyUnavailable,
    why_unsupported: WhyUnsupported = lambda gpu: None,
) -> list[Device]:
    entries = [entry.strip() for entry in wanted.split(",")]
    if entries == ["auto"]:
        usable = [f"cuda:{index}" for index, gpu in enumerate(gpus) if not why_unsupported(gpu)]
        entries = [*usable, "cpu"] if usable and not why_unavailable("cuda") else ["cpu"]
    for entry in entries:
        if not re.fullmatch(r"cpu|(cuda|tensorrt|intel)(:[0-9]{1,4})?", entry):
            raise DeviceError(
                f"{entry!r} is not a device; write auto alone, or a list of cpu, cuda, cuda:N, tensorrt, tensorrt:N, "
                "intel and intel:N"
            )
        _check_supported(entry, gpus, why_unsupported)
    picked = [device for entry in entries if entry != "cpu" for device in _pick_gpus(entry, gpus, why_unavailable)]
    picked += [cpu] * entries.count("cpu")
    units = [f"GPU {device.index}" if device.is_nvidia else device.id.replace("cpu", "the CPU") for device in picked]
    if twice := next((unit for unit in units if units.count(unit) > 1), None):
        raise DeviceError(f"{wanted!r} names {twice} twice; name it once")
    return picked


def _check_supported(entry: str, gpus: Sequence["Gpu"], why_unsupported: WhyUnsupported) -> None:
    """Comes before the driver is judged, since no driver would help."""
    kind, _, number = entry.partition(":")
    for index, gpu in enumerate(gpus if kind in ("cuda", "tensorrt") else ()):
        if (not number or int(number) == index) and (reason := why_unsupported(gpu)):
            raise DeviceError(
                f"{kind}:{index}, the {gpu.name}, was asked for, but {reason}; name others, or write auto"
            )


def _pick_gpus(entry: str, gpus: Sequence["Gpu"], why_unavailable: WhyUnavailable) -> list[Device]:
    kind, _, number = entry.partition(":")
    devices = _intel_gpus(entry) if kind == "intel" else _nvidia_gpus(entry, gpus, why_unavailable)
    if number and int(number) >= len(devices):
        raise DeviceError(f"there is no {entry}; choose from {', '.join(device.id for device in devices)}")
    return [devices[int(number)]] if number else devices


def _intel_gpus(entry: str) -> list[Device]:
    from dualplane.inference.runtimes.openvino_library import intel_gpus

    try:
        found = intel_gpus()
    except ModelError as error:
        raise DeviceError(f"{entry} was asked for, but {error}") from None
    if not found:
        raise DeviceError(
            f"{entry} was asked for, but no Intel GPU is visible; "
            "check Intel's OpenCL driver and the access to /dev/dri, or use the device cpu"
        )
    return [Device("intel", index, name, target) for index, (target, name) in enumerate(found.items())]


def _nvidia_gpus(entry: str, gpus: Sequence["Gpu"], why_unavailable: WhyUnavailable) -> list[Device]:
    kind = entry.partition(":")[0]
    if not gpus:
        raise DeviceError(
            f"{entry} was asked for, but no NVIDIA GPU is visible; "
            "check nvidia-smi and CUDA_VISIBLE_DEVICES, or use the device cpu"
        )
    # Any of them, asked for or not: CUDA may skip it, and would then number the others differently.
    if faulty := next((gpu for gpu in gpus if gpu.fault), None):
        raise DeviceError(
            f"{faulty.name} does not answer ({faulty.fault}); check nvidia-smi, "
            "list the others by UUID in CUDA_VISIBLE_DEVICES, or use the device cpu"
        )
    if reason := why_unavailable(kind):
        raise DeviceError(f"{entry} was asked for, but {reason}")
    return [
        Device("cuda", index, gpu.name, gpu.uuid)
        if kind == "cuda"
        else Device("tensorrt", index, f"{gpu.name} (TensorRT)", gpu.uuid)
        for index, gpu in enumerate(gpus)
    ]


def share_cores(devices: Sequence[Device], cores: int) -> dict[Device, int]:
    """Each device's slots: threads that decode a batch and then run it. The CPU gets what is left, which may be 0."""
    gpus = sum(device.kind != "cpu" for device in devices)
    for_gpus = cores if gpus == len(devices) else cores // 2
    each = min(max(for_gpus // max(gpus, 1), _FEWEST_GPU_SLOTS), _MOST_GPU_SLOTS)
    return {device: max(cores - each * gpus, 0) if device.kind == "cpu" else each for device in devices}


def usable_cores() -> int:
    return math.ceil(allowed_cores())


def allowed_cores() -> float:
    """The cores that this process may keep busy, given its affinity and its container's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = cgroup_quota_cores(Path("/sys/fs/cgroup"), _read(Path("/proc/self/cgroup")))
    return allowed if quota is None else min(allowed, quota)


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


def _find_gpus() -> list["Gpu"]:
    from dualplane.inference.gpu.nvml import find_gpus

    return find_gpus()


def _why_unavailable(kind: str) -> str | None:
    from dualplane.inference.gpu.cuda import why_unavailable

    return why_unavailable(kind)


def _why_unsupported(gpu: "Gpu") -> str | None:
    from dualplane.inference.gpu.architectures import installed_codes, why_unsupported

    return why_unsupported(gpu.capability, installed_codes())


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
