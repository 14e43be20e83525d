"""Stands in for a GPU's memory, so that the real binding code can run on the CPU provider."""

import ctypes

from dualplane.inference.gpu.cuda import CudaFailure


class HostMemory:
    kind, index = "cpu", 0

    def __init__(self):
        self.blocks = {}
        self.room = 1 << 30
        self.fault = None

    def allocate(self, size):
        if size > self.free_bytes():
            raise CudaFailure("CUDA failure 2: out of memory")
        block = ctypes.create_string_buffer(size)
        self.blocks[ctypes.addressof(block)] = block
        return ctypes.addressof(block)

    def free(self, address):
        del self.blocks[address]

    def upload(self, to, source, size):
        assert size <= len(self.blocks[to])
        ctypes.memmove(to, source, size)

    def download(self, to, source, size):
        ctypes.memmove(to, source, size)

    def free_bytes(self):
        if self.fault:
            raise CudaFailure(self.fault)
        return self.room - sum(map(len, list(self.blocks.values())))
