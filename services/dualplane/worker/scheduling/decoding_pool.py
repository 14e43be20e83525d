"""The processes that decode a worker's slow images. Their number bounds the memory that decoding takes.

A frame keeps its process until it is answered. Short of huge images, a tenant's streams can always have one, whatever
its jobs and other tenants hold. No tenant gets a process that has read another's images.
"""

import asyncio
from collections import defaultdict

from dualplane.inference.decoding_process import DecodeReply, DecodeRequest, DecodingProcess
from dualplane.policy.batching.splitting import QUANTUM_S
from dualplane.runtime.service.timing import now_s
from dualplane.worker.streams.active_stream import PendingFrame
from dualplane.worker.streams.reorder_buffer import ReorderBuffer

_MOST_HUGE = 2
"""At once, and only one of them for each tenant."""
_IDLE_S = 60.0


class DecodingPool:
    """Lends processes to frames, and runs each for one turn at a time."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._held: dict[PendingFrame, DecodingProcess] = {}
        self._idle = defaultdict[str, dict[DecodingProcess, float]](dict)
        """By tenant, each with the time since when."""

    def has_room(self, job: PendingFrame) -> bool:
        if job in self._held:
            return True
        alike = [other for other in self._held if other.is_huge == job.is_huge]
        if job.is_huge:
            return len(alike) < _MOST_HUGE and all(other.flow.tenant != job.flow.tenant for other in alike)
        own = [self._held[other] for other in alike if other.flow.payer == job.flow.payer]
        # While one starts, frames pile up that it will soon work off alone.
        return not own or (len(alike) < self._slots and all(process.is_ready for process in own))

    def reserve(self, job: PendingFrame) -> None:
        if job not in self._held:
            idle = self._idle[job.flow.tenant]
            process = idle.popitem()[0] if idle else None
            self._held[job] = process if process and process.is_alive else DecodingProcess()
            job.is_under_way = True

    async def take_turn(self, job: PendingFrame, request: DecodeRequest) -> DecodeReply | None:
        """None if it needs another turn."""
        process = self._held.get(job)  # Its stream may have left meanwhile.
        return await process.work(request, QUANTUM_S) if process else None

    def release(self, job: PendingFrame) -> None:
        job.is_under_way = False
        if process := self._held.pop(job, None):
            idle = self._idle[job.flow.tenant]
            if process.is_busy or (idle and sum(map(len, self._idle.values())) >= self._slots):
                process.close()
            else:
                idle[process] = now_s()

    def release_all(self, flow: ReorderBuffer) -> None:
        for job in [job for job in self._held if job.flow is flow]:
            self.release(job)

    async def run(self) -> None:
        """Ends the processes that are not needed any more, and all of them when it is cancelled."""
        try:
            while True:
                await asyncio.sleep(_IDLE_S / 4)
                self._close_idle(now_s() - _IDLE_S)
        finally:
            for job in list(self._held):
                self.release(job)
            self._close_idle(now_s())

    def _close_idle(self, since_s: float) -> None:
        for idle in self._idle.values():
            for process in [process for process, idle_s in idle.items() if idle_s <= since_s]:
                process.close()
                del idle[process]
