"""Finds and imports OpenVINO, which takes memory that a worker saves for as long as it runs no model with it."""

import functools
import importlib.metadata
import re
import sys
from typing import Any

from dualplane.schemas.errors import one_line
from dualplane.schemas.site.models import Runtime
from dualplane.vision.errors import ModelError

INSTALL_OPENVINO = "install dualplane[openvino]"
_OLDEST = (2026, 5)


def installed_runtimes() -> tuple[Runtime, ...]:
    """Imports none of them. Another program may have brought an older OpenVINO, which lacks what is used here."""
    try:
        version = tuple(map(int, re.findall(r"\d+", importlib.metadata.version("openvino"))))
    except importlib.metadata.PackageNotFoundError:
        version = ()
    return ("onnxruntime", "openvino") if version >= _OLDEST else ("onnxruntime",)


@functools.cache
def openvino_core() -> Any:
    if "openvino" not in installed_runtimes():
        raise ModelError(f"OpenVINO {_OLDEST[0]}.{_OLDEST[1]} or newer is not installed; {INSTALL_OPENVINO}")
    # Its model converter reports to Intel as soon as it is imported. The package does without it if that fails.
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
    try:
        import openvino

        return openvino.Core()
    except (ImportError, OSError, RuntimeError) as error:
        raise ModelError(f"OpenVINO does not start ({one_line(error)}); {INSTALL_OPENVINO} again") from None


def has_bfloat16() -> bool:
    """In the processor itself. OpenVINO also lists it for those that only emulate it, which is slower than float32."""
    if "BF16" not in openvino_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        return False
    return bool(openvino_core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name() == "bf16")


def intel_gpus() -> dict[str, str]:
    """The makers' names, by OpenVINO's. It lists other makers' OpenCL devices too, and does not support them."""
    core = openvino_core()
    gpus = [each for each in core.available_devices if each.startswith("GPU")]
    return {each: name for each in gpus if "Intel" in (name := core.get_property(each, "FULL_DEVICE_NAME"))}
