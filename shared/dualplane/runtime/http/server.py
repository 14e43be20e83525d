"""Uvicorn inside the service's own event loop, with a deadline on every wait for a client.

Between requests, `ClientConnection` limits how long a connection may wait, and `WaitingConnections` how many may.
Within one, `_TimedRequest` makes sure that the body keeps coming and that the reply keeps being read.
"""

import asyncio
import contextlib
import logging
import resource
import socket
import ssl
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator
from email.utils import formatdate
from http import HTTPStatus
from typing import Any, cast

import uvicorn
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from dualplane.runtime.service.timing import first_to_end, now_s, wait_for_any
from dualplane.schemas.api.bodies import ErrorBody
from dualplane.schemas.errors import TooSlow, Unavailable
from dualplane.schemas.limits import KIB

log = logging.getLogger(__name__)

HEAD_TIMEOUT_S = 10.0
"""For the TLS handshake and a request's headers together."""
MAX_WEBSOCKET_MESSAGE_BYTES = 4 * KIB
MIN_BYTES_PER_S = KIB
PIECE_BYTES = 64 * KIB

_LAST_WRITE_S = 0.1
_SMALL_READ_BYTES = 16 * KIB
_LARGE_READ_BYTES = 256 * KIB

STALL_TIMEOUT_S = 30.0

CONNECTION = "connection"
"""The key of a request's `ClientConnection` in its scope's state."""

MAX_CONNECTIONS = 512
"""Of one kind: those that have shown no token, or one tenant's uploads, WebSockets or other requests."""

_KEEP_ALIVE_S = 10  # Well above the 5 s for which httpx reuses a connection, or a request could cross its closing.
_KEPT_ALIVE_FACTOR = 4  # Each camera may keep one between its frames, and the one idle longest is about to be used.
_STOP_TIMEOUT_S = 3
_BACKLOG = 2048
_ACCEPTS_AT_ONCE = 16
_FILES_PER_CONNECTION = 16  # Every kind may be full, for several tenants, and the service has files of its own.


class WaitingConnections:
    """A bounded set of connections that serve no authenticated request right now, grouped by address or party.

    A new one always gets in. If the set is full, the largest group's oldest is closed.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._groups = defaultdict[str, dict["ClientConnection", None]](dict)
        self._group_of: dict[ClientConnection, str] = {}

    def add(self, connection: "ClientConnection", group: str) -> None:
        self.discard(connection)
        if len(self._group_of) >= self._limit:
            largest = max(self._groups.values(), key=len)
            oldest = next(iter(largest))
            oldest.refuse(HTTPStatus.SERVICE_UNAVAILABLE, "too many connections are open and idle; connect again")
        self._groups[group][connection] = None
        self._group_of[connection] = group

    def discard(self, connection: "ClientConnection") -> None:
        if (group := self._group_of.pop(connection, None)) is not None:
            del self._groups[group][connection]
            if not self._groups[group]:
                del self._groups[group]


class ClientConnection(asyncio.BufferedProtocol):
    """Adds timeouts and bounds between one socket and uvicorn's protocol, which would wait for a client for ever."""

    def __init__(
        self,
        accepted: socket.socket,
        address: str,
        anonymous: WaitingConnections,
        kept_alive: WaitingConnections,
        make_protocol: Callable[["ClientConnection"], asyncio.Protocol],
    ) -> None:
        """Between requests it waits in `anonymous` until it has shown a token, and from then on in `kept_alive`."""
        self.protocol = make_protocol(self)
        self.reads_ahead = False
        """Off until a body is being taken in, so that one which is refused or must wait stays in the network."""
        self._socket = accepted
        self._group = address
        self._waiting = anonymous
        self._kept_alive = kept_alive
        self._transport: asyncio.Transport | None = None
        self._buffer = bytearray()
        self._timer: asyncio.TimerHandle | None = None
        self._requests = 0
        self._at_request_start = True
        self._is_authenticated = False
        self._received_bytes = 0
        self._received_while_blocked: int | None = None
        self._is_closed = False
        self._await_request(HEAD_TIMEOUT_S)

    @property
    def is_blocked(self) -> bool:
        """The client has yet to take what was last written."""
        return self._received_while_blocked is not None

    def begin_request(self) -> None:
        self._requests += 1
        self._at_request_start = self._is_authenticated = False
        self._stop_timer()
        if not self._is_closed:
            self._waiting.add(self, self._group)

    def belongs_to(self, party: str) -> None:
        """The request has shown a token, and counts towards that party's limits until it ends."""
        self._group, self._is_authenticated = party, True
        self._waiting.discard(self)
        self._waiting = self._kept_alive

    def end_request(self, *, body_was_read: bool, grace_s: float) -> None:
        """`grace_s` is for the end of a long reply, which may still be on its way."""
        self._requests -= 1
        self.reads_ahead = False
        if not self._requests and not self._is_closed:
            self._at_request_start = body_was_read
            self._await_request(HEAD_TIMEOUT_S + grace_s)

    def refuse(self, status: HTTPStatus, message: str) -> None:
        """Closes at once. Says why if the client has begun a request, and so will look for a reply."""
        if not self._transport or self._transport.is_closing() or not (self._at_request_start and self._received_bytes):
            self._abort()
            return
        body = ErrorBody(error=message).model_dump_json()
        head = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close"
        self._transport.write(f"HTTP/1.1 {status.value} {status.phrase}\r\n{head}\r\n\r\n{body}".encode())
        self._transport.close()
        self.forget()
        self._timer = asyncio.get_running_loop().call_later(_LAST_WRITE_S, self._abort)

    def reset(self) -> None:
        """Also discards what the kernel still holds for a client that does not read."""
        with contextlib.suppress(OSError):
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._abort()

    def forget(self) -> None:
        self._is_closed = True
        self._stop_timer()
        self._waiting.discard(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(PIECE_BYTES)
        if limit_decrypted := getattr(transport, "set_read_buffer_limits", None):
            limit_decrypted(PIECE_BYTES)
        self.protocol.connection_made(cast(asyncio.Transport, _Upgradable(self._transport, self)))

    def connection_lost(self, exc: Exception | None) -> None:
        self.forget()
        self.protocol.connection_lost(exc)
        self.protocol = asyncio.Protocol()  # They refer to each other, and its buffers should not wait for the GC.

    def get_buffer(self, sizehint: int) -> bytearray:
        self._buffer = bytearray(_LARGE_READ_BYTES if self.reads_ahead else _SMALL_READ_BYTES)
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        data, self._buffer = bytes(memoryview(self._buffer)[:nbytes]), bytearray()
        self._received_bytes += nbytes
        self.protocol.data_received(data)
        if (fragments := getattr(self.protocol, "frames", None)) is not None:
            self._check_websocket(len(fragments), nbytes)

    def pause_writing(self) -> None:
        self._received_while_blocked = 0
        self.protocol.pause_writing()

    def resume_writing(self) -> None:
        self._received_while_blocked = None
        self.protocol.resume_writing()

    def _check_websocket(self, fragments: int, received_bytes: int) -> None:
        """Uvicorn keeps any number of empty fragments, and queues a pong for every ping."""
        if self._received_while_blocked is not None:
            self._received_while_blocked += received_bytes
        if fragments > MAX_WEBSOCKET_MESSAGE_BYTES or (self._received_while_blocked or 0) > PIECE_BYTES:
            self.reset()

    def _await_request(self, timeout_s: float) -> None:
        self._received_bytes = 0
        self._timer = asyncio.get_running_loop().call_later(timeout_s, self._time_out)
        self._waiting.add(self, self._group)

    def _time_out(self) -> None:
        # Most clients look for a refusal only when they have sent the whole body, which uvicorn discards.
        if (
            self._is_authenticated
            and not self._at_request_start
            and self._received_bytes >= MIN_BYTES_PER_S * HEAD_TIMEOUT_S
        ):
            self._await_request(HEAD_TIMEOUT_S)
        else:
            message = f"the request's headers did not arrive within {HEAD_TIMEOUT_S:g} s; send it again"
            self.refuse(HTTPStatus.REQUEST_TIMEOUT, message)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _abort(self) -> None:
        self.forget()
        if self._transport:
            self._transport.abort()
        else:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # Which ends the TLS handshake.


class _Upgradable:
    """The transport as uvicorn sees it: a change to WebSocket leaves the `ClientConnection` in between."""

    def __init__(self, transport: asyncio.Transport, connection: ClientConnection) -> None:
        self._transport = transport
        self._connection = connection

    def set_protocol(self, protocol: asyncio.Protocol) -> None:
        self._connection.protocol = protocol

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


def next_timeout_s(timeout_s: float, waited_s: float, size_bytes: int) -> float:
    """How long the next piece of a body may take. Bytes earn time, so a large body may take as long as it needs."""
    return min(timeout_s - waited_s + size_bytes / MIN_BYTES_PER_S, STALL_TIMEOUT_S)


def body_length(scope: Scope) -> int | None:
    """None if it comes in chunks, with no length given."""
    headers = Headers(scope=scope)
    return None if "transfer-encoding" in headers else int(headers.get("content-length", 0))


class _TimedRequest:
    """Serves one request with deadlines. Only time spent waiting for the client counts, and not the route's own."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope = scope
        self._receive = receive
        self._send = send
        self._connection: ClientConnection = scope["state"][CONNECTION]
        self._has_more_body = scope["type"] == "http" and body_length(scope) != 0
        self._timeout_s = STALL_TIMEOUT_S
        self._received_bytes = 0
        self._sent_bytes = 0

    async def serve(self, app: ASGIApp) -> None:
        self._connection.begin_request()
        try:
            await app(self._scope, self._receive_in_time, self._send_in_pieces)
        finally:
            self._connection.end_request(
                body_was_read=self._scope["type"] == "http" and not self._has_more_body,
                grace_s=STALL_TIMEOUT_S if self._sent_bytes > PIECE_BYTES else 0.0,
            )

    async def _receive_in_time(self) -> Message:
        if not self._has_more_body:
            return await self._receive()
        self._connection.reads_ahead = self._received_bytes > PIECE_BYTES
        began_s = now_s()
        try:
            async with asyncio.timeout(self._timeout_s):
                message = await self._receive()
        except TimeoutError:
            raise TooSlow(
                f"the request's body stopped for {STALL_TIMEOUT_S:g} s, or came at under "
                f"{MIN_BYTES_PER_S // KIB} KiB/s; check the network, and send it again"
            ) from None
        size_bytes = len(message.get("body", b""))
        self._received_bytes += size_bytes
        self._timeout_s = next_timeout_s(self._timeout_s, now_s() - began_s, size_bytes)
        self._has_more_body = message.get("more_body", False)
        return message

    async def _send_in_pieces(self, message: Message) -> None:
        """Or a large reply would be copied whole into the transport, where no deadline sees it."""
        if message["type"] == "http.response.start":
            message = {**message, "headers": [(b"date", formatdate(usegmt=True).encode()), *message.get("headers", ())]}
        body = message.get("body", b"")
        self._sent_bytes += len(body)
        if len(body) <= PIECE_BYTES:
            await self._send_in_time(message)
            return
        for start in range(0, len(body), PIECE_BYTES):
            end = start + PIECE_BYTES
            more_body = end < len(body) or message.get("more_body", False)
            await self._send_in_time({**message, "body": body[start:end], "more_body": more_body})

    async def _send_in_time(self, message: Message) -> None:
        if not self._connection.is_blocked:
            await self._send(message)
            return
        # Once it is reset, the send ends as it does for any client that has gone.
        timer = asyncio.get_running_loop().call_later(STALL_TIMEOUT_S, self._connection.reset)
        try:
            await self._send(message)
        finally:
            timer.cancel()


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
        """Uvicorn's own wakes ten times a second, to look at a flag and to renew the date header."""
        async with asyncio.TaskGroup() as handshakes:
            await first_to_end(self.asked_to_exit.wait(), self._accept(handshakes))
            self._listener.close()
            for connection in self._opening.values():
                connection.reset()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The process's owner handles signals.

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
            lambda scope, receive, send: _TimedRequest(scope, receive, send).serve(app),
            interface="asgi3",
            log_config=None,
            access_log=False,
            lifespan="off",
            server_header=False,
            proxy_headers=False,
            ws="websockets-sansio",
            ws_max_size=MAX_WEBSOCKET_MESSAGE_BYTES,
            ws_per_message_deflate=False,  # One read could unpack to megabytes of messages.
            timeout_keep_alive=_KEEP_ALIVE_S,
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
