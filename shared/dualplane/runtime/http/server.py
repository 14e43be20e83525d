"""Uvicorn inside the service's own event loop, with a deadline on every wait for a client."""

import asyncio
import contextlib
import logging
import resource
import socket
import ssl
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from dualplane.runtime.http.connections import (
    MAX_WEBSOCKET_MESSAGE_BYTES,
    PIECE_BYTES,
    ClientConnection,
    WaitingConnections,
)
from dualplane.runtime.http.deadlines import CONNECTION, with_deadlines
from dualplane.runtime.service.timing import first_to_end, until_next_tick_s, wait_for_any
from dualplane.schemas.errors import Unavailable

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 512
"""Of one kind: those that have shown no token, or one tenant's uploads, WebSockets or other requests."""

_KEPT_ALIVE_FACTOR = 4  # Each camera may keep one between its frames, and the one idle longest is about to be used.
_STOP_TIMEOUT_S = 3
_BACKLOG = 2048
_ACCEPTS_AT_ONCE = 16
_FILES_PER_CONNECTION = 16  # Every kind may be full, for several tenants, and the service has files of its own.


def connection_limit() -> int:
    """Raises this process's limit on open files as far as `MAX_CONNECTIONS` needs. Fewer, if that is not allowed."""
    wanted = MAX_CONNECTIONS * _FILES_PER_CONNECTION
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < allowed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return allowed // _FILES_PER_CONNECTION


class _Uvicorn(uvicorn.Server):
    """Accepts connections itself, since a loop's server does not show those that are in the TLS handshake."""

    def __init__(self, config: uvicorn.Config, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        super().__init__(config)
        self.asked_to_exit = asyncio.Event()
        self._listener = listener
        self._tls = tls
        self._anonymous = WaitingConnections(connection_limit())
        self._kept_alive = WaitingConnections(_KEPT_ALIVE_FACTOR * connection_limit())
        self._opening: dict[asyncio.Task[None], ClientConnection] = {}

    async def main_loop(self) -> None:
        async with asyncio.TaskGroup() as handshakes:
            await first_to_end(self._tick(), self._accept(handshakes))
            self._listener.close()
            for connection in self._opening.values():
                connection.reset()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The process's owner handles signals.

    async def _tick(self) -> None:
        """Uvicorn's own loop wakes ten times a second, to look at a flag and to renew the date header."""
        while not await self.on_tick(0):
            await wait_for_any(self.asked_to_exit, timeout_s=until_next_tick_s(1.0))

    async def _accept(self, handshakes: asyncio.TaskGroup) -> None:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        while True:
            loop.add_reader(self._listener.fileno(), readable.set)
            try:
                await readable.wait()
            finally:
                loop.remove_reader(self._listener.fileno())
                readable.clear()
            try:
                for _ in range(_ACCEPTS_AT_ONCE):
                    accepted, (address, *_) = self._listener.accept()
                    connection = ClientConnection(
                        accepted, address, self._anonymous, self._kept_alive, self._make_protocol
                    )
                    task = handshakes.create_task(self._open(accepted, connection))
                    self._opening[task] = connection
                    task.add_done_callback(self._opening.pop)
            except (BlockingIOError, ConnectionAbortedError):
                continue
            except OSError as error:
                log.warning("cannot accept a connection (%s); raise the limit on open files", error.strerror)
                await asyncio.sleep(1.0)

    async def _open(self, accepted: socket.socket, connection: ClientConnection) -> None:
        try:
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # Or the kernel would take megabytes for each client, and hide whether it reads them.
            with contextlib.suppress(OSError):
                accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 2 * PIECE_BYTES)
            await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, accepted, ssl=self._tls)
        except OSError:
            connection.forget()
            accepted.close()

    def _make_protocol(self, connection: ClientConnection) -> asyncio.Protocol:
        return H11Protocol(self.config, self.server_state, {CONNECTION: connection})


class HttpServer:
    """Serves an ASGI app on one port, over HTTP or HTTPS, until it is stopped."""

    def __init__(self, host: str, port: int, tls: ssl.SSLContext | None = None) -> None:
        """Takes the port at once, so that a taken one is the first thing reported."""
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._socket = socket.create_server((host, port), family=family, backlog=_BACKLOG)
        except OSError as error:
            raise Unavailable(f"cannot listen on {host}:{port} ({error.strerror}); choose another port") from None
        self._socket.setblocking(False)
        scheme, port = "https" if tls else "http", self._socket.getsockname()[1]
        self.url = f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"
        self._tls = tls
        self._server: _Uvicorn | None = None
        self._stopped = asyncio.Event()

    async def serve(self, app: ASGIApp) -> None:
        config = uvicorn.Config(
            with_deadlines(app),
            interface="asgi3",
            log_config=None,
            access_log=False,
            lifespan="off",
            server_header=False,
            proxy_headers=False,
            ws="websockets-sansio",
            ws_max_size=MAX_WEBSOCKET_MESSAGE_BYTES,
            ws_per_message_deflate=False,  # One read could unpack to megabytes of messages.
            timeout_graceful_shutdown=_STOP_TIMEOUT_S,
        )
        self._server = _Uvicorn(config, self._socket, self._tls)
        try:
            await self._server.serve(sockets=[])
        finally:
            self._socket.close()
            self._stopped.set()

    async def stop(self) -> None:
        if self._server:
            self._server.should_exit = True
            self._server.asked_to_exit.set()
            await wait_for_any(self._stopped, timeout_s=_STOP_TIMEOUT_S + 2)
        self._socket.close()
