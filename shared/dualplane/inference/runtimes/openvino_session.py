"""Runs a model with OpenVINO, on the CPU or on an Intel GPU.

Through its own package: ONNX Runtime's plug-in for it offers no device on a processor that is not Intel's.
"""

import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from dualplane.inference.devices import Device
from dualplane.inference.runtimes.openvino_library import has_bfloat16, openvino_core
from dualplane.inference.sessions.memory import next_release_s, release_unused_memory
from dualplane.schemas.errors import one_line
from dualplane.schemas.site.models import ModelOptions
from dualplane.vision.errors import ModelError


@dataclass(frozen=True)
class OpenVinoSettings:
    """Where OpenVINO runs a model, in which precision, and how many batches at a time."""

    target: str
    precision: Literal["f32", "f16", "bf16"]
    slots: int

    def properties(self, threads: int) -> dict[str, object]:
        # Left to itself, it takes the lowest precision that the device has.
        common = {"INFERENCE_PRECISION_HINT": self.precision, "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
        if self.target != "CPU":
            return common | {"PERFORMANCE_HINT": "LATENCY"}
        return common | {
            "NUM_STREAMS": str(self.slots),  # A stream runs one batch at a time, and all share the weights.
            "INFERENCE_NUM_THREADS": self.slots * threads,
            "ENABLE_HYPER_THREADING": True,
            "ENABLE_CPU_PINNING": False,  # Every model and worker would take the same cores.
        }


def openvino_settings(options: ModelOptions, device: Device, slots: int) -> OpenVinoSettings | None:
    """None where ONNX Runtime runs the model. It does for `auto`, which only a profile resolves to another."""
    if device.kind == "intel":
        return OpenVinoSettings(device.uuid, "f16" if options.fp16 else "f32", slots)
    if device.kind == "cpu" and options.required_runtime == "openvino":
        return OpenVinoSettings("CPU", "bf16" if options.bf16 else "f32", slots)
    return None


class OpenVinoSession:
    """A compiled model. Any number of threads may run it at a time."""

    def __init__(self, model: Path | bytes, settings: OpenVinoSettings, threads: int) -> None:
        core = openvino_core()
        if settings.precision == "bf16" and not has_bfloat16():
            raise ModelError("this processor has no bfloat16; turn bf16 off, or try an int8 copy of the model")
        try:
            self._compiled = core.compile_model(core.read_model(model), settings.target, settings.properties(threads))
        except Exception as error:  # noqa: BLE001 - OpenVINO's errors share no other base.
            raise ModelError(f"OpenVINO cannot load the model ({_cause(error)}); run it with ONNX Runtime") from None
        self._lock = threading.Lock()
        self._idle_requests: list[Any] = []
        self._running = 0
        self._release_s = next_release_s(time.monotonic())

    def run(self, feeds: Mapping[str, Any]) -> list[Any]:
        started_s = time.monotonic()
        with self._lock:
            request = self._idle_requests.pop() if self._idle_requests else self._compiled.create_infer_request()
            self._running += 1
        try:
            return list(request.infer(dict(feeds), share_inputs=True).to_tuple())
        except RuntimeError as error:
            raise RuntimeError(_cause(error)) from None
        finally:
            with self._lock:
                self._running -= 1
                self._idle_requests.append(request)
                if not self._running and started_s >= self._release_s:  # OpenVINO refuses while a batch runs.
                    self._release_memory(started_s)

    def _release_memory(self, started_s: float) -> None:
        """It would keep what the largest batch took."""
        self._idle_requests.clear()
        self._compiled.release_memory()
        release_unused_memory()
        self._release_s = next_release_s(started_s)


def _cause(error: Exception) -> str:
    """Without the lines that say where in OpenVINO's source it was passed on."""
    lines = [line for line in str(error).splitlines() if line.strip() and " src/" not in line]
    return one_line(" ".join(lines) or str(error))
