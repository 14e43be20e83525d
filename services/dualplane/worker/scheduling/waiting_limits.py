"""Bounds the bytes of each tenant's live frames that wait in a worker, and so on the broker too. Pure."""

import heapq
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping

from dualplane.worker.streams.active_stream import ActiveStream, PendingFrame

_LOOKS = 4
"""While a limit's worth of frames arrives. A look at each frame would cost too much with hundreds of streams."""


class WaitingLimits:
    """The broker's prefetch counts frames, whatever their size."""

    def __init__(self) -> None:
        self.max_bytes: Mapping[str, int] = {}
        self._arrived_bytes = Counter[str]()

    def shed(self, grown: ActiveStream, streams: Iterable[ActiveStream]) -> Iterator[PendingFrame]:
        """Takes out the oldest frames of the tenant's streams that have most waiting, after `grown` has got one."""
        tenant = grown.tenant
        if tenant not in self.max_bytes or grown.spec.delivery != "live" or not grown.waiting:
            return
        self._arrived_bytes[tenant] += len(grown.waiting[-1].message.image)
        if self._arrived_bytes[tenant] * _LOOKS < self.max_bytes[tenant]:
            return
        del self._arrived_bytes[tenant]
        own = [stream for stream in streams if stream.tenant == tenant and stream.spec.delivery == "live"]
        # One that holds a decoding process is being worked on, and gives the process back only at the end of a turn.
        waiting = [deque(frame for frame in stream.waiting if not frame.holds_process) for stream in own]
        fullest = [
            (-sum(len(frame.message.image) for frame in frames), number) for number, frames in enumerate(waiting)
        ]
        excess_bytes = -sum(size for size, _ in fullest) - self.max_bytes[tenant]
        heapq.heapify(fullest)
        while excess_bytes > 0:
            size, number = fullest[0]
            own[number].waiting.remove(frame := waiting[number].popleft())
            heapq.heapreplace(fullest, (size + len(frame.message.image), number))
            excess_bytes -= len(frame.message.image)
            yield frame
