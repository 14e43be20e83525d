"""The thin shell around ONNX Runtime: opens a model on a device, and runs batches of images through it."""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from dualplane.inference.devices import Device
from dualplane.inference.errors import DeviceError, DeviceFull
from dualplane.inference.files.description import Port, read_signature
from dualplane.inference.gpu import cuda
from dualplane.inference.gpu.faults import cuda_message, diagnose
from dualplane.inference.gpu.providers import (
    CPU_PROVIDER,
    USUAL_BATCH,
    Provider,
    ShapeRange,
    Shapes,
    cuda_provider,
    gpu_batch_sizes,
    split_batch,
)
from dualplane.inference.gpu.sessions import CudaSessions, TensorRtSessions, to_float16
from dualplane.inference.gpu.timing import timer_of
from dualplane.inference.runtimes.openvino_session import OpenVinoSession, OpenVinoSettings
from dualplane.inference.sessions.memory import MemoryReleasingSession
from dualplane.inference.sessions.rewriting import rewritten
from dualplane.media.images.codec import Pixels, Size
from dualplane.schemas.errors import DualplaneError, one_line
from dualplane.vision.errors import ModelError
from dualplane.vision.preprocessing import Floats

_FATAL_ONLY = 4
_NUMPY_NAMES = {"float": "float32", "double": "float64"}


class Session:
    """Feeds images to a model in the form that its graph asks for, and splits the outputs by image."""

    def __init__(
        self,
        path: Path,
        device: Device,
        threads: int,
        *,
        graph: bytes | None = None,
        fp16: bool = False,
        openvino: OpenVinoSettings | None = None,
    ) -> None:
        self._backend = Backend(path, device, threads, graph=graph, fp16=fp16, openvino=openvino)
        self.properties = self._backend.properties
        self.signature = read_signature(self._backend.inputs, self._backend.outputs)
        self.limit_batches(1)

    def limit_batches(self, most: int) -> None:
        fixed = self.signature.fixed_batch
        self.batch_sizes = [fixed] if fixed else self._backend.batch_sizes(most)
        """A batch is split into these, and a part is filled up with copies if need be. Empty if any size will do."""

    def expect(self, least: Size, usual: Size, most: Size) -> None:
        """The range of the inputs' widths and heights. Call it after `limit_batches`, and before the first run."""

        def shapes(size: Size, count: int) -> Shapes:
            feeds = self.feeds(np.zeros((1, self.signature.channels, size[1], size[0]), np.uint8))
            return {name: (count, *feed.shape[1:]) for name, feed in feeds.items()}

        if counts := self.batch_sizes:
            usual_count = max(counts[0], min(USUAL_BATCH, counts[-1]))
            self._backend.expect(
                ShapeRange(shapes(least, counts[0]), shapes(usual, usual_count), shapes(most, counts[-1]))
            )

    def run(self, batch: Floats | Pixels) -> list[list[Floats]]:
        """From an NCHW batch to each image's row of the outputs."""
        tensors = self.run_whole(batch)
        return [[tensor[row, ...] for tensor in tensors] for row in range(len(batch))]

    def run_whole(self, batch: Floats | Pixels) -> list[Floats]:
        """From an NCHW batch to the outputs, each with a row for each image. Safe to call from several threads."""
        if not self.batch_sizes or len(runs := split_batch(len(batch), self.batch_sizes)) == 1:
            return self._run_once(batch)
        parts = [self._run_once(part) for part in np.split(batch, np.cumsum(runs[:-1]))]
        try:
            return [np.concatenate(tensors) for tensors in zip(*parts, strict=True)]
        except ValueError:
            raise ModelError(
                "the model's output changes shape with the image; export it without post-processing"
            ) from None

    def _run_once(self, batch: Any) -> list[Floats]:
        feeds = self.feeds(batch)
        rows = len(feeds[self.signature.image.name])
        return [_with_rows(output, rows)[: len(batch)] for output in self._backend.run(feeds)]

    def feeds(self, batch: Floats | Pixels) -> dict[str, Any]:
        count = next((size for size in self.batch_sizes if size >= len(batch)), len(batch))
        if count > len(batch):
            batch = _filled_up(batch, count)
        height, width = batch.shape[2:]
        image = self.signature.image
        laid_out = batch.transpose(0, 2, 3, 1) if self.signature.layout == "NHWC" else batch
        feeds: dict[str, Any] = {image.name: np.ascontiguousarray(laid_out, image.type)}
        if mask := self.signature.mask:
            feeds[mask.name] = np.ones((count, mask.shape[1] or height, mask.shape[2] or width), mask.type)
        if sizes := self.signature.sizes:
            # The input's own size, so that boxes come in its pixels like any other model's.
            feeds[sizes.name] = np.array([(width, height)] * count, sizes.type)
        return feeds


class Backend:
    """A model opened on a device, run on named arrays. A GPU gets its memory back with the last reference to it.

    Raises `DeviceError` if the device is at fault, `DeviceFull` if a GPU lacks memory, and else `ModelError`.
    """

    def __init__(
        self,
        path: Path,
        device: Device,
        threads: int,
        *,
        graph: bytes | None = None,
        fp16: bool = False,
        openvino: OpenVinoSettings | None = None,
    ) -> None:
        """`graph` is a rewritten copy of the model at `path`, to be run in its place. The CPU ignores `fp16`."""
        if graph is None and not path.is_file():
            raise ModelError(f"there is no model file {path}; check the path")
        self._device = device
        self._gpu: tuple[cuda.IoBinder, CudaSessions | TensorRtSessions] | None = None
        if device.is_nvidia:
            session = self._start_gpu(path, graph or path.read_bytes(), threads, fp16)
        else:
            # Also for OpenVINO, so that a model is checked and described alike whatever runs it.
            session = _open(path, graph, device, threads, [(CPU_PROVIDER, {})])
        self.properties: Mapping[str, str] = session.get_modelmeta().custom_metadata_map
        self.inputs = _ports(session.get_inputs())
        self.outputs = _ports(session.get_outputs())
        self._plain: OpenVinoSession | MemoryReleasingSession
        if openvino:
            del session
            self._plain = OpenVinoSession(graph or path, openvino, threads)
        elif not self._gpu:
            self._plain = MemoryReleasingSession(session)

    def batch_sizes(self, most: int) -> list[int]:
        """The sizes that have to be warmed. The last is `most`; an empty list means that any size runs at once."""
        return gpu_batch_sizes(most) if self._gpu else []

    def expect(self, shapes: ShapeRange) -> None:
        if self._gpu and isinstance(sessions := self._gpu[1], TensorRtSessions):
            sessions.expected = shapes

    def run(self, feeds: Mapping[str, Any]) -> list[Any]:
        """The image comes first. Safe to call from several threads."""
        try:
            if self._gpu:
                binder, sessions = self._gpu
                return binder.run(sessions.session_for(feeds), feeds)
            if self._device.kind == "cpu":
                return self._plain.run(feeds)
            with timer_of(self._device.id).running():
                return self._plain.run(feeds)
        except DualplaneError:
            raise
        except Exception as error:  # noqa: BLE001 - ONNX Runtime's errors share no other base.
            raise _gpu_error(self._device, str(error)) or ModelError(
                f"the model failed on an input of {list(next(iter(feeds.values())).shape)} ({one_line(error)}); "
                "check its size option and its export"
            ) from None

    def _start_gpu(self, path: Path, model: bytes, threads: int, fp16: bool) -> Any:
        """Returns a session that describes the model. The model is kept, since its file may go."""
        device = self._device
        if reason := cuda.why_unavailable(device.kind):
            raise DeviceError(f"{device.id} cannot be used, because {reason}")
        try:
            binder = cuda.IoBinder(cuda.memory_of(device.index))
        except cuda.CudaFailure as error:
            raise _gpu_error(device, str(error)) or _not_started(device, str(error)) from None
        is_halved = fp16 and device.kind == "cuda"
        graph = rewritten(functools.partial(to_float16, model), len(model)) if is_halved else model
        open_session = functools.partial(_open, path, graph, device, threads)
        first = open_session([cuda_provider(device.index)])
        if device.kind == "tensorrt":
            self._gpu = binder, TensorRtSessions(open_session, device, model, _ports(first.get_inputs()), fp16=fp16)
        else:
            self._gpu = binder, CudaSessions(open_session, device, first)
        return first


def _open(path: Path, graph: bytes | None, device: Device, threads: int, providers: Sequence[Provider]) -> Any:
    # Errors still arrive as exceptions. The log would only repeat them, in colour, on stderr.
    onnxruntime.set_default_logger_severity(_FATAL_ONLY)
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    # A spinning thread takes its core from the next frame's decoding.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.inter_op.allow_spinning", "0")
    # A pattern is allocated in a shape's second run, on top of what the first took and the warm-up measured.
    options.enable_mem_pattern = device.kind == "cpu"
    if not graph and os.fsencode(path) != str(path).encode(errors="replace"):  # It takes a path only in UTF-8.
        graph = path.read_bytes()
    try:
        session = onnxruntime.InferenceSession(graph or str(path), options, providers, enable_fallback=False)
    except Exception as error:  # noqa: BLE001 - ONNX Runtime's errors share no other base.
        raise _load_error(path, device, error) from None
    for name, _ in providers:
        if name not in session.get_providers():
            raise _not_started(device, f"ONNX Runtime left out its {name}")
    return session


def _load_error(path: Path, device: Device, error: Exception) -> DeviceError | ModelError:
    message = str(error).replace(str(path), "")
    if "protobuf" in message.lower() or "does not have a graph" in message:
        return ModelError(f"{path.name} is not an ONNX model, or is cut off; download or export it again")
    if "Please install TensorRT" in message:
        return _not_started(device, "ONNX Runtime cannot load its TensorRT provider")
    if gpu_error := _gpu_error(device, message):
        return gpu_error
    fix = "use the device cuda" if "TensorRT" in message else "export it again"
    return ModelError(f"ONNX Runtime cannot load {path.name} ({one_line(error)}); {fix}")


def _gpu_error(device: Device, message: str) -> DeviceError | DeviceFull | None:
    if not device.is_nvidia:
        return None
    # cuDNN and TensorRT only say that they failed. The GPU itself remembers a fault.
    try:
        free_bytes = cuda.memory_of(device.index).free_bytes()
    except cuda.CudaFailure as state:
        message, free_bytes = f"{state}; {message}", None
    match diagnose(message, free_bytes):
        case "fault":
            cause = one_line(cuda_message(message))
            return DeviceError(f"{device.id} has failed ({cause}); check nvidia-smi and dmesg, and restart the worker")
        case "full":
            return DeviceFull(f"{device.id} is out of memory; run fewer or smaller models on it, or turn fp16 on")
    return None


def _not_started(device: Device, cause: str) -> DeviceError:
    return DeviceError(f"{device.id} did not start ({cause}); check NVIDIA's driver and libraries, or use the cpu")


def _ports(arguments: Sequence[Any]) -> list[Port]:
    ports = []
    for argument in arguments:
        shape = tuple(n if isinstance(n, int) and n > 0 else None for n in argument.shape or ())
        kind = argument.type.removeprefix("tensor(").removesuffix(")")
        ports.append(Port(argument.name, _NUMPY_NAMES.get(kind, kind), shape))
    return ports


def _filled_up(batch: Any, size: int) -> Any:
    filled = np.empty_like(batch, shape=(size, *batch.shape[1:]))  # Keeps a view's order in memory.
    filled[: len(batch)], filled[len(batch) :] = batch, batch[-1]
    return filled


def _with_rows(output: object, rows: int) -> Floats:
    if not isinstance(output, np.ndarray) or output.dtype.kind not in "fiub":
        raise ModelError("the model's outputs are not all tensors of numbers; export it without post-processing")
    values = output.astype(np.float32, copy=False)
    if values.shape[:1] == (rows,):
        return values
    if rows == 1:
        return values[np.newaxis]  # The export has squeezed the batch dimension away.
    raise ModelError("the model's outputs do not have a row for each image; export it with a fixed batch of 1")
