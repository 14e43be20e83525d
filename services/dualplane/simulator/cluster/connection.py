"""TCP connections to the in-memory broker, for the real lanes to use. Their two ends notice a break separately."""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from dualplane.runtime.data.rabbit.connection import Connection, ConnectOptions, Purpose
from dualplane.runtime.data.rabbit.errors import CALL_TIMEOUT_S
from dualplane.runtime.memory.data import MemoryBroker, MemoryDataPlane
from dualplane.runtime.service.timing import now_s
from dualplane.schemas.control.heartbeat import Nic
from dualplane.schemas.errors import DualplaneError, Unavailable
from dualplane.simulator.cluster.network import NO_PROCESS, Flow, NetworkLink

T = TypeVar("T")
Request = Callable[[], Coroutine[Any, Any, T]]
"""Runs at the broker, and never waits."""

HEARTBEAT_TIMEOUT_S = 4.5
"""After so long a silence the broker closes a connection. Its client waits twice as long, or its silence limit."""
HEADER_BYTES = 100
"""What AMQP adds to a message, and the size of a call that has none."""

_CONNECT_TIMEOUT_S = 5.0
_CONNECT_ROUND_TRIPS = 4
_LOST = "the connection to the broker was lost"


class SimulatedBroker:
    """An in-memory broker on a host of its own."""

    def __init__(self, queues: MemoryBroker, links: Sequence[NetworkLink] = ()) -> None:
        self.queues = queues
        self.links = list(links) or [NetworkLink()]
        """A host's lanes lead to these in turn."""
        self.sockets: dict[Socket, None] = {}
        self._stops = 0

    @property
    def is_up(self) -> bool:
        return not self._stops

    def stop(self) -> None:
        """It resets its connections, refuses new ones, and keeps only what is persistent. Calls nest."""
        self._stops += 1
        for socket in list(self.sockets):
            socket.drop()
        self.queues.restart()

    def start(self) -> None:
        self._stops -= 1


@dataclass
class Endpoint:
    """A process's end of all its connections."""

    latency_s: Callable[[], float]
    """Of one message, one way."""
    context: contextvars.Context = field(default_factory=contextvars.Context)
    """The process's own, so that what arrives waits while it is frozen."""
    sockets: "dict[Socket, None]" = field(default_factory=dict)
    cuts: int = 0
    freezes: int = 0

    def cut(self) -> None:
        """From every broker, silently. Calls nest."""
        self._count(cuts=1)

    def reconnect(self) -> None:
        self._count(cuts=-1)

    def stop_heartbeats(self) -> None:
        """The process is frozen. Calls nest."""
        self._count(freezes=1)

    def resume_heartbeats(self) -> None:
        self._count(freezes=-1)

    def reset(self) -> None:
        """The process has ended. Brokers that can be reached hear so at once."""
        for socket in list(self.sockets):
            socket.close()

    def _count(self, cuts: int = 0, freezes: int = 0) -> None:
        self.cuts += cuts
        self.freezes += freezes
        for socket in list(self.sockets):
            socket.follow_path()


class _AtBroker(MemoryDataPlane):
    async def round_trip(self) -> None:
        """The socket has taken that time."""


class Socket:
    """One TCP connection. It also stands in for each of its channels."""

    def __init__(self, owner: "SimulatedConnection") -> None:
        self.at_broker = _AtBroker(owner.broker.queues)
        self.is_closed = False
        """As far as the client knows."""
        self.on_close: dict[Callable[[], None], None] = {}
        self._owner = owner
        self._is_dropped = False
        """By the broker."""
        self._loop = asyncio.get_running_loop()
        near, far = owner.path
        self.up = Flow([near.outward, far.inward], owner.endpoint.latency_s, NO_PROCESS)
        self.down = Flow([far.outward, near.inward], owner.endpoint.latency_s, owner.endpoint.context)
        self._deadlines_s: dict[asyncio.Future[Any], float] = {}
        """Of the calls that await a reply, oldest first."""
        self._deadline_timer: asyncio.TimerHandle | None = None
        self._broker_timer: asyncio.TimerHandle | None = None
        self._client_timer: asyncio.TimerHandle | None = None
        owner.broker.sockets[self] = owner.endpoint.sockets[self] = None
        near.watchers[self.follow_path] = far.watchers[self.follow_path] = None
        self.follow_path()

    def call(self, request: Request[T], size_bytes: int = 0, reply_bytes: int = 0) -> "asyncio.Future[T]":
        """Either leg can fail, so a call that raised `Unavailable` or was cancelled may have had its effect."""
        if self.is_closed:
            raise Unavailable(_LOST)
        reply: asyncio.Future[T] = self._loop.create_future()
        self._deadlines_s[reply] = self._loop.time() + CALL_TIMEOUT_S
        if not self._deadline_timer:
            self._end_overdue_calls()

        def answer() -> None:
            try:
                value, error = _finish(request()), None
            except DualplaneError as refusal:
                value, error = None, refusal
            self.push(reply_bytes, lambda: self._settle(reply, value, error))

        self._send(size_bytes, answer)
        return reply

    def ping(self) -> "asyncio.Future[None]":
        return self.call(self.at_broker.ping)

    def tell(self, request: Request[None]) -> None:
        """With no reply."""
        self._send(0, lambda: _finish(request()))

    def push(self, size_bytes: int, on_arrival: Callable[[], None]) -> None:
        """From the broker."""
        if not (self._is_dropped or self.is_closed):
            self.down.send(size_bytes + HEADER_BYTES, on_arrival)

    def drop(self) -> None:
        """The broker's end is gone, with its leases. Its reset follows what it has sent."""
        self.push(0, self.close)
        self._is_dropped = True
        self.up.end()
        for lease in list(self.at_broker.leases):
            lease.end()
        self._owner.broker.sockets.pop(self, None)
        self.follow_path()

    def close(self) -> None:
        """The client's end is gone."""
        if self.is_closed:
            return
        self.is_closed = True
        self.down.end()
        for reply in list(self._deadlines_s):
            self._settle(reply, None, Unavailable(_LOST))
        for callback in list(self.on_close):
            callback()
        self.follow_path()

    def follow_path(self) -> None:
        """Acts on a change at either end, or between them."""
        owner, endpoint = self._owner, self._owner.endpoint
        is_cut = bool(endpoint.cuts) or any(link.is_cut for link in owner.path)
        if self.is_closed and not (is_cut or self._is_dropped):
            self.drop()
            return
        self.up.hold(is_cut)
        self.down.hold(is_cut)
        is_silent = (is_cut or bool(endpoint.freezes)) and not self._is_dropped
        self._broker_timer = self._time(self._broker_timer, is_silent, HEARTBEAT_TIMEOUT_S, self.drop, NO_PROCESS)
        limit_s = owner.options.silence_limit_s or 2 * HEARTBEAT_TIMEOUT_S
        is_unanswered = is_cut and not self.is_closed
        self._client_timer = self._time(self._client_timer, is_unanswered, limit_s, self.close, endpoint.context)
        if self.is_closed and self._is_dropped:
            endpoint.sockets.pop(self, None)
            for link in owner.path:
                link.watchers.pop(self.follow_path, None)

    def _time(
        self,
        timer: asyncio.TimerHandle | None,
        runs: bool,
        limit_s: float,
        give_up: Callable[[], None],
        context: contextvars.Context,
    ) -> asyncio.TimerHandle | None:
        if runs:
            return timer or self._loop.call_later(limit_s, give_up, context=context)
        if timer:
            timer.cancel()
        return None

    def _send(self, size_bytes: int, on_arrival: Callable[[], None]) -> None:
        if not (self._is_dropped or self.is_closed):
            self.up.send(size_bytes + HEADER_BYTES, on_arrival)

    def _settle(self, reply: "asyncio.Future[Any]", value: object, error: Exception | None) -> None:
        self._deadlines_s.pop(reply, None)
        if reply.done():
            return
        if error:
            reply.set_exception(error)
        else:
            reply.set_result(value)

    def _end_overdue_calls(self) -> None:
        """One timer serves them all, which is much quicker than one for each."""
        self._deadline_timer = None
        for reply, deadline_s in list(self._deadlines_s.items()):
            if deadline_s > self._loop.time():
                context = self._owner.endpoint.context
                self._deadline_timer = self._loop.call_at(deadline_s, self._end_overdue_calls, context=context)
                return
            self._settle(reply, None, Unavailable("the broker did not answer in time"))


def _finish(work: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that never waits, without the cost of a task."""
    try:
        work.send(None)
    except StopIteration as done:
        value: T = done.value
        return value
    raise RuntimeError("the in-memory broker waited")


class SimulatedConnection(Connection):
    """Stands in for the one class through which a real lane touches the network. It connects when it is needed."""

    def __init__(
        self,
        endpoint: Endpoint,
        broker: SimulatedBroker,
        path: tuple[NetworkLink, NetworkLink],
        interface: str,
        options: ConnectOptions,
        on_break: Callable[[], None],
    ) -> None:
        self.endpoint = endpoint
        self.broker = broker
        self.path = path
        """The host's link, and the broker's."""
        self.options = options
        self._interface = interface
        self._on_break = on_break
        self._open: Socket | None = None
        self._connecting = asyncio.Lock()
        self._failure: OSError | None = None
        self._failed_s = 0.0

    async def channel(self, *, confirms: bool) -> Any:
        socket = await self._connected()
        await socket.ping()
        return socket

    async def round_trip_s(self) -> float:
        socket, started_s = await self._connected(), now_s()
        await socket.ping()
        return now_s() - started_s

    async def echo(self, size_bytes: int) -> None:
        socket = await self._connected()
        await socket.call(socket.at_broker.ping, size_bytes, reply_bytes=size_bytes)

    def nic(self) -> Nic:
        link = self.path[0]
        return Nic(name=self._interface, mbps=link.stated_mbps or None, is_loopback=link.mbps is None)

    def bytes_carried(self, purpose: Purpose) -> int:
        return round((self._open.down if purpose == "consume" else self._open.up).carried_bytes) if self._open else 0

    async def close(self) -> None:
        if self._open:
            self._open.close()

    async def _connected(self) -> Socket:
        if self._open and not self._open.is_closed:
            return self._open
        asked_s = now_s()
        async with self._connecting:
            if self._open is None or self._open.is_closed:
                if self._failure and self._failed_s > asked_s:
                    raise self._failure
                try:
                    self._open = await self._dial()
                except OSError as error:
                    self._failure, self._failed_s = error, now_s()
                    raise
            return self._open

    async def _dial(self) -> Socket:
        socket = Socket(self)
        if not self.broker.is_up:
            socket.drop()
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                for _ in range(_CONNECT_ROUND_TRIPS):
                    await socket.ping()
        except BaseException as error:
            socket.close()
            if isinstance(error, Unavailable):
                raise ConnectionRefusedError("the connection was refused") from None
            raise
        socket.on_close[self._on_break] = None
        return socket
