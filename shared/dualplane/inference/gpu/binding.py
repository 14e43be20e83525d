"""I/O binding: a slot copies its batch in, waits for a turn to compute, and copies the answer out after its turn."""

import threading
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from dualplane.inference.errors import DeviceError
from dualplane.inference.gpu.cuda import GpuMemory

# One computes, and one is queued behind it so that the GPU never waits for Python. Each holds a run's memory.
_TURNS = 2
_TURN_TIMEOUT_S = 600
# By their numbers in TensorProto.
_TYPES = {1: "f4", 2: "u1", 3: "i1", 4: "u2", 5: "i2", 6: "i4", 7: "i8", 9: "?", 10: "f2", 11: "f8", 12: "u4", 13: "u8"}


class _Buffer:
    def __init__(self, memory: GpuMemory, size: int) -> None:
        self.size = size
        self.address = memory.allocate(size)
        weakref.finalize(self, memory.free, self.address)


class IoBinder:
    """Runs one model's sessions on buffers in a GPU's memory, from any number of threads. They are freed with it."""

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
