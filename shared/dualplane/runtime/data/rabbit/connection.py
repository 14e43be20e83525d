"""One TCP connection to RabbitMQ, made on demand and bound to its lane's interface."""

import asyncio
import contextlib
import os
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import aiormq
from aiormq.abc import AbstractChannel, AbstractConnection, ChannelFrame
from aiormq.connection import TransportFactory
from aiormq.exceptions import PublishError
from pamqp.heartbeat import Heartbeat
from yarl import URL

from dualplane.runtime.data.rabbit import layout
from dualplane.runtime.data.rabbit.errors import CLOSE_TIMEOUT_S, broker_call
from dualplane.runtime.net.addresses import host_and_port
from dualplane.runtime.net.interfaces import bytes_carried, dial, nic_of
from dualplane.runtime.service.timing import now_s, until_next_tick_s
from dualplane.schemas.control.heartbeat import Nic
from dualplane.schemas.errors import DualplaneError, Unavailable
from dualplane.schemas.limits import MIB

_CONNECT_TIMEOUT_S = 5.0
_READ_AHEAD_BYTES = MIB
"""With asyncio's 64 KiB, reading is paused and resumed for almost every frame."""
_MOST_CHANNELS = 65_535
"""On a connection, if the broker sets no limit."""
_CHANNEL_FIELD, _METHOD_FIELD = slice(1, 3), slice(7, 11)
"""In the bytes of an AMQP method frame."""
_NO_STREAM = ".speed-test"

Purpose = Literal["publish", "consume"]
"""A broker alarm stops reading from connections that publish, so acks need one of their own."""


@dataclass(frozen=True)
class ConnectOptions:
    """What all of a broker's connections have in common."""

    heartbeat_s: int
    tls: ssl.SSLContext | None
    silence_limit_s: int | None
    """After so long a silence a link counts as broken. Worth it only if the frames have another lane."""


class _WriteQueue(asyncio.Queue[ChannelFrame]):
    """The frames on their way out. Once the broker has closed a channel, it expects our `CloseOk` and then nothing.

    aiormq's own queue can break both rules, and for either the broker ends the whole connection.
    """

    def __init__(self, connection: aiormq.Connection) -> None:
        super().__init__(connection.write_queue.maxsize)
        self._connection = connection
        self._closed_channels: set[int] = set()

    def put_nowait(self, item: ChannelFrame) -> None:
        """aiormq gives up on a `CloseOk` that finds the queue full."""
        if self.full():
            self._connection.create_task(self.put(item))
        else:
            super().put_nowait(item)

    def get_nowait(self) -> ChannelFrame:
        """aiormq goes on sending for a moment after a `CloseOk`. Those calls fail, as their channel closes."""
        item = super().get_nowait()
        channel, method = int.from_bytes(item.payload[_CHANNEL_FIELD]), int.from_bytes(item.payload[_METHOD_FIELD])
        if method == aiormq.spec.Channel.Open.index:
            self._closed_channels.discard(channel)
        if channel in self._closed_channels:
            return replace(item, payload=b"")
        if method == aiormq.spec.Channel.CloseOk.index:
            self._closed_channels.add(channel)
        return item


class _AlignedConnection(aiormq.Connection):
    """Sends its heartbeats when our other timers fire. aiormq would wake the process for each connection's own."""

    async def _Connection__heartbeat(self) -> None:  # noqa: N802 - the name of aiormq's private method.
        heartbeat = ChannelFrame.marshall(frames=[Heartbeat()], channel_number=0)
        with contextlib.suppress(TimeoutError):
            while not self.is_connection_was_stuck:
                await asyncio.sleep(until_next_tick_s(max(1, self.heartbeat_timeout // 2)))
                async with asyncio.timeout((self.heartbeat_timeout + 1) * self.HEARTBEAT_GRACE_MULTIPLIER):
                    await self.write_queue.put(heartbeat)
        self._reader_task.cancel()  # Which ends the connection.


class Connection(TransportFactory):
    """One AMQP connection to a tenant's virtual host. It connects when a channel is asked for."""

    def __init__(
        self, url: URL, tenant: str, via: str | None, connect_options: ConnectOptions, on_break: Callable[[], None]
    ):
        self._url = url.with_path(f"/{layout.vhost(tenant)}").with_query(heartbeat=connect_options.heartbeat_s)
        self._via = via
        self._connect_options = connect_options
        self._on_break = on_break
        self._connection: AbstractConnection | None = None
        self._socket: socket.socket | None = None
        self._probe: AbstractChannel | None = None
        self._echo: AbstractChannel | None = None
        self._connecting = asyncio.Lock()
        self._failure: OSError | None = None
        self._failed_s = 0.0
        self._channel_number = 0

    async def channel(self, *, confirms: bool) -> AbstractChannel:
        asked_s = now_s()
        async with self._connecting:
            if self._connection is None or not self._connection.is_opened:
                if self._failure and self._failed_s > asked_s:
                    raise self._failure  # Or each caller in line would sit out a timeout of its own.
                self._connection = await self._connect()
            connection = self._connection
        return await connection.channel(self._next_channel_number(connection), publisher_confirms=confirms)

    async def round_trip_s(self) -> float:
        """The reply waits behind whatever else is on its way over this connection."""
        if self._probe is None or self._probe.is_closed:
            self._probe = await self.channel(confirms=False)
        started_s = now_s()
        await self._probe.basic_qos(prefetch_count=1)
        return now_s() - started_s

    async def echo(self, size_bytes: int) -> None:
        """Sends the broker a message that no queue takes. It returns the message once it has all of it."""
        if self._echo is None or self._echo.is_closed:  # Not the pings' channel, which a refusal would close.
            self._echo = await self.channel(confirms=True)
        with contextlib.suppress(PublishError):
            await self._echo.basic_publish(
                os.urandom(size_bytes),
                exchange=layout.FRAMES_EXCHANGE,
                routing_key=_NO_STREAM,
                properties=layout.properties(persistent=False),
                mandatory=True,
            )

    def nic(self) -> Nic | None:
        return nic_of(self._socket) if self._socket else None

    def bytes_carried(self, purpose: Purpose) -> int:
        return bytes_carried(self._socket)[purpose == "consume"] if self._socket else 0

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            with contextlib.suppress(DualplaneError):
                async with broker_call("", CLOSE_TIMEOUT_S):
                    await connection.close()

    async def create(self, url: URL, **given: Any) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """aiormq calls this for its transport."""
        host, port = host_and_port(url)
        tls = None
        if url.scheme == "amqps":
            tls = self._connect_options.tls or await given["ssl_context_provider"].get_context()
        sock = await dial(host, port, via=self._via, silence_limit_s=self._connect_options.silence_limit_s)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = sock
        name = host if tls else None
        return await asyncio.open_connection(sock=sock, ssl=tls, server_hostname=name, limit=_READ_AHEAD_BYTES)

    def _next_channel_number(self, connection: AbstractConnection) -> int:
        """In rotation. aiormq would reuse one that is still closing, for which the broker ends the connection."""
        most = connection.connection_tune.channel_max or _MOST_CHANNELS
        for _ in range(most):
            self._channel_number = self._channel_number % most + 1
            if self._channel_number not in connection.channels:
                return self._channel_number
        raise Unavailable(f"RabbitMQ allows only {most} channels on a connection; raise its channel_max")

    async def _connect(self) -> AbstractConnection:
        # Without aio-pika, whose wrappers would add a task and a copy to every frame.
        connection = _AlignedConnection(self._url, transport_factory=self)
        connection.write_queue = _WriteQueue(connection)
        try:
            await asyncio.wait_for(connection.connect(), _CONNECT_TIMEOUT_S)
        except OSError as error:
            self._failure, self._failed_s = error, now_s()
            raise
        await connection.ready()
        connection.closing.add_done_callback(self._on_close)
        return connection

    def _on_close(self, closing: asyncio.Future[Any]) -> None:
        if not closing.cancelled():
            closing.exception()  # Seen, so that asyncio does not log it.
        self._on_break()
