"""Stands in for NVIDIA's bindings, so that the real GPU code can run on the CPU provider and the host's memory."""

# ruff: noqa: N802, N803, N815 - The names are NVIDIA's.

import ctypes
import enum
import threading

from dualplane.inference.gpu import cuda


class Status(enum.IntEnum):
    cudaSuccess = 0
    cudaErrorMemoryAllocation = 2
    cudaErrorInsufficientDriver = 35
    cudaErrorECCUncorrectable = 214


ERROR_TEXTS = {
    Status.cudaErrorMemoryAllocation: b"out of memory",
    Status.cudaErrorInsufficientDriver: b"CUDA driver version is insufficient for CUDA runtime version",
    Status.cudaErrorECCUncorrectable: b"uncorrectable ECC error encountered",
}


class FakeCuda:
    """As `cuda.bindings.runtime`: each call returns a status and then its results, which are None after an error."""

    cudaDeviceScheduleBlockingSync, cudaStreamNonBlocking = 4, 1
    cudaMemcpyKind = enum.IntEnum("cudaMemcpyKind", ["cudaMemcpyHostToDevice", "cudaMemcpyDeviceToHost"])

    def __init__(self):
        self.blocks = {}
        self.room = 1 << 30
        self.status = Status.cudaSuccess
        """Set it to an error, and every call fails with that."""
        self.errors_cleared = 0
        self._copying = threading.Lock()
        self._streams = {}
        """The copies that are queued on each. They happen only when it is synchronised."""

    def install(self, monkeypatch):
        monkeypatch.setattr(cuda, "_bindings", lambda: self)
        monkeypatch.setattr(cuda, "_load_libraries", lambda: self)
        return self

    def memory(self):
        memory = cuda.GpuMemory(0)
        memory.kind = "cpu"
        return memory

    def cudaGetDeviceCount(self):
        return self._result(1)

    def cudaSetDevice(self, device):
        return self._result()

    def cudaSetDeviceFlags(self, flags):
        return self._result()

    def cudaStreamCreateWithFlags(self, flags):
        self._streams[stream := object()] = []
        return self._result(stream)

    def cudaMalloc(self, size):
        if self.status or size > self._free_bytes():
            return self.status or Status.cudaErrorMemoryAllocation, None
        block = ctypes.create_string_buffer(size)
        self.blocks[ctypes.addressof(block)] = block
        return self._result(ctypes.addressof(block))

    def cudaFree(self, devPtr):
        del self.blocks[devPtr]
        return self._result()

    def cudaMemcpyAsync(self, dst, src, count, kind, stream):
        if kind is self.cudaMemcpyKind.cudaMemcpyHostToDevice:
            assert count <= len(self.blocks[dst])
        else:
            assert dst not in self.blocks
        if not self.status:
            self._streams[stream].append((dst, src, count))
        return self._result()

    def cudaStreamSynchronize(self, stream):
        with self._copying:
            while self._streams[stream]:
                ctypes.memmove(*self._streams[stream].pop(0))
        return self._result()

    def cudaMemGetInfo(self):
        return self._result(self._free_bytes(), self.room)

    def cudaGetErrorString(self, error):
        return Status.cudaSuccess, ERROR_TEXTS[error]

    def cudaGetLastError(self):
        """This one is called in ONNX Runtime's library, which returns a bare status."""
        self.errors_cleared += 1
        return int(self.status)

    def _free_bytes(self):
        return self.room - sum(map(len, list(self.blocks.values())))

    def _result(self, *values):
        return self.status, *(None if self.status else value for value in values)
