"""The thin shell around NVIDIA's libraries: loads them, and moves bytes to and from a GPU.

ONNX Runtime's own calls for binding inputs hold the GIL while they copy, which would stall every other slot and the
event loop. NVIDIA's cuda-bindings release it.
"""

import contextlib
import ctypes
import functools
import importlib
import io
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnxruntime

from dualplane.inference.errors import DeviceError
from dualplane.inference.gpu.providers import CUDA_PROVIDER, TENSORRT_PROVIDER
from dualplane.inference.gpu.timing import timer_of

_INSTALL_GPU = "uninstall onnxruntime and onnxruntime-gpu, then install dualplane[gpu]"
# One computes, and one is queued behind it so that the GPU never waits for Python. Each holds a run's memory.
_TURNS = 2
_TURN_TIMEOUT_S = 600
# By their numbers in TensorProto.
_TYPES = {1: "f4", 2: "u1", 3: "i1", 4: "u2", 5: "i2", 6: "i4", 7: "i8", 9: "?", 10: "f2", 11: "f8", 12: "u4", 13: "u8"}


class CudaFailure(Exception):
    """A call to CUDA failed. Worded like ONNX Runtime's errors, so that both are diagnosed alike."""


def why_unavailable(kind: str) -> str | None:
    """What keeps `cuda` or `tensorrt` from starting on this machine, and the fix."""
    built = onnxruntime.get_available_providers()
    if CUDA_PROVIDER not in built:
        return f"this ONNX Runtime has no CUDA support; {_INSTALL_GPU}"
    try:
        _load_libraries()
        _check(*_bindings().cudaGetDeviceCount())
    except (OSError, ImportError) as error:
        return f"a CUDA library is missing ({error}); {_INSTALL_GPU}"
    except CudaFailure as error:
        return f"CUDA does not start ({error}); install an NVIDIA driver for CUDA {_major()}"
    if kind == "tensorrt" and TENSORRT_PROVIDER not in built:
        return "this ONNX Runtime has no TensorRT support; use the device cuda"
    if kind == "tensorrt":
        try:
            tensorrt_version()
        except OSError as error:
            return f"TensorRT 10 is missing ({error}); install dualplane[gpu,tensorrt], or use the device cuda"
    return None


@functools.cache
def tensorrt_version() -> int:
    """Through ctypes, since ONNX Runtime needs only TensorRT's libraries, which come without bindings."""
    with contextlib.suppress(ImportError):
        importlib.import_module("tensorrt_libs")  # NVIDIA's wheel loads its libraries when it is imported.
    library = ctypes.CDLL("libnvinfer.so.10")
    ctypes.CDLL("libnvonnxparser.so.10")
    return int(library.getInferLibVersion())


class GpuMemory:
    """One GPU's memory, for any number of threads. Copies have streams of their own, so they wait for no kernel."""

    kind = "cuda"
    """As ONNX Runtime calls it."""

    def __init__(self, index: int) -> None:
        self.index = index
        self._cuda = cuda = _bindings()
        # Or a slot that waits for the GPU spins on a core.
        self._call(cuda.cudaSetDeviceFlags, cuda.cudaDeviceScheduleBlockingSync)
        [self._up] = self._call(cuda.cudaStreamCreateWithFlags, cuda.cudaStreamNonBlocking)
        [self._down] = self._call(cuda.cudaStreamCreateWithFlags, cuda.cudaStreamNonBlocking)

    def allocate(self, size: int) -> int:
        return int(self._call(self._cuda.cudaMalloc, size)[0])

    def free(self, address: int) -> None:
        with contextlib.suppress(CudaFailure):  # After a fault, every call fails.
            self._call(self._cuda.cudaFree, address)

    def upload(self, to: int, source: int, size: int) -> None:
        """Returns once the bytes have arrived, as does `download`."""
        self._copy(to, source, size, self._cuda.cudaMemcpyKind.cudaMemcpyHostToDevice, self._up)

    def download(self, to: int, source: int, size: int) -> None:
        self._copy(to, source, size, self._cuda.cudaMemcpyKind.cudaMemcpyDeviceToHost, self._down)

    def free_bytes(self) -> int:
        """Raises if the GPU has had a fault, whichever call caused it."""
        # Clears any lesser error, which this thread's next kernel would report. ONNX Runtime's copy of the CUDA
        # runtime holds that error, and cuda-bindings have a copy of their own.
        _load_libraries().cudaGetLastError()
        self._call(self._cuda.cudaStreamSynchronize, self._up)
        free, _total = self._call(self._cuda.cudaMemGetInfo)
        return int(free)

    def _copy(self, to: int, source: int, size: int, direction: object, stream: object) -> None:
        self._call(self._cuda.cudaMemcpyAsync, to, source, size, direction, stream)
        self._call(self._cuda.cudaStreamSynchronize, stream)

    def _call(self, function: Callable[..., Any], *arguments: object) -> tuple[Any, ...]:
        _check(*self._cuda.cudaSetDevice(self.index))  # Each thread has its own current device.
        return _check(*function(*arguments))


memory_of = functools.cache(GpuMemory)
"""One for each GPU's index."""


def _check(status: int, *values: Any) -> tuple[Any, ...]:
    """Each function of the bindings returns a status, and then its results."""
    if status:
        _, text = _bindings().cudaGetErrorString(status)
        raise CudaFailure(f"CUDA failure {int(status)}: {text.decode()}")
    return values


def _bindings() -> Any:
    return importlib.import_module("cuda.bindings.runtime")  # Only the gpu extra has it.


@functools.cache
def _load_libraries() -> ctypes.CDLL:
    """Those that ONNX Runtime uses, from NVIDIA's wheels if they are there. Returns its CUDA runtime."""
    with contextlib.redirect_stdout(io.StringIO()):  # It prints what is missing. `why_unavailable` says that better.
        onnxruntime.preload_dlls()
    runtime = ctypes.CDLL(f"libcudart.so.{_major()}")
    # ONNX Runtime would carry on without these: on the CPU, or until the first convolution.
    for name in (f"libcublas.so.{_major()}", "libcurand.so.10", "libcudnn.so.9"):
        ctypes.CDLL(name)
    return runtime


def _major() -> str:
    return str(onnxruntime.cuda_version).partition(".")[0]


class _Buffer:
    def __init__(self, memory: GpuMemory, size: int) -> None:
        self.size = size
        self.address = memory.allocate(size)
        weakref.finalize(self, memory.free, self.address)


class IoBinder:
    """Runs one model's sessions from any number of threads, on buffers in the GPU that are freed with it.

    A thread copies its batch in, waits for a turn to compute, and copies the answer out after its turn.
    """

    def __init__(self, memory: GpuMemory) -> None:
        self._memory = memory
        self._turns = threading.Semaphore(_TURNS)
        # A set for each run under way. They are kept, since freeing one waits until the whole GPU is idle.
        self._idle_buffers: list[dict[str, _Buffer]] = []

    def run(self, session: Any, feeds: Mapping[str, Any]) -> list[Any]:
        try:
            buffers = self._idle_buffers.pop()
        except IndexError:
            buffers = {}
        try:
            binding = self._bind(session, feeds, buffers)
            self._compute(session, binding)
            return [self._download(output) for output in binding.get_outputs()]
        finally:
            self._idle_buffers.append(buffers)

    def _bind(self, session: Any, feeds: Mapping[str, Any], buffers: dict[str, _Buffer]) -> Any:
        memory = self._memory
        binding = session.io_binding()  # A new one: an old one would insist on the shapes of its last outputs.
        for name, feed in feeds.items():
            array = np.ascontiguousarray(feed)
            if name not in buffers or buffers[name].size < array.nbytes:
                buffers.pop(name, None)  # First, to make room.
                buffers[name] = _Buffer(memory, array.nbytes)
            memory.upload(buffers[name].address, array.ctypes.data, array.nbytes)
            binding.bind_input(name, memory.kind, memory.index, array.dtype, array.shape, buffers[name].address)
        for output in session.get_outputs():
            binding.bind_output(output.name, memory.kind, memory.index)
        return binding

    def _compute(self, session: Any, binding: Any) -> None:
        if not self._turns.acquire(timeout=_TURN_TIMEOUT_S):
            raise DeviceError(f"GPU {self._memory.index} has hung; look for Xid in dmesg, and restart the worker")
        try:
            with timer_of(f"cuda:{self._memory.index}").running():
                session.run_with_iobinding(binding)
        finally:
            self._turns.release()

    def _download(self, output: Any) -> Any:
        """None for what is no tensor of numbers."""
        if not output.is_tensor() or output.element_type() not in _TYPES:
            return None
        array = np.empty(output.shape(), _TYPES[output.element_type()])
        if array.size:
            self._memory.download(array.ctypes.data, output.data_ptr(), array.nbytes)
        return array
