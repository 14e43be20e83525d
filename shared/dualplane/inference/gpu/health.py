"""A GPU's memory, temperature, power and throttling, as far as its driver tells them."""

import functools
from collections.abc import Callable
from typing import Any

import pynvml

from dualplane.inference.devices import Device
from dualplane.inference.errors import DeviceError
from dualplane.schemas.control.heartbeat import DeviceHealth

# Idling, and clocks that an operator has set, are reasons too; but they are no sign of overload.
_THROTTLE_REASONS = (
    pynvml.nvmlClocksEventReasonSwPowerCap
    | pynvml.nvmlClocksEventReasonHwSlowdown
    | pynvml.nvmlClocksEventReasonSwThermalSlowdown
    | pynvml.nvmlClocksEventReasonHwThermalSlowdown
    | pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown
)


def read_health(device: Device) -> DeviceHealth:
    """Blocks briefly. Raises `DeviceError` only if the GPU is lost."""
    if not device.is_nvidia:
        return DeviceHealth()

    def query(function: Callable[..., Any], *arguments: object) -> Any:
        try:
            return function(*arguments)
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
                raise DeviceError(f"{device.id} is lost; look for Xid in dmesg, and restart the box") from None
            return None

    handle = query(_handle, device.uuid)
    if handle is None:
        return DeviceHealth()
    # The first version counts what the driver keeps for itself as used, so the rest is really free.
    memory = query(pynvml.nvmlDeviceGetMemoryInfo, handle)
    power_mw = query(pynvml.nvmlDeviceGetPowerUsage, handle)
    reasons = query(pynvml.nvmlDeviceGetCurrentClocksEventReasons, handle)
    return DeviceHealth(
        memory_bytes=None if memory is None else memory.total,
        memory_used_bytes=None if memory is None else memory.used,
        temperature_c=query(pynvml.nvmlDeviceGetTemperatureV, handle, pynvml.NVML_TEMPERATURE_GPU),
        power_w=None if power_mw is None else power_mw / 1000,
        throttled=None if reasons is None else bool(reasons & _THROTTLE_REASONS),
    )


@functools.cache
def _handle(uuid: str) -> Any:
    """NVML stays open, since opening it is what takes time. A failure is not cached."""
    pynvml.nvmlInit()
    try:
        return pynvml.nvmlDeviceGetHandleByUUID(uuid)
    except pynvml.NVMLError:
        pynvml.nvmlShutdown()
        raise
