"""A server's connections between requests: how long each may wait, and which is closed when there are too many."""

import asyncio
import contextlib
import socket
import struct
from collections import defaultdict
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, cast

from dualplane.schemas.api.bodies import ErrorBody
from dualplane.schemas.limits import KIB

HEAD_TIMEOUT_S = 10.0
"""For the TLS handshake and a request's headers together."""
MAX_WEBSOCKET_MESSAGE_BYTES = 4 * KIB
MIN_BYTES_PER_S = KIB
PIECE_BYTES = 64 * KIB

_LAST_WRITE_S = 0.1
_SMALL_READ_BYTES = 16 * KIB
_LARGE_READ_BYTES = 256 * KIB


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
