"""The processes that decode a worker's slow images. Their number bounds the memory that decoding takes.

A frame keeps its process until it is answered. Short of huge images, a tenant's streams can always have one, whatever
its jobs and other tenants hold. No tenant gets a process that has read another's images.
"""

import asyncio
from collections import defaultdict

from dualplane.inference.decoding_process import DecodeReply, DecodeRequest, DecodingProcess
from dualplane.media.errors import SlowImage
from dualplane.policy.batching.splitting import QUANTUM_S
from dualplane.runtime.service.timing import now_s
from dualplane.worker.streams.active_stream import ActiveStream, PendingFrame

_MOST_HUGE = 2
"""At once, and only one of them for each tenant."""
_IDLE_S = 60.0
_THUMBNAIL_TURN_S = 1.0


class DecodingPool:
    """Lends processes to frames, and runs each for one turn at a time."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._held: dict[PendingFrame, DecodingProcess] = {}
        self._idle = defaultdict[str, dict[DecodingProcess, float]](dict)
        """By tenant, each with the time since when."""
        self._huge_thumbnail = asyncio.Lock()

    def has_room(self, frame: PendingFrame) -> bool:
        if frame in self._held:
            return True
        alike = [other for other in self._held if other.is_huge == frame.is_huge]
        if frame.is_huge:
            return len(alike) < _MOST_HUGE and all(other.stream.tenant != frame.stream.tenant for other in alike)
        own = [self._held[other] for other in alike if other.stream.payer == frame.stream.payer]
        # While one starts, frames pile up that it will soon work off alone.
        return not own or (len(alike) < self._slots and all(process.is_ready for process in own))

    def reserve(self, frame: PendingFrame) -> None:
        if frame not in self._held:
            self._held[frame] = self._borrow(frame.stream.tenant)
            frame.holds_process = True

    async def take_turn(self, frame: PendingFrame, request: DecodeRequest) -> DecodeReply | None:
        """None if it needs another turn."""
        process = self._held.get(frame)  # Its stream may have left meanwhile.
        return await process.work(request, QUANTUM_S) if process else None

    def release(self, frame: PendingFrame) -> None:
        frame.holds_process = False
        if process := self._held.pop(frame, None):
            self._give_back(frame.stream.tenant, process)

    def release_all(self, stream: ActiveStream) -> None:
        for frame in [frame for frame in self._held if frame.stream is stream]:
            self.release(frame)

    async def thumbnail(self, tenant: str, image: bytes, side_px: int) -> bytes:
        """For an event's picture. It takes a process beside those of frames, so a tenant asks for one at a time."""
        request = DecodeRequest(image, None, preview_px=side_px)
        try:
            return await self._thumbnail(tenant, request)
        except SlowImage:
            async with self._huge_thumbnail:
                return await self._thumbnail(tenant, request._replace(may_be_huge=True))

    async def run(self) -> None:
        """Ends the processes that are not needed any more, and all of them when it is cancelled."""
        try:
            while True:
                await asyncio.sleep(_IDLE_S / 4)
                self._close_idle(now_s() - _IDLE_S)
        finally:
            for frame in list(self._held):
                self.release(frame)
            self._close_idle(now_s())

    async def _thumbnail(self, tenant: str, request: DecodeRequest) -> bytes:
        process = self._borrow(tenant)
        try:
            while (reply := await process.work(request, _THUMBNAIL_TURN_S)) is None:
                pass
        finally:
            self._give_back(tenant, process)
        if reply.error:
            raise reply.error
        assert reply.preview is not None
        return reply.preview

    def _borrow(self, tenant: str) -> DecodingProcess:
        idle = self._idle[tenant]
        process = idle.popitem()[0] if idle else None
        return process if process and process.is_alive else DecodingProcess()

    def _give_back(self, tenant: str, process: DecodingProcess) -> None:
        idle = self._idle[tenant]
        if process.is_busy or (idle and sum(map(len, self._idle.values())) >= self._slots):
            process.close()
        else:
            process.forget()
            idle[process] = now_s()

    def _close_idle(self, since_s: float) -> None:
        for idle in self._idle.values():
            for process in [process for process, idle_s in idle.items() if idle_s <= since_s]:
                process.close()
                del idle[process]
