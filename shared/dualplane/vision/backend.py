"""The thin shell around ONNX Runtime: opens a model on a device, and runs it on named arrays."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnxruntime

from dualplane.vision.devices import CUDA_PROVIDER, Device
from dualplane.vision.errors import DeviceError, ModelError, one_line
from dualplane.vision.signature import Port

_FATAL_ONLY = 4
_NUMPY_NAMES = {"float": "float32", "double": "float64"}
_CUDA_FIX = "check the NVIDIA driver and the gpu extra, or use the device cpu"
_CUDA_WORDS = ("cuda failure", "cudnn", "cublas", "libcuda", "cuda_path")


class Backend:
    def __init__(
        self, path: Path, device: Device, threads: int, *, graph: bytes | None = None, fp16: bool = False
    ) -> None:
        """`graph` is a rewritten copy of the model at `path`, to be run in its place."""
        self._session = _open(path, graph, device, threads)
        self.properties: Mapping[str, str] = self._session.get_modelmeta().custom_metadata_map
        self.inputs = [_port(each) for each in self._session.get_inputs()]
        self.outputs = [_port(each) for each in self._session.get_outputs()]

    def batch_sizes(self, most: int) -> list[int]:
        """The sizes that have to be warmed. The last is `most`; an empty list means that any size runs at once."""
        return []

    def run(self, feeds: Mapping[str, Any]) -> list[Any]:
        """The image comes first. Safe to call from several threads."""
        try:
            outputs: list[Any] = self._session.run(None, feeds)
        except Exception as error:  # noqa: BLE001 - ONNX Runtime's errors share no other base.
            raise ModelError(
                f"the model failed on an input of {list(next(iter(feeds.values())).shape)} ({one_line(error)}); "
                "check its size option and its export"
            ) from None
        return outputs


def _open(path: Path, graph: bytes | None, device: Device, threads: int) -> Any:
    if not path.is_file():
        raise ModelError(f"there is no model file {path}; check the path")
    # Errors still arrive as exceptions. The log would only repeat them, in colour, on stderr.
    onnxruntime.set_default_logger_severity(_FATAL_ONLY)
    onnxruntime.disable_telemetry_events()
    providers = _providers(device)
    try:
        session = onnxruntime.InferenceSession(graph or str(path), _options(threads), providers, enable_fallback=False)
    except Exception as error:  # noqa: BLE001 - ONNX Runtime's errors share no other base.
        raise _load_error(path, device, error) from None
    if device.kind == "cuda" and CUDA_PROVIDER not in session.get_providers():
        raise DeviceError(f"CUDA did not start on {device.id}, so the model would run on the CPU; {_CUDA_FIX}")
    return session


def _options(threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    # A spinning thread takes its core from the next frame's decoding.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.inter_op.allow_spinning", "0")
    return options


def _providers(device: Device) -> list[tuple[str, dict[str, str]]]:
    if device.kind == "cpu":
        return [("CPUExecutionProvider", {})]
    if CUDA_PROVIDER not in onnxruntime.get_available_providers():
        raise DeviceError(f"this ONNX Runtime cannot use {device.id}; {_CUDA_FIX}")
    _preload_cuda()
    # The default search times every algorithm again for each new batch size or frame shape.
    return [(CUDA_PROVIDER, {"device_id": str(device.index), "cudnn_conv_algo_search": "HEURISTIC"})]


@functools.cache
def _preload_cuda() -> None:
    onnxruntime.preload_dlls()


def _load_error(path: Path, device: Device, error: Exception) -> DeviceError | ModelError:
    words = str(error).replace(str(path), "").lower()
    if "protobuf" in words or "does not have a graph" in words:
        return ModelError(f"{path.name} is not an ONNX model, or is cut off; download or export it again")
    if device.kind == "cuda" and any(word in words for word in _CUDA_WORDS):
        return DeviceError(f"CUDA did not start on {device.id} ({one_line(error)}); {_CUDA_FIX}")
    return ModelError(f"ONNX Runtime cannot load {path.name} ({one_line(error)}); export it again")


def _port(argument: Any) -> Port:
    shape = tuple(n if isinstance(n, int) and n > 0 else None for n in argument.shape or ())
    kind = argument.type.removeprefix("tensor(").removesuffix(")")
    return Port(argument.name, _NUMPY_NAMES.get(kind, kind), shape)
