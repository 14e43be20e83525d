"""Plays video that arrives in bursts, such as a segment at a time, at the pace of its timestamps.

What follows then samples, stamps and sends its frames as it does those of any other camera.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import av

from dualplane.media.cameras.decoder import PlayPosition, SourceItem

_MOST_STEP_S = 2.0
"""A longer step between two timestamps is a jump, and is not waited out."""
_LEARN_S = 5.0
_REMEMBER_S = 30.0
_SPARE_BURSTS, _SPARE_S = 1.5, 0.2
_CATCH_UP_S = 4.0
_OVERDUE_S = 1.0
_MOST_ITEMS = 2048
_MOST_BYTES = 32 * 2**20


class PlayoutClock:
    """Tells when each packet is due. It holds back no more than the source's bursts call for. Pure.

    Whatever else waits, such as the last seconds that a server sends to a new viewer, is played faster until gone.
    """

    def __init__(self, burst_s: float = 0.0) -> None:
        """`burst_s` is how much video is known to come at once. With infinity, nothing is played faster."""
        self.burst_s = burst_s
        self._stamp_s: float | None = None
        self._step_s = self._waiting_s = 0.0
        self._first_s = self._arrived_s = math.inf
        self._due_s = -math.inf
        self._pauses: deque[tuple[float, float]] = deque()
        """When each ended and how long it was, of those that no later one has outdone."""

    def arrive(self, stamp_s: float | None, now_s: float) -> float:
        """Returns the packet's step from the one before."""
        if stamp_s is not None:
            if self._stamp_s is not None and 0 <= stamp_s - self._stamp_s <= _MOST_STEP_S:
                self._step_s = stamp_s - self._stamp_s
            self._stamp_s = stamp_s
        pause_s = max(now_s - self._arrived_s, 0)
        while self._pauses and self._pauses[-1][1] <= pause_s:
            self._pauses.pop()
        self._pauses.append((now_s, pause_s))
        while now_s - self._pauses[0][0] > _REMEMBER_S:
            self._pauses.popleft()
        self._first_s, self._arrived_s = min(self._first_s, now_s), now_s
        self._waiting_s += self._step_s
        return self._step_s

    def due_s(self, step_s: float, arrived_s: float) -> float:
        """Call it once for each packet, in order."""
        self._waiting_s -= step_s
        excess_s = self._waiting_s - _SPARE_BURSTS * max(self.burst_s, self._pauses[0][1]) - _SPARE_S
        speed = 1 + max(excess_s, 0) / _CATCH_UP_S if self._due_s > self._first_s + _LEARN_S else 1
        self._due_s = max(self._due_s + step_s / speed, arrived_s)
        return self._due_s

    def resume_at(self, now_s: float) -> None:
        """After a delay that is not the source's. Otherwise the packets that are overdue would all come at once."""
        self._due_s = max(self._due_s, now_s)


class _Received(NamedTuple):
    item: "SourceItem | Exception"
    size: int = 0
    step_s: float | None = None
    """Only a packet has one."""
    arrived_s: float = 0.0


class Pacer:
    """Receives in a thread of its own, which ends with the process, and hands out each packet when it is due."""

    def __init__(self) -> None:
        self.is_in_use = False
        self._clock = PlayoutClock()
        self._changed = threading.Condition()
        self._waiting: deque[_Received] = deque()
        self._waiting_bytes = 0
        self._late_s = 0.0

    def is_overdue(self) -> bool:
        """Whether packets are taken later than they are due."""
        return self._late_s > _OVERDUE_S

    def play(self, items: Iterator[SourceItem], burst_s: float = 0.0) -> Iterator[SourceItem]:
        """What `items` raises is raised once all before it is played."""
        self.is_in_use, self._clock.burst_s = True, burst_s
        threading.Thread(target=self._receive, args=(items,), daemon=True).start()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)  # Each of the source's own waits has a deadline.
                item, size, step_s, arrived_s = self._waiting.popleft()
                self._waiting_bytes -= size
                self._changed.notify()
                due_s = None if step_s is None else self._clock.due_s(step_s, arrived_s)
            if isinstance(item, StopIteration):
                return
            if isinstance(item, Exception):
                raise item
            if due_s is not None:
                self._late_s = time.monotonic() - due_s
                time.sleep(max(-self._late_s, 0))
            yield item
            if isinstance(item, PlayPosition) and item.lead_in:  # Decoding it may have taken seconds.
                with self._changed:
                    self._clock.resume_at(time.monotonic())

    def _receive(self, items: Iterator[SourceItem]) -> None:
        try:
            while True:
                self.put(next(items))
        except Exception as ending:  # noqa: BLE001 - `play` raises it.
            with self._changed:
                self._clock.burst_s = math.inf  # There is nothing left to catch up with.
            self.put(ending)

    def put(self, item: "SourceItem | Exception") -> None:
        """For the receiving thread. It waits for room."""
        with self._changed:
            self._changed.wait_for(lambda: len(self._waiting) < _MOST_ITEMS and self._waiting_bytes < _MOST_BYTES)
            if isinstance(item, av.Packet):
                ticks, now_s = item.pts if item.dts is None else item.dts, time.monotonic()
                stamp_s = float(ticks * item.time_base) if ticks is not None and item.time_base else None
                self._waiting.append(_Received(item, item.size, self._clock.arrive(stamp_s, now_s), now_s))
                self._waiting_bytes += item.size
            elif item is not None or not self._waiting:
                self._waiting.append(_Received(item))
            self._changed.notify()
