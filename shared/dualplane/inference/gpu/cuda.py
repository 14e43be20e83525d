"""The thin shell around NVIDIA's libraries: loads them, and moves bytes to and from a GPU.

ONNX Runtime's own calls for binding inputs hold the GIL while they copy, which would stall every other slot and the
event loop. A call through ctypes releases it.
"""

import contextlib
import ctypes
import functools
import importlib
import io
from ctypes import byref, c_size_t, c_void_p

import onnxruntime

from dualplane.inference.gpu.providers import CUDA_PROVIDER, TENSORRT_PROVIDER

_INSTALL_GPU = "uninstall onnxruntime and onnxruntime-gpu, then install dualplane[gpu]"
_BLOCKING_SYNC = 4  # cudaDeviceScheduleBlockingSync
_NON_BLOCKING = 1  # cudaStreamNonBlocking
_TO_GPU, _TO_HOST = 1, 2  # cudaMemcpyKind


class CudaFailure(Exception):
    """Worded like ONNX Runtime's, so that both are diagnosed alike."""


def why_unavailable(kind: str) -> str | None:
    """What keeps `cuda` or `tensorrt` from starting on this machine, and the fix."""
    built = onnxruntime.get_available_providers()
    if CUDA_PROVIDER not in built:
        return f"this ONNX Runtime has no CUDA support; {_INSTALL_GPU}"
    try:
        _call("cudaGetDeviceCount", byref(ctypes.c_int()))
    except OSError as error:
        return f"a CUDA library is missing ({error}); {_INSTALL_GPU}"
    except CudaFailure as error:
        return f"CUDA does not start ({error}); install an NVIDIA driver for CUDA {_major()}"
    if kind == "tensorrt" and TENSORRT_PROVIDER not in built:
        return "this ONNX Runtime has no TensorRT support; use the device cuda"
    if kind == "tensorrt":
        try:
            tensorrt_version()
        except OSError as error:
            return f"TensorRT 10 is missing ({error}); install 'tensorrt-cu{_major()}-libs<11', or use the device cuda"
    return None


@functools.cache
def load_libraries() -> None:
    """From NVIDIA's wheels, where the system's loader would not look."""
    with contextlib.redirect_stdout(io.StringIO()):  # It prints what is missing. `obstacle` says that better.
        onnxruntime.preload_dlls()


@functools.cache
def tensorrt_version() -> int:
    with contextlib.suppress(ImportError):
        importlib.import_module("tensorrt_libs")  # NVIDIA's wheel loads its libraries when it is imported.
    library = ctypes.CDLL("libnvinfer.so.10")
    ctypes.CDLL("libnvonnxparser.so.10")
    return int(library.getInferLibVersion())


class GpuMemory:
    """One GPU's memory, for any number of threads. Copies have streams of their own, so they wait for no kernel."""

    kind = "cuda"

    def __init__(self, index: int) -> None:
        self.index = index
        self._up, self._down = c_void_p(), c_void_p()
        self._call("cudaSetDeviceFlags", _BLOCKING_SYNC)  # Or a slot that waits for the GPU spins on a core.
        for stream in (self._up, self._down):
            self._call("cudaStreamCreateWithFlags", byref(stream), _NON_BLOCKING)

    def allocate(self, size: int) -> int:
        address = c_void_p()
        self._call("cudaMalloc", byref(address), c_size_t(size))
        return address.value or 0

    def free(self, address: int) -> None:
        with contextlib.suppress(CudaFailure):  # After a fault, every call fails.
            self._call("cudaFree", c_void_p(address))

    def upload(self, to: int, source: int, size: int) -> None:
        self._copy(to, source, size, _TO_GPU, self._up)

    def download(self, to: int, source: int, size: int) -> None:
        self._copy(to, source, size, _TO_HOST, self._down)

    def free_bytes(self) -> int:
        """Raises if the GPU has had a fault, whichever call caused it."""
        _runtime().cudaGetLastError()  # Clears any lesser error, which this thread's next kernel would report.
        self._call("cudaStreamSynchronize", self._up)
        free = c_size_t()
        self._call("cudaMemGetInfo", byref(free), byref(c_size_t()))
        return free.value

    def _copy(self, to: int, source: int, size: int, direction: int, stream: c_void_p) -> None:
        self._call("cudaMemcpyAsync", c_void_p(to), c_void_p(source), c_size_t(size), direction, stream)
        self._call("cudaStreamSynchronize", stream)

    def _call(self, function: str, *arguments: object) -> None:
        _call("cudaSetDevice", self.index)  # Each thread has its own current device.
        _call(function, *arguments)


@functools.cache
def memory_of(index: int) -> GpuMemory:
    return GpuMemory(index)


def _call(function: str, *arguments: object) -> None:
    if code := getattr(_runtime(), function)(*arguments):
        raise CudaFailure(f"CUDA failure {code}: {_runtime().cudaGetErrorString(code).decode()}")


@functools.cache
def _runtime() -> ctypes.CDLL:
    load_libraries()
    runtime = ctypes.CDLL(f"libcudart.so.{_major()}")
    runtime.cudaGetErrorString.restype = ctypes.c_char_p
    # ONNX Runtime would carry on without these: on the CPU, or until the first convolution.
    for name in (f"libcublas.so.{_major()}", "libcurand.so.10", "libcudnn.so.9"):
        ctypes.CDLL(name)
    return runtime


def _major() -> str:
    return str(onnxruntime.cuda_version).partition(".")[0]
