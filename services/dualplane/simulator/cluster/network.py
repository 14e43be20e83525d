"""Network links on which bytes take time. There are no packets: this is what TCP makes of a link once it has settled.

What fits into a link's buffer passes in the order in which it came. What does not waits with its sender, and the
connections that wait get equal shares of the room that comes free. So a full link delays every message by its buffer,
and a message also waits for all that its own connection sent before it.
"""

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from dualplane.policy.placement.lanes import BYTES_PER_MEGABIT

NO_PROCESS = contextvars.Context()
"""For what goes on while processes are frozen."""

_PACKET_PAYLOAD_BYTES = 1448
_PAYLOAD_SHARE = _PACKET_PAYLOAD_BYTES / 1514
"""The rest is the headers of TCP, IP and Ethernet."""
_USUAL_FILL = 0.75
"""Of a full link's buffer. TCP fills it, loses a packet, and falls back to about half."""
_ROUNDING_BYTES = 0.01


@dataclass(slots=True)
class _Unsent:
    size_bytes: float
    on_passed: Callable[[], None]


@dataclass(slots=True, eq=False)
class Share:
    """One connection's part of a `Bottleneck`."""

    passed_bytes: float = 0.0
    unsent: deque[_Unsent] = field(default_factory=deque)


class Bottleneck:
    """One direction of a link. A position is the number of bytes that have gone into its buffer up to there."""

    def __init__(self, bytes_per_s: float, buffer_bytes: float) -> None:
        self._bytes_per_s = bytes_per_s
        self._buffer_bytes = buffer_bytes
        self._head = self._tail = 0.0
        """The positions between which the buffer's contents lie."""
        self._pieces: deque[tuple[float, float, Share]] = deque()
        """Whose they are: from where, and to where."""
        self._ends: deque[tuple[float, Callable[[], None]]] = deque()
        """The messages whose last byte is in the buffer."""
        self._waiting: dict[Share, None] = {}
        self._updated_s = 0.0
        self._timer: asyncio.TimerHandle | None = None

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """A link may be made before its loop runs."""
        return asyncio.get_running_loop()

    def set_rate(self, bytes_per_s: float) -> None:
        self._catch_up()
        self._bytes_per_s = bytes_per_s
        self._schedule()

    def send(self, share: Share, size_bytes: int, on_passed: Callable[[], None]) -> None:
        if size_bytes <= _PACKET_PAYLOAD_BYTES and self._bytes_per_s and not (self._ends or self._waiting):
            share.passed_bytes += size_bytes  # One packet on an idle link is not worth a timer.
            on_passed()
            return
        self._catch_up()
        share.unsent.append(_Unsent(size_bytes, on_passed))
        self._waiting[share] = None
        is_scheduled = bool(self._ends and self._timer)
        self._fill()
        if not is_scheduled:
            self._schedule()

    def abandon(self, share: Share) -> None:
        """Its connection has ended. What is in the buffer still takes its time."""
        self._catch_up()
        share.unsent.clear()
        self._waiting.pop(share, None)
        self._schedule()

    def passed_bytes(self, share: Share) -> float:
        self._catch_up()
        start, _, owner = self._pieces[0] if self._pieces else (0.0, 0.0, None)
        return share.passed_bytes + (self._head - start if owner is share else 0.0)

    def _catch_up(self) -> None:
        now_s = self._loop.time() if self._pieces else self._updated_s
        self._head += (now_s - self._updated_s) * self._bytes_per_s
        self._updated_s = now_s
        self._fill()
        self._head = min(self._head, self._tail)
        while self._pieces and self._pieces[0][1] <= self._head + _ROUNDING_BYTES:
            start, end, share = self._pieces.popleft()
            share.passed_bytes += end - start

    def _fill(self) -> None:
        while self._waiting and (room := self._head + self._buffer_bytes - self._tail) > 0:
            least = min(share.unsent[0].size_bytes for share in self._waiting)
            each = min(least, room / len(self._waiting))
            for share in list(self._waiting):
                self._admit(share, each)
            if each < least:
                break

    def _admit(self, share: Share, size_bytes: float) -> None:
        if not self._pieces:
            self._updated_s = self._loop.time()
        self._pieces.append((self._tail, self._tail + size_bytes, share))
        self._tail += size_bytes
        share.unsent[0].size_bytes -= size_bytes
        if share.unsent[0].size_bytes <= _ROUNDING_BYTES:
            self._ends.append((self._tail, share.unsent.popleft().on_passed))
            if not share.unsent:
                del self._waiting[share]

    def _schedule(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if not self._bytes_per_s or not (self._ends or self._waiting):
            return
        if self._ends:
            due_bytes = self._ends[0][0] - self._head
        else:
            due_bytes = min(share.unsent[0].size_bytes for share in self._waiting) * len(self._waiting)
        self._timer = self._loop.call_later(due_bytes / self._bytes_per_s, self._release, context=NO_PROCESS)

    def _release(self) -> None:
        self._catch_up()
        while self._ends and self._ends[0][0] <= self._head + _ROUNDING_BYTES:
            self._ends.popleft()[1]()
        self._schedule()


class NetworkLink:
    """A host's link to a switch. Each of a host's links is a lane to each broker."""

    def __init__(
        self,
        mbps: float | None = None,
        *,
        stated_mbps: float | None = None,
        set_mbps: float | None = None,
        buffer_bytes: int = 512_000,
        connections: int = 1,
    ) -> None:
        """Without `mbps`, bytes take no time on it, as on a loopback interface."""
        self.mbps = mbps
        """What it really carries, each way."""
        self.stated_mbps = mbps if stated_mbps is None else stated_mbps
        """What its interface claims: by default the speed that it begins with. With 0 it claims none."""
        self.set_mbps = set_mbps
        """The lane's option `mbps`."""
        self.connections = connections
        """The lane's option of that name."""
        self.watchers: dict[Callable[[], None], None] = {}
        """Each is called when the link is cut or mended."""
        room_bytes = buffer_bytes * _USUAL_FILL * _PAYLOAD_SHARE
        self.inward, self.outward = (Bottleneck(_payload_rate(mbps), room_bytes) if mbps else None for _ in range(2))
        self._cuts = 0

    @property
    def is_cut(self) -> bool:
        return bool(self._cuts)

    def shape(self, mbps: float) -> None:
        """Changes what it carries, and not what it claims."""
        if not self.mbps or mbps <= 0:
            raise ValueError("only a link that has a speed can get another, above 0; to stop it, cut it")
        self.mbps = mbps
        self._set_rates()

    def cut(self) -> None:
        """Silently: nobody gets a reset. Calls nest."""
        self._count_cuts(1)

    def mend(self) -> None:
        self._count_cuts(-1)

    def _count_cuts(self, more: int) -> None:
        self._cuts += more
        self._set_rates()
        for watcher in list(self.watchers):
            watcher()

    def _set_rates(self) -> None:
        for bottleneck in filter(None, (self.inward, self.outward)):
            bottleneck.set_rate(_payload_rate(self.mbps) if self.mbps and not self._cuts else 0.0)


def _payload_rate(mbps: float) -> float:
    return mbps * BYTES_PER_MEGABIT * _PAYLOAD_SHARE


class Flow:
    """One direction of a TCP connection. Its messages arrive in order, and none does while it is held."""

    def __init__(
        self, path: list[Bottleneck | None], latency_s: Callable[[], float], context: contextvars.Context
    ) -> None:
        """What arrives is called in the `context`."""
        self._shares = [(bottleneck, Share()) for bottleneck in path if bottleneck]
        self._latency_s = latency_s
        self._context = context
        self._loop = asyncio.get_running_loop()
        self._on_the_way: deque[Callable[[], None]] = deque()
        self._arrived = 0
        self._sent_bytes = 0
        self._is_held = False

    @property
    def carried_bytes(self) -> float:
        return min((bottleneck.passed_bytes(share) for bottleneck, share in self._shares), default=self._sent_bytes)

    def send(self, size_bytes: int, on_arrival: Callable[[], None]) -> None:
        """It is on all links of its path at once, as a stream of packets is, so the slowest decides."""
        self._on_the_way.append(on_arrival)
        self._sent_bytes += size_bytes
        if not self._shares:
            self._travel()
            return
        links_left = len(self._shares)

        def on_passed() -> None:
            nonlocal links_left
            if not (links_left := links_left - 1):
                self._travel()

        for bottleneck, share in self._shares:
            bottleneck.send(share, size_bytes, on_passed)

    def hold(self, is_held: bool) -> None:
        self._is_held = is_held
        if self._arrived and not is_held:
            self._loop.call_soon(self._hand_over, context=self._context)

    def end(self) -> None:
        """What is on its way never arrives."""
        self._on_the_way.clear()
        for bottleneck, share in self._shares:
            bottleneck.abandon(share)

    def _travel(self) -> None:
        self._loop.call_later(self._latency_s(), self._arrive, context=self._context)

    def _arrive(self) -> None:
        self._arrived += 1
        self._hand_over()

    def _hand_over(self) -> None:
        while self._arrived and self._on_the_way and not self._is_held:
            self._arrived -= 1
            self._on_the_way.popleft()()
